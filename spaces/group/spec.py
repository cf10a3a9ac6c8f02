"""What a user passes as `group`: a process group, or (store, rank, world_size)."""

import torch.distributed as dist

GroupSpec = dist.ProcessGroup | tuple[dist.Store, int, int]
