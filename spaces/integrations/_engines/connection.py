"""One worker's connection to a space, and the settings that it remembers."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from fnmatch import fnmatchcase
from typing import Any

import spaces


@dataclass(frozen=True)
class Settings:
    """The arguments of `update` that are remembered, so that later calls can leave them out."""

    address: str | None = None
    prefix: str = ""
    exclude: Sequence[str] = ("optim.*", "config.json", "generation_config.json")
    delta: bool = False
    relay: bool = False

    def updated(self, given: Mapping[str, Any]) -> Settings:
        if "token" in given:
            raise spaces.SettingError(
                "The token must not travel in a request or a log. Set SPACES_TOKEN for the engine."
            )
        known = [field.name for field in fields(self)]
        if strays := sorted(given.keys() - set(known)):
            raise spaces.SettingError(f"Unknown settings {strays}. There are {known}.")
        for name in ("delta", "relay"):
            value = given.get(name, False)
            if not isinstance(value, bool):
                raise spaces.SettingError(f"`{name}` is {value!r}. Pass true or false.")
        new = replace(self, **given)
        return replace(new, exclude=[new.exclude]) if isinstance(new.exclude, str) else new


def connect(address: str | None, timeout: float | None, *, relay: bool = False) -> spaces.Reader:
    """Connect with the token and the certificates of this process's environment."""
    if not address:
        raise spaces.SettingError("Give the trainer's `address`, or set SPACES_ADDRESS.")
    files = [os.environ.get(f"SPACES_TLS_{name}") for name in ("CERT", "KEY", "CA")]
    tls = spaces.TLS(files[0], files[1], files[2]) if any(files) else None
    if timeout is not None:
        # The connection that is kept must not have this call's timeout as its default.
        spaces.connect(address, tls=tls, timeout=timeout).close()
    return spaces.connect(address, tls=tls, relay=relay)


class TrainerConnection:
    """Connects when it is first needed, and again if the address or `relay` changes."""

    def __init__(self) -> None:
        self.settings = Settings()
        self._reader: spaces.Reader | None = None
        # One name that is not excluded, by which to ask for the version. Others may differ.
        self._sample = ""

    @property
    def address(self) -> str | None:
        return self.settings.address or os.environ.get("SPACES_ADDRESS")

    def configure(self, given: Mapping[str, Any]) -> None:
        settings = self.settings.updated(given)
        if (settings.address, settings.relay) != (self.settings.address, self.settings.relay):
            self.close()
        self.settings = settings

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()
        self._reader = None

    def reader(self, timeout: float | None = None) -> spaces.Reader:
        if self._reader is None:
            self._reader = connect(self.address, timeout, relay=self.settings.relay)
        return self._reader

    def await_version(self, least: int, timeout: float | None) -> int:
        """Wait until the trainer has a whole model of version `least`, and give its newest one."""
        reader, prefix = self.reader(timeout), self.settings.prefix
        newest = reader.wait(prefix, timeout=timeout, min_version=least)
        if newest is None:
            # Find out whether there is an older model, or none at all.
            newest = reader.wait(prefix, timeout=0)
        if newest is None:
            found = sorted({name.partition(".")[0] for name in reader.names()})[:8]
            raise spaces.PeerUnavailableError(
                f"The trainer has no whole model under the prefix {prefix!r}. The "
                f"names that it has begin with {found}."
            )
        if newest < least:
            raise spaces.VersionConflictError(f"The trainer is at version {newest}, not {least}.")
        return newest

    def published(self) -> dict[str, spaces.RemoteTensor]:
        """What is under the prefix and not excluded, by the names without the prefix."""
        reader, prefix, exclude = self.reader(), self.settings.prefix, self.settings.exclude
        names = (name.removeprefix(prefix) for name in reader.names() if name.startswith(prefix))
        kept = (name for name in names if not any(fnmatchcase(name, glob) for glob in exclude))
        views = {name: reader.get_tensor(prefix + name) for name in kept}
        self._sample = prefix + next(iter(views), "")
        return views

    def delta_base(
        self, last: spaces.PullReport | None, version: int | None
    ) -> spaces.PullReport | None:
        """The last report as a delta's base, unless that would make the read wait for a step."""
        if not self.settings.delta or last is None:
            return None
        if version is not None:
            return last
        return None if self.reader().wait(self._sample, last, timeout=0) is None else last
