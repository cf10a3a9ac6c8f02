"""Gives the simulated GPU to every Python process that has this folder on its PYTHONPATH.

Nothing is loaded until the process imports torch.
"""

import ctypes
import importlib
import os
import sys


class _TorchImportWatcher:
    """An import hook that finds no module itself, and only acts at two points of `import torch`."""

    def find_spec(self, name, path=None, target=None):
        if name == "torch._C":
            # torch looks for CUDA's hooks once, as its extension module starts.
            ctypes.CDLL(os.path.join(os.environ["SIMGPU_BUILD"], "libsimgpu.so"))
        elif name == "torch.cuda":
            sys.meta_path.remove(self)
            importlib.import_module("simgpu_bindings").install()


sys.meta_path.insert(0, _TorchImportWatcher())
