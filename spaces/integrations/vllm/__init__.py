"""The weight transfer backend and the load format `tensor_spaces`, which vLLM finds by itself.

`update` drives an engine, and needs no vLLM in its own process to do so over HTTP.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import spaces
from spaces.integrations.vllm.drivers import NAME, HttpDriver, OfflineDriver

__all__ = ["update"]

_INCOMPLETE = "incomplete"


def update(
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
    """Bring a `vllm.LLM`, or the server at a URL, to one version of a space, and give its number.

    Call it from one process. A server finishes its running requests first. If the update fails
    after weights have begun to change, the server stays paused until an update succeeds.

    `address`, `prefix`, `exclude`, `delta` and `relay` are remembered, from an earlier call or from
    the load format, so later calls can leave them out.

    Args:
        engine: A `vllm.LLM`, or a server's URL.
        address: The host:port of any of the trainer's ranks.
        prefix: What the published names of the model's tensors begin with.
        exclude: Globs for the names under the prefix that are not the model's.
        delta: Whether to fetch only the changes since the last update, where the trainer has them.
        relay: Whether the workers pass what they get on to other engines' workers.
        version: Wait for exactly this version.
        min_version: Wait for this version or a later one.
        timeout: The most seconds to wait for the trainer.
    """
    given: dict[str, Any] = {"address": address, "prefix": prefix, "exclude": exclude}
    given |= {"delta": delta, "relay": relay}
    given |= {"version": version, "min_version": min_version, "timeout": timeout}
    info = {name: value for name, value in given.items() if value is not None}
    driver = HttpDriver(engine, timeout) if isinstance(engine, str) else OfflineDriver(engine)
    # Most mistakes show here, while the engine still serves.
    found = driver.prepare(info)
    if found["error"] is not None:
        raise spaces.SpacesError(f"vLLM was not updated, and is as it was. {found['error']}")
    if driver.has_replicas():
        # Each replica would choose a version by itself, so all are given one.
        info.pop("min_version", None)
        info.setdefault("version", found["newest"])
    was_broken = driver.reported_version() == _INCOMPLETE
    was_running = driver.pause()
    driver.report_version(_INCOMPLETE)
    landed = driver.transfer(info)
    driver.report_version(str(landed))
    if was_running or was_broken:
        driver.resume()
    return landed


def _register() -> None:
    """Every process of every vLLM calls this, so it must not fail for one that is unsupported."""
    try:
        from spaces.integrations.vllm import backend
    except ImportError as error:
        logging.getLogger("spaces").warning("vLLM will not have %r: %s", NAME, error)
    else:
        backend.register()
