"""How the calling process reaches a `vllm.LLM` or a server. Neither way imports vLLM."""

from __future__ import annotations

import json
from functools import cached_property
from typing import Any

import spaces
from spaces.integrations._engines.driver import NAME, Driver, Server
from spaces_core.documents import has_form

# vLLM drops what a backend returns, so its workers get these methods.
ANSWER, CONFIRM, VERSION = f"{NAME}_answer", f"{NAME}_confirm", f"{NAME}_version"


def driver_for(engine: Any, timeout: float | None) -> Driver:
    return HttpDriver(engine, timeout) if isinstance(engine, str) else OfflineDriver(engine)


class OfflineDriver(Driver):
    engine = "vLLM"

    def __init__(self, llm: Any) -> None:
        if not hasattr(llm, "llm_engine"):
            raise spaces.ArgumentError(f"Pass a vllm.LLM or a URL, not a {type(llm).__name__}.")
        self._llm = llm

    def ask(self, request: str) -> str:
        return str(self._llm.collective_rpc(ANSWER, args=(request,))[0])

    def write(self, request: str) -> None:
        llm = self._llm
        try:
            llm.start_weight_update()
            llm.update_weights({"update_info": json.loads(request)["info"]})
            llm.finish_weight_update()
        except Exception as error:
            raise spaces.SpacesError(f"vLLM's update has failed: {error}") from error
        # These caches hold results of the old weights.
        llm.llm_engine.reset_encoder_cache()
        if not llm.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
            raise spaces.SpacesError("vLLM cannot empty its prefix cache. Update again.")

    def reported_version(self) -> str:
        return str(self._llm.get_weight_version())

    def report_version(self, version: str) -> None:
        self._llm.update_weight_version(version)


class HttpDriver(Driver):
    engine = "vLLM"

    def __init__(self, url: str, timeout: float | None) -> None:
        self._server = Server(self.engine, url, timeout, "Start it with VLLM_SERVER_DEV_MODE=1.")
        self._has_paused = False

    def ask(self, request: str) -> str:
        reply = self._server.post("collective_rpc", method=ANSWER, args=[request])
        first = reply["results"][:1] if has_form(reply, {"results": list}) else None
        if not first or not isinstance(first[0], str):
            raise self._server.strange("collective_rpc")
        if self.has_replicas() and first[0].startswith('{"error": null'):
            # The server passes on the results of one replica, but the errors of all.
            self._server.post("collective_rpc", method=CONFIRM)
        return first[0]

    def write(self, request: str) -> None:
        post = self._server.post
        post("start_weight_update")
        post("update_weights", update_info=json.loads(request)["info"])
        post("finish_weight_update")
        if not self._has_paused:
            # Our own pause empties them. This leaves alone what frozen requests still use.
            post("reset_encoder_cache")
            post("reset_prefix_cache")

    def reported_version(self) -> str:
        return str(self._server.get("weight_info", "weight_version"))

    def report_version(self, version: str) -> None:
        self._server.post("update_weight_version", new_version=version)

    def has_replicas(self) -> bool:
        return self._world_sizes[0] != self._world_sizes[1]

    @cached_property
    def _world_sizes(self) -> list[object]:
        return [self._server.get(f"get_world_size?include_dp={n}", "world_size") for n in (0, 1)]

    def is_running(self) -> bool:
        return not self._server.get("is_sleeping", "is_sleeping")

    def pause(self) -> None:
        self._server.post("pause?mode=wait")
        self._has_paused = True

    def resume(self) -> None:
        self._server.post("resume")
        self._has_paused = False
