"""One vLLM worker's connection to a space, and how its tensors reach `load_weights`."""

from __future__ import annotations

import os
import queue
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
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

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Settings:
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
            if not isinstance(value := given.get(name, False), bool):
                raise spaces.SettingError(f"`{name}` is {value!r}. Pass true or false.")
        new = replace(self, **given)
        return replace(new, exclude=[new.exclude]) if isinstance(new.exclude, str) else new


class TrainerConnection:
    def __init__(self) -> None:
        self.settings = Settings()
        # Of the weights in the model, if they are whole and came from here.
        self.version: int | None = None
        self._reader: spaces.Reader | None = None
        self._last_pull: spaces.PullReport | None = None
        # What the views were made for.
        self._published: object = None
        # One of their names. Those that are excluded may be at other versions.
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
            if not (address := self.settings.address or os.environ.get("SPACES_ADDRESS")):
                raise spaces.SettingError("Give the trainer's `address`, or set SPACES_ADDRESS.")
            files = [os.environ.get(f"SPACES_TLS_{name}") for name in ("CERT", "KEY", "CA")]
            tls = spaces.TLS(files[0], files[1], files[2]) if any(files) else None
            if timeout is not None:
                # The connection that is kept must not have this call's timeout as its default.
                spaces.connect(address, tls=tls, timeout=timeout).close()
            self._reader = spaces.connect(address, tls=tls, relay=self.settings.relay)
        return self._reader

    def await_version(self, least: int, timeout: float | None) -> int:
        """Gives the newest."""
        reader, prefix = self.reader(timeout), self.settings.prefix
        newest = reader.wait(prefix, timeout=timeout, min_version=least)
        if newest is None and (newest := reader.wait(prefix, timeout=0)) is None:
            found = sorted({name.partition(".")[0] for name in reader.names()})[:8]
            raise spaces.PeerUnavailableError(
                f"The trainer has no whole model under the prefix {prefix!r}. The "
                f"names that it has begin with {found}."
            )
        if newest < least:
            raise spaces.VersionConflictError(f"The trainer is at version {newest}, not {least}.")
        return newest

    def views(self, config: str) -> dict[str, spaces.RemoteTensor]:
        """By their names in the model's files, with each layer's next to each other.

        It is the same dict for as long as the same tensors are published.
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
        mapping: dict[str, Any] = {key: view for key, (_, view) in slices.items()}
        options |= {"mapping": mapping, "cast": True, "newer_than": self._base(options)}
        if whole:
            # A computed source is the one way to get tensors one by one with their version held.
            handover = _Handover()
            for name, view in whole.items():
                target[name] = torch.zeros(())
                mapping[name] = spaces.apply(handover.put, name, view)
            self._last_pull = handover.feed(load, self.reader().pull_async(target, **options))
        else:
            self._last_pull = self.reader().pull(target, **options)
        # The version that was pulled may be later than the one that was checked.
        self._check_heads()
        return self._last_pull

    def _base(self, options: Mapping[str, Any]) -> spaces.PullReport | None:
        """The last report, unless passing it would make the pull wait for another version."""
        if not self.settings.delta or (last := self._last_pull) is None:
            return None
        if options.get("version") is not None:
            return last
        return None if self.reader().wait(self._sample, last, timeout=0) is None else last


class _Handover:
    """Passes tensors from a pull in the background to a loader, one at a time."""

    def __init__(self) -> None:
        self._queue, self._seen = queue.Queue[tuple[str, torch.Tensor]](1), set[str]()
        self._is_wanted = True

    def put(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if name in self._seen:
            raise spaces.VersionConflictError("The version was lost midway. Update again.")
        self._seen.add(name)
        while self._is_wanted:
            with suppress(queue.Full):
                self._queue.put((name, tensor), timeout=_POLL_SECONDS)
                break
        return torch.zeros(())

    def feed(
        self, load: Callable[[Weights], object], pull: Future[spaces.PullReport]
    ) -> spaces.PullReport:
        try:
            load(self._arriving(pull))
        finally:
            # The pull runs to its end in any case, as the other workers are in it too.
            self._is_wanted = False
            pull.exception()
        return pull.result()

    def _arriving(self, pull: Future[spaces.PullReport]) -> Weights:
        while not (pull.done() and self._queue.empty()):
            with suppress(queue.Empty):
                yield self._queue.get(timeout=_POLL_SECONDS)
        pull.result()
