"""Stand-ins for a GPU and for a later torch. Import this before the rest of torchtitan."""

import inspect
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.pipelining.schedules import PipelineScheduleMulti
from torch.nn.attention.flex_attention import create_block_mask, create_mask
from torchtitan.tools import utils


def nothing(*args, **kwargs):
    pass


def _use_the_cpu():
    """Other modules copy these names when they are imported."""
    idle = ("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats")
    utils.device_type = "cpu"
    utils.get_local_device = lambda: torch.device("cpu")
    utils.device_module = SimpleNamespace(
        **dict.fromkeys(idle, nothing),
        current_device=lambda: 0,
        device_count=lambda: 1,
        get_device_name=lambda device=None: "cpu",
        get_device_properties=lambda device: SimpleNamespace(total_memory=1 << 34),
        memory_stats=lambda device=None: {},
    )
    # This only picks the peak FLOPS for the log, by running lspci.
    utils.get_peak_flops = lambda name: 1e12


def _attend_densely():
    """FlexAttention has no backward pass on a CPU."""
    from torchtitan.models.common import attention

    def attend(q, k, v, *, block_mask, scale=None, enable_gqa=False, return_aux=None, **_):
        mask = create_mask(block_mask.mask_mod, len(q), 1, q.shape[2], k.shape[2], device="cpu")
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, attn_mask=mask, scale=scale, enable_gqa=enable_gqa
        )
        return out if return_aux is None else (out, SimpleNamespace(lse=None))

    def block_mask(*args, separate_full_blocks=None, **kwargs):
        return create_block_mask(*args, **kwargs)

    attention.FlexAttention._compiled_flex_attn = staticmethod(attend)
    attention._compiled_create_block_mask = block_mask


def _reduce_by_plain_sums():
    """gloo cannot scale while it sums."""
    set_factor = FSDPModule.set_gradient_divide_factor

    def set_both(self, factor):
        set_factor(self, factor)
        self.set_force_sum_reduction_for_comms(True)

    FSDPModule.set_gradient_divide_factor = set_both


def _take_microbatches():
    """torchtitan hands a schedule its microbatches, which torch 2.13 would make by itself."""
    step = PipelineScheduleMulti.step

    def step_on(self, *, arg_mbs, kwarg_mbs, target_mbs, **options):
        self._split_inputs = lambda *_: (arg_mbs, kwarg_mbs)
        return step(self, target=target_mbs and torch.cat(target_mbs), **options)

    if "arg_mbs" not in inspect.signature(step).parameters:
        PipelineScheduleMulti.step = step_on


_use_the_cpu()
_take_microbatches()
_attend_densely()
_reduce_by_plain_sums()
if not hasattr(dist, "set_timeout"):
    dist.set_timeout = nothing
