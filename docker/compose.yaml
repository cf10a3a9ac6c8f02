# Three ranks serve a checkpoint, and a reader compares what they serve with the files:
#
#   MODEL=/path/to/checkpoint SPACES_TOKEN=$(openssl rand -hex 16) docker compose -f docker/compose.yaml up
#
# The checkpoint must be readable by user 10001.
name: tensor-spaces

x-token: &token
  SPACES_TOKEN: ${SPACES_TOKEN:?set it to a secret of your choice}

x-job: &job
  <<: *token
  WORLD_SIZE: "3"
  MASTER_ADDR: rank0
  MASTER_PORT: "29500"

x-container: &container
  build:
    context: ..
    dockerfile: docker/Dockerfile
    args: [TORCH_INDEX_URL]
  volumes:
    - ${MODEL:?set it to the absolute path of a checkpoint folder}:/model:ro
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]

services:
  rank0:
    <<: *container
    environment: { <<: *job, RANK: "0" }
  rank1:
    <<: *container
    environment: { <<: *job, RANK: "1" }
  rank2:
    <<: *container
    environment: { <<: *job, RANK: "2" }
  reader:
    <<: *container
    command: [diff, "rank0:7400", /model, --wait, "60"]
    environment: *token
    healthcheck: { disable: true }
    depends_on:
      rank0: { condition: service_healthy }
      rank1: { condition: service_healthy }
      rank2: { condition: service_healthy }
