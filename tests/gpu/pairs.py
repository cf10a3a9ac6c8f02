"""The two sides of a small job on a GPU: a trainer of one tensor, and its reader."""

import torch


def track(me):
    """Publish "w", which each step raises by one."""
    me.w = torch.nn.Parameter(torch.zeros(1 << 10, device="cuda"))
    me.w.grad, me.optimizer = torch.zeros_like(me.w), torch.optim.SGD([me.w], lr=1)
    # Nothing changes, and the step's kernels are loaded.
    me.optimizer.step()
    me.w.grad.fill_(-1)
    me.space.register("w", me.w)
    me.space.track(me.optimizer)


def pull(me, name="w", **options):
    """The version and the distinct values of a tensor, which is read into the GPU."""
    target = {name: torch.empty(me.space.get_tensor(name).shape, device="cuda")}
    return me.space.pull(target, **options).version, *target[name].unique().tolist()
