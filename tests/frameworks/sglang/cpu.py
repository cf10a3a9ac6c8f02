"""What SGLang needs to run on a plain CPU. Import this before SGLang.

Its scheduler, workers, models, loaders and server are the real ones, mostly with its own kernels in
plain torch. As a program, this module takes the arguments of `sglang serve`.
"""

# ruff: noqa: E402
import multiprocessing
import os
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import SimpleNamespace

# SGLang imports each of its hundreds of models, unless it is told not to.
MODELS = {"llama", "qwen2", "qwen3", "qwen3_moe", "deepseek_v2"}
# It imports these, and calls them only for a GPU or for AMX.
UNUSED = ("triton", "sgl_kernel")

_folder = os.path.join(*find_spec("sglang").submodule_search_locations, "srt", "models")
_others = {module.name for module in pkgutil.iter_modules([_folder])} - MODELS
VARIABLES = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_DISABLED_MODEL_ARCHS": ",".join(_others),
    # Without this, SGLang may look for its address by connecting a socket to a public server.
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCHDYNAMO_DISABLE": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
os.environ.update(VARIABLES)

import torch
from sglang import _platform_stubs as stubs


def _kernel(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*args, **kwargs):
        raise NotImplementedError(f"The kernel {name} has no stand-in.")

    return kernel


class _Unused:
    """Gives kernels that raise, and the mock of Triton that SGLang keeps for Macs."""

    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in UNUSED and "scalar_type" not in name:
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None if spec.name.startswith("sgl_kernel") else stubs._MockModule(spec.name)

    def exec_module(self, module):
        if isinstance(module, stubs._MockModule):
            module.__version__, module.Config = "3.0.0", stubs._Config
            module.cdiv, module.next_power_of_2 = stubs._cdiv, stubs._next_power_of_2
            module.constexpr = _Constant
        else:
            module.__getattr__ = _kernel


class _Constant(SimpleNamespace):
    def __init__(self, value):
        super().__init__(value=value)


sys.meta_path.append(_Unused())

import sglang.srt.entrypoints.http_server
import sglang.srt.models.registry  # noqa: F401
from sglang.srt.layers.moe import fused_moe_native
from sglang.srt.layers.quantization import fp8
from sglang.srt.layers.quantization import utils as fp8_utils
from sglang.srt.layers.rotary_embedding import factory
from sglang.srt.models.deepseek_common import attention_backend_handler as latent
from torch.nn.functional import linear, silu


def _unpinned(make):
    return lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs)


def _fp8_linear(method, layer, inputs, bias=None):
    """It reads the weights in the layout that SGLang makes for a GPU."""
    if method.block_quant:
        rows, columns = method.weight_block_size
        scale = layer.weight_scale_inv.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
        weight = layer.weight.float() * scale[: len(layer.weight), : layer.weight.shape[1]]
    else:
        weight = (layer.weight.float() * layer.weight_scale).t()
    return linear(inputs, weight.to(inputs.dtype), bias)


def _experts(layer, tokens, routing, _):
    """SGLang's own version in plain torch fails for an expert that is on another worker."""
    (weights, chosen, _), total = routing, torch.zeros_like(tokens)
    for index, (w13, w2) in enumerate(zip(layer.w13_weight, layer.w2_weight)):
        gate, up = linear(tokens, w13).chunk(2, -1)
        total += linear(silu(gate) * up, w2) * (weights * (chosen == index)).sum(-1, keepdim=True)
    return total


def fork_workers():
    """Spawned workers would each import SGLang again, which takes ten seconds."""
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *args, **kwargs: None


def stand_in_for_a_gpu():
    # A process of `tests.ranks` has replaced its variables since this module was imported.
    os.environ.update(VARIABLES)
    # SGLang's LoRA layers ask for pinned memory.
    for name in ("tensor", "zeros", "empty"):
        setattr(torch, name, _unpinned(getattr(torch, name)))
    torch.Tensor.pin_memory = lambda self, *_: self
    fp8._is_cpu, fp8.Fp8LinearMethod.apply = False, _fp8_linear
    fp8.Fp8Config.get_supported_act_dtypes = lambda _: [torch.bfloat16, torch.float32]
    fp8_utils.scaled_fp8_quant = lambda wide, scale: (wide.float() / scale, scale)
    fused_moe_native.moe_forward_native = _experts
    # For DeepSeek, plain torch has only the absorbed attention and one kind of rotation.
    latent.AttentionBackendRegistry.register(
        "torch_native", lambda *_: latent.AttnForwardMethod.MLA
    )
    factory.get_rope_cpu = lambda *arguments: factory.get_rope(*arguments[:-1])


def serve(flags):
    from sglang.launch_server import load_plugins, prepare_server_args, run_server

    fork_workers()
    stand_in_for_a_gpu()
    load_plugins()
    run_server(prepare_server_args(flags))


if __name__ == "__main__":
    serve(sys.argv[1:])
