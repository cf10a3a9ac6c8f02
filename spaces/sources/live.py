"""A running space as the source of a load or an export."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from spaces.adapters.huggingface import CONFIG, GENERATION_CONFIG
from spaces.sources.base import Copy, Source, Stored, settings_for
from spaces.sources.ranges import Progress
from spaces_client.client import Client, Fetched
from spaces_client.directory.records import source_key
from spaces_client.plan.views import View
from spaces_core.dtypes import VALUE
from spaces_core.geometry.boxes import Box
from spaces_core.host.values import unpack


class LiveSource(Source):
    """It lists the names that are registered when it is made."""

    def __init__(self, client: Client) -> None:
        super().__init__()
        self._client = client
        self._read: Callable[..., Fetched] = client.read
        claims = (
            (name, client.directory.holders(name).claims) for name in client.names(client.begin())
        )
        self._infos = {name: next(iter(infos)) for name, infos in claims if infos}
        for name, info in self._infos.items():
            if info.dtype == VALUE:
                self.values.add(name)
            else:
                self.tensors[name] = Stored.whole(info.shape, info.dtype)

    def __str__(self) -> str:
        return f"the space {self._client.directory.roster.name!r}"

    @contextmanager
    def pinned(self, keys: Iterable[str]) -> Iterator[int]:
        """Hold these keys at one version, which it gives. Their holders' next update waits."""
        with self._client.pin(self._views(keys)) as pin:
            self._read = pin.read
            yield pin.version

    def read(self, copies: Sequence[Copy], progress: Progress | None = None) -> None:
        targets = [copy.target for copy in copies]
        views = [View.of_box(self._infos[copy.key], copy.box) for copy in copies]
        self._read(views, targets)
        self.bytes_read += sum(c.box.volume * self.tensors[c.key].dtype.itemsize for c in copies)

    def read_values(self, names: Sequence[str]) -> list[Any]:
        keys = names
        if not keys:
            return []
        return list(map(unpack, self._read(self._views(keys)).tensors, keys))

    @cached_property
    def config_files(self) -> dict[str, dict[str, str]]:
        """The strings that are published under the names of config files, by their prefixes.

        They are read once, before any pin, as a pin holds only the names that are being loaded.
        """
        found: dict[str, dict[str, str]] = {}
        names = [name for name in self.values if name.endswith(CONFIG)]
        for name, text in zip(names, self.read_values(names)):
            file = GENERATION_CONFIG if name.endswith(GENERATION_CONFIG) else CONFIG
            if isinstance(text, str):
                found.setdefault(name.removesuffix(file), {})[file] = text
        return found

    def generation_settings(self, key: str) -> str | None:
        return settings_for(key, self.config_files)

    def place_of(self, key: str, chunk: Box) -> Hashable:
        return source_key(key, self._client.directory)

    def _views(self, keys: Iterable[str]) -> list[View]:
        """A value's size changes with it, so it is looked up anew."""
        op = self._client.begin()
        return list(map(View.whole, self._client.locator.describe_all(list(keys), op)))
