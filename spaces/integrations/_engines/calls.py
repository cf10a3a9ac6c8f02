"""`update`, `follow` and `verify`, for any engine that has a driver."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import spaces
from spaces.integrations._engines.connection import connect
from spaces.integrations._engines.driver import Driver
from spaces.integrations._engines.messages import rebuilt, request
from spaces_core.documents import parse_json

_INCOMPLETE = "incomplete"
_ATTEMPTS = 2
_PASSING = (spaces.PeerUnavailableError, spaces.VersionConflictError, spaces.IncompleteTensorError)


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
        return _update(self._driver_for(engine, timeout), info)[0]

    def follow(
        self,
        engine: Any,
        address: str | None = None,
        *,
        every: int = 1,
        on_update: Callable[[int], object] | None = None,
        prefix: str | None = None,
        exclude: Sequence[str] | None = None,
        delta: bool | None = None,
        relay: bool | None = None,
        timeout: float | None = None,
    ) -> int | None:
        """Update an engine to each newer version, and return when the trainer has finished.

        Call it from one process, which needs the space's token too. It follows a trainer through
        restarts, and raises if one that has crashed is not back in time. The result is the last
        version, or None if the trainer has published none. Other arguments are those of `update`.

        Args:
            every: Take only each Nth version, and the last.
            on_update: It is called with each version that the engine has got. The next update
                waits for it, so it may generate with the engine.
            timeout: The most seconds to wait for a trainer to start or to come back.
        """
        if on_update is not None and not callable(on_update):
            raise spaces.ArgumentError("`on_update` must be a function that takes a version.")
        info = _given(address=address, prefix=prefix, exclude=exclude, delta=delta, relay=relay)
        driver, landed = self._driver_for(engine, timeout), None
        where = _ask(driver, request("where")) | info
        with (
            connect(where["address"], timeout) as reader,
            reader.versions(where["prefix"], every, timeout) as versions,
        ):
            for _ in versions:
                landed, run_id = _persist(driver, info | _given(timeout=timeout))
                versions.took(landed, run_id)
                if on_update is not None:
                    on_update(landed)
        return landed

    def verify(
        self,
        engine: Any,
        address: str | None = None,
        *,
        version: int | None = None,
        prefix: str | None = None,
        exclude: Sequence[str] | None = None,
        timeout: float | None = None,
    ) -> int:
        """Check by checksums that an engine's weights are those of a version, and give its number.

        Call it from one process. It raises `WeightsDifferError`, which names the first weight that
        differs, or another `SpacesError` if it cannot check them all. The trainer must still have
        the `version`, which by default is its newest. The other arguments default to those that
        `update` remembers, and this call changes none of them.
        """
        info = _given(address=address, prefix=prefix, exclude=exclude)
        info |= _given(version=version, timeout=timeout)
        driver = self._driver_for(engine, timeout)
        lead = f"{driver.engine} was not verified. "
        found = int(_ask(driver, request("verify", info), lead)["version"])
        if version is None and driver.has_replicas():
            # Each replica has chosen a version by itself.
            _ask(driver, request("verify", info | {"version": found}), lead)
        return found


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


def _persist(driver: Driver, info: dict[str, Any]) -> tuple[int, str]:
    """Update, and try again if the trainer has died or moved on in the middle of that."""
    for _ in range(_ATTEMPTS - 1):
        with suppress(*_PASSING):
            return _update(driver, info)
    return _update(driver, info)


def _update(driver: Driver, info: dict[str, Any]) -> tuple[int, str]:
    """Gives the version that the engine has got, and the trainer's run that it is from."""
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
    has_begun = False
    try:
        if is_running:
            driver.pause()
        driver.report_version(_INCOMPLETE)
        has_begun = True
        driver.write(request("write", info))
    except (spaces.SpacesError, KeyboardInterrupt) as error:
        failure = error
    is_doubted = has_replicas and has_begun and failure is not None
    try:
        outcome = _ask(driver, request("outcome", is_doubted=is_doubted))
    except spaces.SpacesError as error:
        raise failure or error from None
    try:
        if outcome["is_intact"]:
            driver.report_version(before if outcome["failure"] else str(outcome["version"]))
    finally:
        # The workers owe it no longer, so a later update would take the pause for the user's.
        if outcome["resumes"]:
            driver.resume()
    if outcome["failure"] and not isinstance(failure, KeyboardInterrupt):
        broken = f"{driver.engine}'s weights are incomplete until an update succeeds. "
        raise rebuilt(
            outcome["failure"], unchanged if outcome["is_intact"] else broken
        ) from failure
    if failure is not None:
        raise failure
    return int(outcome["version"]), str(outcome["run_id"])
