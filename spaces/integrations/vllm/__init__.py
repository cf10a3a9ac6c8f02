"""The weight transfer backend and the load format `tensor_spaces`, which vLLM finds by itself.

`update` drives an engine, and needs no vLLM in its own process to do so over HTTP.
"""

from __future__ import annotations

import json
import logging
import urllib.error
import urllib.request
from collections.abc import Sequence
from typing import Any

import spaces

__all__ = ["update"]

_NAME = "tensor_spaces"
# vLLM drops what an update returns, so its workers get a method that tells the version.
_VERSION_METHOD = "tensor_spaces_version"
_INCOMPLETE = "incomplete"
# What vLLM itself may take for a step, on top of the pull's timeout.
_GRACE_SECONDS = 600.0


def update(
    engine: Any,
    address: str | None = None,
    *,
    prefix: str | None = None,
    exclude: Sequence[str] | None = None,
    version: int | None = None,
    min_version: int | None = None,
    timeout: float | None = None,
) -> int:
    """Bring a `vllm.LLM`, or the server at a URL, to one version of a space, and give its number.

    `address`, `prefix` and `exclude` stay as they were last given, here or to the load format. A
    server finishes its running requests first, and stays paused if the update fails.
    """
    given = {"address": address, "prefix": prefix, "exclude": exclude}
    given |= {"version": version, "min_version": min_version, "timeout": timeout}  # type: ignore[dict-item]
    info = {name: value for name, value in given.items() if value is not None}
    if isinstance(engine, str):
        return _update_server(engine, info)
    engine.update_weight_version(_INCOMPLETE)
    engine.start_weight_update()
    engine.update_weights({"update_info": info})
    engine.finish_weight_update()
    engine.reset_prefix_cache()
    landed = int(engine.collective_rpc(_VERSION_METHOD)[0])
    engine.update_weight_version(str(landed))
    return landed


def _update_server(url: str, info: dict[str, Any]) -> int:
    def post(route: str, **body: object) -> Any:
        data, headers = json.dumps(body).encode(), {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{url.rstrip('/')}/{route}", data, headers)
        try:
            with urllib.request.urlopen(
                request, timeout=info.get("timeout", 0) + _GRACE_SECONDS
            ) as answer:
                return json.load(answer)
        except urllib.error.HTTPError as error:
            said = error.read().decode(errors="replace")
            advice = "Start it with VLLM_SERVER_DEV_MODE=1." if error.code == 404 else said
            raise spaces.SpacesError(f"{request.full_url} gave {error.code}. {advice}") from None
        except OSError as error:
            raise spaces.PeerUnavailableError(f"Cannot reach vLLM at {url}: {error}.") from None

    # Pausing also drops the cached prefixes, which the old weights have computed.
    post("pause?mode=wait")
    post("update_weight_version", new_version=_INCOMPLETE)
    post("start_weight_update")
    post("update_weights", update_info=info)
    post("finish_weight_update")
    landed = int(post("collective_rpc", method=_VERSION_METHOD)["results"][0])
    post("update_weight_version", new_version=str(landed))
    post("resume")
    return landed


def _register() -> None:
    """Every process of every vLLM calls this, so it must not fail for one that is unsupported."""
    try:
        from spaces.integrations.vllm import backend
    except ImportError as error:
        logging.getLogger("spaces").warning("vLLM will not have %r: %s", _NAME, error)
    else:
        backend.register(_NAME, _VERSION_METHOD)
