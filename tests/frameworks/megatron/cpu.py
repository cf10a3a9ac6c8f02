"""Stand-ins that let megatron-core's own code run on a CPU."""

import warnings
from functools import wraps

import torch
from torch.utils._device import _device_constructors


def _on_cpu(make):
    @wraps(make)
    def made(*args, **kwargs):
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return make(*args, **kwargs)

    return made


def _cuda_type(tensor, *args, _type=torch.Tensor.type, **kwargs):
    """The optimizers refuse a parameter by the name of its type."""
    result = _type(tensor, *args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


def install():
    if torch.cuda.is_available() or hasattr(torch.zeros, "__wrapped__"):
        return
    torch.compile = lambda function=None, **_: function or (lambda inner: inner)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from megatron.core.tensor_parallel import random
        from megatron.core.transformer.moe import moe_utils

    # `with torch.device(...)` goes by a cached list of the functions, which must be torch's own.
    _device_constructors()
    for name in ("tensor", "zeros", "empty", "empty_like"):
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    torch.Tensor.type = _cuda_type
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_, **__: None
    # The tracker then forks the CPU's generator, from which dropout draws here.
    torch.cuda.manual_seed = torch.default_generator.manual_seed
    torch.cuda.get_rng_state = random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    # Without Transformer Engine, 0.16.1 forgets to define this name.
    moe_utils.te_general_gemm = None
    random.logging.getLogger(random.__name__).setLevel("ERROR")


install()
