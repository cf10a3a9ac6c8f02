"""Checkpoints and published weights for megatron-core, under the names of transformers."""

from __future__ import annotations

from importlib import metadata

from spaces.integrations import _require

_require("megatron-core", "0.16")
# The plug-in reads the optimizers' fields, and a silent change to those would damage checkpoints.
if not metadata.version("megatron-core").startswith("0.16."):
    raise ImportError(
        f"This needs megatron-core 0.16, and found {metadata.version('megatron-core')}. Run: "
        "pip install 'tensor-spaces[megatron-core]'"
    )

from spaces.integrations.megatron.state import MegatronState

__all__ = ["MegatronState"]
