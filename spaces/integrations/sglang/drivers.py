"""Reaches an `sglang.Engine` or a server. Each step is one `plugin_weight_update` request."""

from __future__ import annotations

import asyncio
import os
from abc import abstractmethod
from typing import Any

import spaces
from spaces.integrations._engines.driver import NAME, Driver, Server
from spaces_core.documents import has_form, parse_json

_ROUTE = "plugin_weight_update"
_KEY = "SGLANG_ADMIN_API_KEY"
_STATE = {"version": str, "is_running": bool, "has_replicas": bool}
_INSTALL = (
    "It needs SGLang 1.0 or later, with tensor-spaces installed beside it. If SGLANG_PLUGINS is "
    f"set, it must list {NAME}."
)
# What SGLang itself answers, if no plug-in takes the request.
_NOT_TAKEN = "must run between"


def driver_for(engine: Any, timeout: float | None) -> Driver:
    return _HttpDriver(engine, timeout) if isinstance(engine, str) else _OfflineDriver(engine)


class _SGLangDriver(Driver):
    engine = "SGLang"

    @abstractmethod
    def _send(self, payload: dict[str, str]) -> str:
        """Give the reply's message, or raise it."""

    def _step(self, step: str, text: str = "") -> str:
        try:
            return self._send({"step": step, "text": text})
        except spaces.SpacesError as error:
            if _NOT_TAKEN in str(error):
                raise spaces.SettingError(f"This engine lacks the plug-in. {_INSTALL}") from None
            raise

    def _state(self, field: str) -> Any:
        state = parse_json(self._step("state"), "SGLang's state", spaces.ProtocolError)
        if not has_form(state, _STATE):
            raise spaces.ProtocolError("The engine does not answer as SGLang does. Check its URL.")
        return state[field]

    def ask(self, request: str) -> str:
        return self._step("ask", request)

    def write(self, request: str) -> None:
        self._step("write", request)

    def reported_version(self) -> str:
        return str(self._state("version"))

    def report_version(self, version: str) -> None:
        self._step("report", version)

    def has_replicas(self) -> bool:
        return bool(self._state("has_replicas"))

    def is_running(self) -> bool:
        return bool(self._state("is_running"))

    def pause(self) -> None:
        self._step("pause")

    def resume(self) -> None:
        self._step("resume")


class _HttpDriver(_SGLangDriver):
    def __init__(self, url: str, timeout: float | None) -> None:
        key = os.environ.get(_KEY, "").strip()
        self._server = Server(self.engine, url, timeout, _INSTALL, key)
        if not (key and key.isascii() and key.isprintable()):
            raise spaces.SettingError(
                f"An SGLang server takes updates only with its admin key. Set {_KEY} to the same "
                "secret, in ASCII, for the server and for this process."
            )

    def _send(self, payload: dict[str, str]) -> str:
        reply = self._server.post(_ROUTE, handler=NAME, payload=payload)
        if not has_form(reply, {"message": str}):
            raise self._server.strange(_ROUTE)
        return str(reply["message"])


class _OfflineDriver(_SGLangDriver):
    def __init__(self, engine: Any) -> None:
        if getattr(engine, "tokenizer_manager", None) is None:
            raise spaces.ArgumentError(
                f"Pass the first node's sglang.Engine or a URL, not a {type(engine).__name__}."
            )
        self._manager = engine.tokenizer_manager
        # `async_generate` ties the engine to its caller's loop, which may not be `engine.loop`.
        self._loop: asyncio.AbstractEventLoop = self._manager.event_loop or engine.loop
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return
        raise spaces.ArgumentError(
            "This call would block the event loop. Run it with `await asyncio.to_thread(...)`."
        )

    def is_running(self) -> bool:
        """Without a loop, an engine runs only inside its caller's `generate`."""
        return self._loop.is_running() and super().is_running()

    def _send(self, payload: dict[str, str]) -> str:
        from sglang.srt.managers.io_struct import PluginWeightUpdateReqInput

        request = PluginWeightUpdateReqInput(handler=NAME, payload=payload)
        call = self._manager.plugin_weight_update(request, None)
        if self._loop.is_running():
            reply = asyncio.run_coroutine_threadsafe(call, self._loop).result()
        else:
            reply = self._loop.run_until_complete(call)
        if not reply.success:
            raise spaces.SpacesError(reply.message)
        return str(reply.message)
