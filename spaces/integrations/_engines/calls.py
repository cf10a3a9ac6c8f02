"""`update`, `follow` and `verify`, for any engine that has a driver."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import spaces
from spaces.integrations._engines.driver import Driver
from spaces.integrations._engines.messages import rebuilt, request
from spaces_core.documents import parse_json

_INCOMPLETE = "incomplete"


class Calls:
    """An engine's module offers these methods as its functions."""

    def __init__(self, driver_for: Callable[[Any, float | None], Driver]) -> None:
        """`driver_for` takes the user's `engine` and `timeout`."""
        self._driver_for = driver_for

    def update(
        self,
        engine: Any,
        address: str | None = None,
        *,
        prefix: str | None = None,
        exclude: Sequence[str] | None = None,
        delta: bool | None = None,
        relay: bool | None = None,
        version: int | None = None,
        min_version: int | None = None,
        timeout: float | None = None,
    ) -> int:
        """Bring an engine to one version of a space, and give that version's number.

        Call it from one process. A server finishes its running requests first. If the update fails
        after weights have begun to change, the server stays paused until an update succeeds.

        `address`, `prefix`, `exclude`, `delta` and `relay` are remembered, from an earlier call or
        from the load format, so later calls can leave them out.

        Args:
            engine: The engine's own object, or a server's URL.
            address: The host:port of any of the trainer's ranks.
            prefix: What the published names of the model's tensors begin with.
            exclude: Globs for the names under the prefix that are not the model's.
            delta: Whether to fetch only what has changed, where the trainer keeps the changes.
            relay: Whether the workers pass what they get on to other engines' workers.
            version: Wait for exactly this version.
            min_version: Wait for this version or a later one.
            timeout: The most seconds to wait for the trainer.
        """
        info = _given(address=address, prefix=prefix, exclude=exclude, delta=delta, relay=relay)
        info |= _given(version=version, min_version=min_version, timeout=timeout)
        return _update(self._driver_for(engine, timeout), info)


def _given(**arguments: object) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


def _ask(driver: Driver, asked: str, lead: str = "") -> dict[str, Any]:
    what = f"The reply of {driver.engine}'s workers"
    reply = parse_json(driver.ask(asked), what, spaces.ProtocolError)
    if not isinstance(reply, dict) or "error" not in reply:
        raise spaces.ProtocolError(f"{what} is not one of tensor spaces. Check the engine's URL.")
    if reply["error"] is not None:
        raise rebuilt(reply["error"], lead)
    return reply


def _update(driver: Driver, info: dict[str, Any]) -> int:
    unchanged = f"{driver.engine} was not updated, and is as it was. "
    is_running = driver.is_running()
    found = _ask(driver, request("prepare", info, is_running=is_running), unchanged)
    has_replicas = driver.has_replicas()
    if has_replicas:
        # Each replica would choose a version by itself, so all are given one.
        info = {"version": found["newest"], **info}
        info.pop("min_version", None)
    before = driver.reported_version()
    failure: BaseException | None = None
    try:
        if is_running:
            driver.pause()
        driver.report_version(_INCOMPLETE)
        driver.write(request("write", info))
    except (spaces.SpacesError, KeyboardInterrupt) as error:
        failure = error
    try:
        outcome = _ask(driver, request("outcome", is_doubted=has_replicas and bool(failure)))
    except spaces.SpacesError as error:
        raise failure or error from None
    if outcome["is_intact"]:
        driver.report_version(before if outcome["failure"] else str(outcome["version"]))
    if outcome["resumes"]:
        driver.resume()
    if outcome["failure"] and not isinstance(failure, KeyboardInterrupt):
        broken = f"{driver.engine}'s weights are incomplete until an update succeeds. "
        raise rebuilt(outcome["failure"], unchanged if outcome["is_intact"] else broken) from failure
    if failure is not None:
        raise failure
    return int(outcome["version"])
