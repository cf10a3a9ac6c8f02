"""One vLLM worker's connection to a space, and how its tensors reach `load_weights`."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch

import spaces
from spaces.integrations.vllm.heads import check_tied, tied_heads

Weights = Iterator[tuple[str, torch.Tensor]]
# Each destination in live memory, with the view that goes there.
Slices = Mapping[str, tuple[torch.Tensor, "spaces.RemoteTensor"]]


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
                "The token must not travel in a request or a log. Set SPACES_TOKEN for vLLM."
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


class TrainerConnection:
    """Connects when it is first needed, and again if the address or `relay` changes."""

    def __init__(self) -> None:
        self.settings = Settings()
        # The version of the model's weights. None unless all of them have come from the space.
        self.version: int | None = None
        self._reader: spaces.Reader | None = None
        self._last_pull: spaces.PullReport | None = None
        # The prefix, names, shapes and dtypes for which `_views` was made.
        self._published: object = None
        # One name that is not excluded, by which to ask for the version. Others may differ.
        self._sample = ""
        self._views: dict[str, spaces.RemoteTensor] = {}
        # Heads that the engine ties, and that the trainer publishes as tensors of their own.
        self._heads: dict[str, spaces.RemoteTensor] = {}

    def configure(self, given: Mapping[str, Any]) -> None:
        settings = self.settings.updated(given)
        if (settings.address, settings.relay) != (self.settings.address, self.settings.relay):
            self.close()
        self.settings = settings

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()
        self._reader = self._published = None

    def reader(self, timeout: float | None = None) -> spaces.Reader:
        if self._reader is None:
            address = self.settings.address or os.environ.get("SPACES_ADDRESS")
            if not address:
                raise spaces.SettingError("Give the trainer's `address`, or set SPACES_ADDRESS.")
            files = [os.environ.get(f"SPACES_TLS_{name}") for name in ("CERT", "KEY", "CA")]
            tls = spaces.TLS(files[0], files[1], files[2]) if any(files) else None
            if timeout is not None:
                # The connection that is kept must not have this call's timeout as its default.
                spaces.connect(address, tls=tls, timeout=timeout).close()
            self._reader = spaces.connect(address, tls=tls, relay=self.settings.relay)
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

    def views(self, config: str) -> dict[str, spaces.RemoteTensor]:
        """The model's tensors by the names that its files would have, in the order of its layers.

        It gives the same dict for as long as the same tensors are published.
        """
        reader, prefix, exclude = self.reader(), self.settings.prefix, self.settings.exclude
        names = (name.removeprefix(prefix) for name in reader.names() if name.startswith(prefix))
        kept = (name for name in names if not any(fnmatchcase(name, glob) for glob in exclude))
        views = {name: reader.get_tensor(prefix + name) for name in kept}
        self._sample = prefix + next(iter(views), "")
        published = prefix, [(name, view.shape, view.dtype) for name, view in views.items()]
        if published != self._published:
            # transformers may not know the model, whose trainer must then use the files' names.
            with suppress(spaces.SettingError):
                views = spaces.pretrained_views(views, config)
            self._heads = {name: views.pop(name) for name in tied_heads(views, config)}
            ordered = sorted(views, key=partial(re.sub, r"\d+", lambda number: number[0].zfill(9)))
            self._published, self._views = published, {name: views[name] for name in ordered}
        self._check_heads()
        return self._views

    def _check_heads(self) -> None:
        for head in self._heads:
            check_tied(self.reader(), self._views | self._heads, head)

    def pull(
        self,
        slices: Slices,
        whole: Mapping[str, spaces.RemoteTensor],
        load: Callable[[Weights], object],
        **options: Any,
    ) -> spaces.PullReport:
        """Fill the slices, and stream the `whole` tensors through `load`, all at one version."""
        target = {key: tensor for key, (tensor, _) in slices.items()}
        mapping = {key: view for key, (_, view) in slices.items()}
        reader, base = self.reader(), self._base(options)
        if whole:
            with reader.pin(newer_than=base, views={**mapping, **whole}, **options) as pinned:
                report = spaces.PullReport(pinned.version, {}, 0.0, [], pinned.run_id)
                if slices:
                    report = pinned.pull(target, mapping, cast=True, newer_than=base)
                load(pinned.items(whole))
        else:
            report = reader.pull(target, mapping=mapping, cast=True, newer_than=base, **options)
        self._last_pull = report
        # The version that has arrived may be later than the one whose heads were checked.
        self._check_heads()
        return report

    def _base(self, options: Mapping[str, Any]) -> spaces.PullReport | None:
        """The last report as a delta's base, unless that would make the read wait for a step."""
        last = self._last_pull
        if not self.settings.delta or last is None:
            return None
        if options.get("version") is not None:
            return last
        return None if self.reader().wait(self._sample, last, timeout=0) is None else last
