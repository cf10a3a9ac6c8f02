"""Checkpoints and published weights for megatron-core, under the names of transformers."""

from __future__ import annotations

from spaces.integrations import _require

# The plug-in reads the optimizers' fields, and a silent change to those would damage checkpoints.
_require("megatron-core", "0.16", or_later=False)

from spaces.integrations.megatron.state import MegatronState

__all__ = ["MegatronState"]
