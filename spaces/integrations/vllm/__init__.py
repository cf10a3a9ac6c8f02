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

    The arguments up to `relay` stay as they were last given, here or to the load format. A server
    finishes its running requests first. It stays paused if weights had begun to change when the
    update failed.
    """
    given: dict[str, Any] = {"address": address, "prefix": prefix, "exclude": exclude}
    given |= {"delta": delta, "relay": relay}
    given |= {"version": version, "min_version": min_version, "timeout": timeout}
    info = {name: value for name, value in given.items() if value is not None}
    driver = HttpDriver(engine, timeout) if isinstance(engine, str) else OfflineDriver(engine)
    # Most mistakes show here, while the engine still serves.
    if (found := driver.prepare(info))["error"] is not None:
        raise spaces.SpacesError(f"vLLM was not updated, and is as it was. {found['error']}")
    if driver.has_replicas():
        # Replicas may choose apart from each other.
        info.pop("min_version", None)
        info.setdefault("version", found["newest"])
    was_broken = driver.reported_version() == _INCOMPLETE
    was_running = driver.pause()
    driver.report_version(_INCOMPLETE)
    driver.report_version(str(landed := driver.transfer(info)))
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
