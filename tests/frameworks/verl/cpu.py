"""A platform for verl whose device is the CPU. verl loads it through VERL_USE_EXTERNAL_MODULES."""

import sys

import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry, set_platform


class Device:
    """Stands in for `torch.cuda`. It has no memory to count, and nothing to wait for."""

    def __getattr__(self, name):
        answers = {"current_device": "cpu", "mem_get_info": (1, 1)}
        return lambda *_, **__: answers.get(name, 0)


@PlatformRegistry.register(platform="cpu")
class Cpu(PlatformCUDA):
    device_name = "cpu"

    @property
    def device_module(self):
        return Device()

    def current_device(self):
        return torch.device("cpu")

    def communication_backend_name(self):
        return "gloo"

    def empty_cache(self):
        pass

    def set_device(self, device_index):
        pass


set_platform(Cpu())
# verl would import a class that the environment's TRL no longer has.
sys.modules["trl"] = None
# Each process would spend seconds on importing it.
sys.modules["torchao"] = None
