"""Stand-ins for the kernels that quantize activations to fp8, which vLLM lacks on a CPU."""

import torch


def static(out, values, scale, *_):
    out.copy_((values.float() / scale).clamp(-448, 448))


def dynamic(out, values, scale):
    scale.copy_(values.float().abs().max() / 448)
    static(out, values, scale)


def install():
    torch.ops._C.static_scaled_fp8_quant, torch.ops._C.dynamic_scaled_fp8_quant = static, dynamic
