"""The parts of a DeepSpeed engine, for a job that wants other keys or a copy of its masters.

Most jobs need neither function, since the library's calls take the engine itself.
"""

from __future__ import annotations

from typing import Any

import spaces
from spaces.integrations import _require

_require("deepspeed", "0.20")

from deepspeed import DeepSpeedEngine

from spaces.checkpoint.state import engines

__all__ = ["sharded_state_dict", "training_state"]


def training_state(engine: DeepSpeedEngine) -> dict[str, Any]:
    """Return the dict that an engine stands for in a save or a load, so that it can be changed.

    Each rank calls this for its own engine. The keys are "model", "optimizer", "scheduler" if the
    engine has one, and "deepspeed" for its counters. The values are live objects, so the dict stays
    valid while the job trains.
    """
    _check(engine)
    return {"model": engine.module, **engines.parts_beside(engine)}


def sharded_state_dict(engine: DeepSpeedEngine) -> dict[str, Any]:
    """Return this rank's ranges of the master weights and the moments, with no copy or gather.

    Each rank calls this, and passes the result to `snapshot` or `register_state_dict`. The keys are
    "model" and "optimizer", laid out as in a checkpoint. The ranges change with each step. The
    moments exist only after the first step, and the hyperparameters are those at this call.
    """
    _check(engine)
    return engines.sharded_state(engine)


def _check(engine: object) -> None:
    if not isinstance(engine, DeepSpeedEngine):
        raise spaces.ArgumentError(
            f"Pass the engine that deepspeed.initialize returns, not a {type(engine).__name__}."
        )
