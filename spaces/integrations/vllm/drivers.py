"""The steps of an update, for a `vllm.LLM` and for a server. Neither imports vLLM."""

from __future__ import annotations

import http.client
import json
import urllib.error
import urllib.request
from typing import Any

import spaces
from spaces_core.documents import has_form, parse_json
from spaces_core.limits import MAX_CONFIG_BYTES

NAME = "tensor_spaces"
# vLLM drops what a backend returns, so its workers get these two methods.
PREPARE, VERSION = f"{NAME}_prepare", f"{NAME}_version"

# What vLLM itself may take for a step, on top of the pull's timeout.
_GRACE_SECONDS = 600.0
# How much of a server's own error is passed on.
_ERROR_BYTES = 16 << 10


class OfflineDriver:
    def __init__(self, llm: Any) -> None:
        if not hasattr(llm, "llm_engine"):
            raise spaces.ArgumentError(f"Pass a vllm.LLM or a URL, not a {type(llm).__name__}.")
        self._llm = llm
        self.reported_version = llm.get_weight_version
        self.report_version = llm.update_weight_version

    def prepare(self, info: dict[str, Any]) -> Any:
        return self._llm.collective_rpc(PREPARE, args=(json.dumps(info),))[0]

    def has_replicas(self) -> bool:
        return False

    def pause(self) -> bool:
        """Such an engine runs only inside its caller's `generate`, so it was not running."""
        return False

    def resume(self) -> None: ...

    def transfer(self, info: dict[str, Any]) -> int:
        llm = self._llm
        try:
            llm.start_weight_update()
            llm.update_weights({"update_info": info})
            llm.finish_weight_update()
        except Exception as error:
            raise spaces.SpacesError(f"vLLM's update has failed: {error}") from error
        # These caches hold results of the old weights.
        llm.llm_engine.reset_encoder_cache()
        if not llm.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
            raise spaces.SpacesError("vLLM cannot empty its prefix cache. Update again.")
        return int(llm.collective_rpc(VERSION)[0])


class HttpDriver:
    def __init__(self, url: str, timeout: float | None) -> None:
        if not url.startswith(("http://", "https://")):
            raise spaces.SettingError(f"{url!r} is not a URL. Pass one like http://host:8000.")
        self._url = url.rstrip("/").removesuffix("/v1")
        self._timeout = (timeout or 0) + _GRACE_SECONDS

    def prepare(self, info: dict[str, Any]) -> Any:
        return self._first_result(dict, method=PREPARE, args=[json.dumps(info)])

    def has_replicas(self) -> bool:
        each, total = (self._get(f"get_world_size?include_dp={n}", "world_size") for n in (0, 1))
        return bool(each != total)

    def reported_version(self) -> str:
        return str(self._get("weight_info", "weight_version"))

    def report_version(self, version: str) -> None:
        self._ask("update_weight_version", new_version=version)

    def pause(self) -> bool:
        """Gives whether it was running. Pausing also empties its caches."""
        was_running = not self._get("is_sleeping", "is_sleeping")
        self._ask("pause?mode=wait")
        return was_running

    def resume(self) -> None:
        self._ask("resume")

    def transfer(self, info: dict[str, Any]) -> int:
        self._ask("start_weight_update")
        self._ask("update_weights", update_info=info)
        self._ask("finish_weight_update")
        # vLLM's server turns a worker's number into text.
        version = self._first_result(str, method=VERSION)
        if not version.isdecimal():
            raise self._strange("collective_rpc")
        return int(version)

    def _first_result(self, kind: type, **call: object) -> Any:
        reply = self._ask("collective_rpc", **call)
        first = reply["results"][:1] if has_form(reply, {"results": list}) else None
        if not first or not isinstance(first[0], kind):
            raise self._strange("collective_rpc")
        return first[0]

    def _get(self, route: str, field: str) -> Any:
        reply = self._request(route, None)
        if not isinstance(reply, dict) or field not in reply:
            raise self._strange(route)
        return reply[field]

    def _ask(self, route: str, **body: object) -> Any:
        return self._request(route, json.dumps(body).encode())

    def _request(self, route: str, body: bytes | None) -> Any:
        url, headers = f"{self._url}/{route}", {"Content-Type": "application/json"}
        try:
            request = urllib.request.Request(url, body, headers)
            with urllib.request.urlopen(request, timeout=self._timeout) as answer:
                text = answer.read(MAX_CONFIG_BYTES + 1)
        except urllib.error.HTTPError as error:
            with error:
                said = error.read(_ERROR_BYTES).decode(errors="replace")
            advice = "Start it with VLLM_SERVER_DEV_MODE=1." if error.code == 404 else said
            raise spaces.SpacesError(f"{url} gave {error.code}. {advice}") from None
        except OSError as error:
            raise spaces.PeerUnavailableError(f"Cannot reach vLLM at {url}: {error}.") from None
        except http.client.HTTPException:
            raise self._strange(route) from None
        return parse_json(text, f"The reply of {url}", spaces.ProtocolError)

    def _strange(self, route: str) -> spaces.SpacesError:
        return spaces.ProtocolError(
            f"{self._url}/{route} does not answer as vLLM does. Check that this is its URL."
        )
