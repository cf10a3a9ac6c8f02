"""Ray actors form a space, and reshard a model from rows to a tensor-parallel layout.

    pip install ray
    python examples/ray_reshard.py

It starts a Ray of its own, or joins the cluster at RAY_ADDRESS.
"""

import ray
import torch
import torch.distributed as dist
from torch import nn

from spaces import Spaces

WORLD_SIZE, WIDTH, HIDDEN = 3, 64, 192
# The dimension along which tensor parallelism splits each weight.
SPLIT = {"0.weight": 0, "2.weight": 1}


def make_model(hidden: int) -> nn.Module:
    torch.manual_seed(0)
    up, down = nn.Linear(WIDTH, hidden, bias=False), nn.Linear(hidden, WIDTH, bias=False)
    return nn.Sequential(up, nn.ReLU(), down).requires_grad_(False)


@ray.remote(num_cpus=0)
class Worker:
    def __init__(self, rank: int) -> None:
        self.rank = rank

    def host_store(self) -> tuple[str, int]:
        """The ranks meet in a torch store, on a free port of one actor."""
        host = ray.util.get_node_ip_address()
        self.store = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False)
        return host, self.store.port

    def join(self, host: str, port: int) -> None:
        self.space = Spaces(store=dist.TCPStore(host, port), rank=self.rank, world_size=WORLD_SIZE)

    def publish_rows(self) -> None:
        """Keep a band of rows of each weight, as FSDP2 would."""
        for name, weight in make_model(HIDDEN).state_dict().items():
            start, stop = (len(weight) * rank // WORLD_SIZE for rank in (self.rank, self.rank + 1))
            rows = weight[start:stop].clone()
            self.space.register_shard(name, weight.shape, (start, 0), rows.shape, rows)

    def reshard(self) -> dict[str, int]:
        self.part = make_model(HIDDEN // WORLD_SIZE)
        mapping = {
            name: self.space.get_tensor(name).chunk(WORLD_SIZE, dim)[self.rank]
            for name, dim in SPLIT.items()
        }
        return self.space.pull(self.part, mapping=mapping).bytes_by_route

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.part(x)

    def close(self) -> None:
        self.space.close()


def main() -> None:
    ray.init(include_dashboard=False)
    workers = [Worker.remote(rank) for rank in range(WORLD_SIZE)]
    meeting_place = ray.get(workers[0].host_store.remote())
    # Each join returns once all have joined, so start them all before waiting for any.
    ray.get([worker.join.remote(*meeting_place) for worker in workers])
    ray.get([worker.publish_rows.remote() for worker in workers])
    for rank, routes in enumerate(ray.get([worker.reshard.remote() for worker in workers])):
        print(f"actor {rank} read {routes}")

    x = torch.randn(5, WIDTH)
    partial_sums = ray.get([worker.forward.remote(x) for worker in workers])
    torch.testing.assert_close(sum(partial_sums), make_model(HIDDEN)(x))
    print("The resharded model gives the same output as the whole one.")
    ray.get([worker.close.remote() for worker in workers])
    ray.shutdown()


if __name__ == "__main__":
    main()
