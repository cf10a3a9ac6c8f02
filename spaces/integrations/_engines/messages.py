"""The JSON between the caller and the workers, and how the workers agree on a failure."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

import spaces
from spaces_core import errors

Result = TypeVar("Result")


def request(step: str, info: dict[str, Any] | None = None, **more: object) -> str:
    try:
        return json.dumps({"step": step, "info": info or {}, **more})
    except TypeError as error:
        raise spaces.ArgumentError(f"An argument cannot be sent to the engine: {error}.") from None


def described(error: BaseException) -> list[str]:
    kind = type(error).__name__
    return [kind, str(error) if isinstance(error, spaces.SpacesError) else f"{kind}: {error}"]


def rebuilt(description: list[str], lead: str = "") -> spaces.SpacesError:
    """An error of the described kind if that is one of ours."""
    name, text = description
    kind = getattr(errors, name, None)
    if not (isinstance(kind, type) and issubclass(kind, spaces.SpacesError)):
        kind = spaces.SpacesError
    return kind(lead + text)


def together(group: dist.ProcessGroup | None, step: Callable[[], Result]) -> Result:
    """Run a step in every worker. If it fails in one, all raise, so that none waits for ever."""
    failure = None
    try:
        result = step()
    except Exception as error:
        failure = error
    causes = [None if failure is None else described(failure)]
    if group is not None:
        own, causes = causes[0], causes * dist.get_world_size(group)
        dist.all_gather_object(causes, own, group)
    if failure is not None and causes.count(causes[0]) == len(causes):
        raise failure
    for rank, cause in enumerate(causes):
        if cause is not None:
            raise rebuilt(cause, f"On worker {rank}: ") from failure
    return result
