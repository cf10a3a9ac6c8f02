"""A real S3 server on loopback, for the benchmarks and the tests: SeaweedFS's `weed`."""

from __future__ import annotations

import json
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

BUCKET = "runs"
MISSING = "SeaweedFS's `weed` is not on the PATH. conda-forge has it as seaweedfs."

_KEY = "dummy"
_START_SECONDS = 90


def is_installed() -> bool:
    return shutil.which("weed") is not None


def client_environment(endpoint: str) -> dict[str, str]:
    """Makes obstore, boto3 and s3fs talk to this endpoint, and to nothing else."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": _KEY,
        "AWS_SECRET_ACCESS_KEY": _KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        taken = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in taken]


@contextmanager
def serve() -> Iterator[str]:
    """Gives the endpoint of a server that has one empty bucket, and checks signatures."""
    services = ("master", "volume", "filer", "s3")
    names = [f"{service}.port{kind}" for service in services for kind in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names))))
    user = {"name": _KEY, "credentials": [{"accessKey": _KEY, "secretKey": _KEY}]}
    with tempfile.TemporaryDirectory(prefix="spaces-s3-") as folder:
        config, log = Path(folder, "users.json"), Path(folder, "log")
        config.write_text(json.dumps({"identities": [user | {"actions": ["Admin"]}]}))
        command = [
            *("weed", "server", "-s3", f"-dir={folder}", f"-s3.config={config}"),
            *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
            *("-s3.port.iceberg=0", "-volume.max=100", "-master.volumeSizeLimitMB=1024"),
            *(f"-{name}.localSocket={folder}/{name}.sock" for name in ("filer", "s3")),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        with log.open("wb") as output:
            server = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)
        try:
            endpoint = f"http://127.0.0.1:{ports['s3.port']}"
            if not _make_bucket(endpoint, server):
                raise RuntimeError(f"weed did not start:\n{log.read_text()[-2000:]}")
            yield endpoint
        finally:
            server.kill()
            server.wait()


def _make_bucket(endpoint: str, server: subprocess.Popen[bytes]) -> bool:
    import boto3
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    session = boto3.Session(_KEY, _KEY, region_name="us-east-1")
    client = session.client("s3", endpoint_url=endpoint, config=Config(retries={"max_attempts": 0}))
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(BotoCoreError, ClientError):
            client.create_bucket(Bucket=BUCKET)
        with suppress(BotoCoreError, ClientError):
            client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(1 << 16))
            client.delete_object(Bucket=BUCKET, Key="ready")
            return True
        time.sleep(0.2)
    return False
