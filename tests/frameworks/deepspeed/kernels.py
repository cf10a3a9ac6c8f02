"""Stands in for the compiled kernels of DeepSpeed's Adams, which take minutes to build."""

from types import SimpleNamespace

import cpuinfo
import torch
from torch.optim.adam import adam

from tests.frameworks.deepspeed.cpu import deepspeed


def _adamw(step, lr, beta1, beta2, eps, weight_decay, param, grad, exp_avg, exp_avg_sq):
    assert type(step) is int, "the real kernels take only an int"
    settings = {"lr": lr, "beta1": beta1, "beta2": beta2, "eps": eps, "weight_decay": weight_decay}
    state = [exp_avg], [exp_avg_sq], [], [torch.tensor(step - 1.0)]
    fixed = {"amsgrad": False, "maximize": False, "decoupled_weight_decay": True}
    adam([param], [grad], *state, **settings, **fixed)


class _Kernels:
    def adam_update(self, _, step, lr, beta1, beta2, eps, weight_decay, __, *tensors):
        _adamw(step, lr, beta1, beta2, eps, weight_decay, *tensors)

    def multi_tensor_adam(self, _, __, lists, lr, beta1, beta2, eps, step, *rest):
        for grad, param, *moments in zip(*lists):
            _adamw(step, lr, beta1, beta2, eps, rest[-1], param, grad, *moments)

    def __getattr__(self, name):
        """The other functions set up, or ask whether an optional kernel is there."""
        return lambda *arguments: False


def own_adam(name):
    """One of DeepSpeed's own classes, with these kernels."""
    builder = lambda: SimpleNamespace(load=_Kernels)  # noqa: E731
    deepspeed.ops.adam.cpu_adam.CPUAdamBuilder = builder
    deepspeed.ops.adam.fused_adam.FusedAdamBuilder = builder
    cpuinfo.get_cpu_info = dict
    return getattr(deepspeed.ops.adam, name)
