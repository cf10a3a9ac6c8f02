"""Installs what the installed vLLM needs on a CPU, and the requirements given as arguments."""

import subprocess
import sys
from importlib import metadata

from packaging.requirements import Requirement

# torch and its companions, and the libraries of GPU kernels.
LEFT_OUT = ("torch", "nv", "pynv", "flashinfer", "tilelang", "fastsafetensors", "instanttensor")
KERNELS = ("quack", "tokenspeed", "humming")
# These would bring Triton or another torch along.
BARE = ("xgrammar", "compressed-tensors", "apache-tvm-ffi")

if __name__ == "__main__":
    needed = [
        f"{one.name}[{','.join(one.extras)}]{one.specifier}".replace("[]", "")
        for one in map(Requirement, metadata.requires("vllm"))
        if not one.name.lower().startswith(LEFT_OUT + KERNELS)
        and (one.marker is None or one.marker.evaluate({"extra": ""}))
    ]
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
    whole = [one for one in needed if not one.startswith(BARE)]
    subprocess.run([*install, *whole, "loguru", *sys.argv[1:]], check=True)
    subprocess.run([*install, "--no-deps", *set(needed).difference(whole)], check=True)
