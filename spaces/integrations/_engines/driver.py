"""`Driver`: how the calling process reaches an engine. It imports no engine."""

from __future__ import annotations

import http.client
import json
import urllib.error
import urllib.request
from abc import ABC, abstractmethod
from typing import Any

import spaces
from spaces_core.documents import parse_json
from spaces_core.limits import MAX_CONFIG_BYTES

# The name of our plug-in in each engine.
NAME = "tensor_spaces"

# What the engine itself may take for a step, on top of the call's timeout.
_GRACE_SECONDS = 600.0
# How much of a server's own error is passed on.
_ERROR_BYTES = 16 << 10


class Driver(ABC):
    # The engine's name, for messages.
    engine: str

    @abstractmethod
    def ask(self, request: str) -> str:
        """Run `Worker.answer(request)` in every worker, and give any one's reply.

        Workers of one group all give the same reply. It must work while the engine serves, is
        paused or sleeps. If a replica with a group of its own fails, this gives that or raises.
        """

    @abstractmethod
    def write(self, request: str) -> None:
        """Run `Worker.write(request)` in every worker, and empty the engine's caches."""

    @abstractmethod
    def reported_version(self) -> str: ...

    @abstractmethod
    def report_version(self, version: str) -> None:
        """Set the version that the engine tells its clients."""

    def has_replicas(self) -> bool:
        """Whether the workers form several groups, which cannot agree among themselves."""
        return False

    def is_running(self) -> bool:
        """False if the engine is paused or asleep, or runs only inside its caller's calls."""
        return False

    def pause(self) -> None:  # noqa: B027
        """Let the running requests end, and start no others. Only a running engine is paused."""

    def resume(self) -> None: ...  # noqa: B027


class Server:
    """The HTTP routes of an engine, which take and give JSON."""

    def __init__(
        self, engine: str, url: str, timeout: float | None, if_absent: str, key: str | None = None
    ) -> None:
        """`if_absent` is the advice for a route that the server lacks. `key` is its API key."""
        if not url.startswith(("http://", "https://")):
            raise spaces.SettingError(f"{url!r} is not a URL. Pass one like http://host:8000.")
        self._engine, self._if_absent, self._key = engine, if_absent, key
        self._url = url.rstrip("/").removesuffix("/v1")
        self._timeout = (timeout or 0) + _GRACE_SECONDS

    def get(self, route: str, field: str) -> Any:
        reply = self._request(route, None)
        if not isinstance(reply, dict) or field not in reply:
            raise self.strange(route)
        return reply[field]

    def post(self, route: str, **body: object) -> Any:
        return self._request(route, json.dumps(body).encode())

    def strange(self, route: str) -> spaces.SpacesError:
        return spaces.ProtocolError(
            f"{self._url}/{route} does not answer as {self._engine} does. Check that this is its "
            "URL."
        )

    def _request(self, route: str, body: bytes | None) -> Any:
        url, headers = f"{self._url}/{route}", {"Content-Type": "application/json"}
        try:
            request = urllib.request.Request(url, body, headers)
            if self._key:
                request.add_unredirected_header("Authorization", f"Bearer {self._key}")
            with urllib.request.urlopen(request, timeout=self._timeout) as answer:
                text = answer.read(MAX_CONFIG_BYTES + 1)
        except urllib.error.HTTPError as error:
            with error:
                said = error.read(_ERROR_BYTES).decode(errors="replace")
            advice = self._if_absent if error.code == 404 else said
            raise spaces.SpacesError(f"{url} gave {error.code}. {advice}") from None
        except OSError as error:
            raise spaces.PeerUnavailableError(
                f"Cannot reach {self._engine} at {url}: {error}."
            ) from None
        except http.client.HTTPException:
            raise self.strange(route) from None
        # Some routes answer with a status alone.
        return parse_json(text or b"null", f"The reply of {url}", spaces.ProtocolError)
