"""Two ranks publish a whole, a sharded and a linear tensor, and both read them all.

Run it with `python examples/tour.py`, with `torchrun --nproc-per-node 2 examples/tour.py`, or
with `mpirun -n 2 python examples/tour.py`.
"""

import os

import torch

from spaces import Spaces, dist_run


def tour() -> None:
    with Spaces() as space:
        rank = space.rank
        space.register(f"tensor_{rank}", torch.full((3,), float(rank)))

        half = torch.arange(4.0)[2 * rank : 2 * rank + 2].clone()
        space.register_shard("sharded", (4,), offset=(2 * rank,), length=(2,), local_tensor=half)

        offset, length = [(0, 3), (3, 1)][rank]
        part = torch.arange(4.0)[offset : offset + length].clone()
        space.register_linear("linear", (2, 2), offset, length, local_tensor=part)

        # No barrier: each read waits for the pieces that it needs.
        for name in ("tensor_0", "tensor_1", "sharded", "linear"):
            view = space.get_tensor(name)
            values = view.local_copy().tolist()
            print(f"rank {rank}: {name} = {values}, locality {view.locality():g}\n", end="")


if __name__ == "__main__":
    if os.environ.keys() & {"RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_STEP_ID"}:
        tour()
    else:
        dist_run(tour, world_size=2)
