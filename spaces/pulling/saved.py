"""`open_checkpoint`: reads a checkpoint with the calls that read a running space."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

from spaces.adapters.hooks import Loading
from spaces.binding.cache import BindingCache
from spaces.binding.mapping import NameMap
from spaces.pulling.pinned import Pinned, handed_out, views_to_pin
from spaces.pulling.pull import Pull
from spaces.pulling.report import PullReport
from spaces.pulling.target import Target, TargetItems
from spaces.sources.checkpoint import CheckpointSource
from spaces.sources.opening import open_files
from spaces.storage.locations import locate
from spaces_client.client import ANY
from spaces_client.plan.views import View
from spaces_client.tensor import RemoteTensor
from spaces_core.arguments import expect


class OpenCheckpoint:
    """What `open_checkpoint` returns. Any thread may use it, and it waits for no other process."""

    def __init__(self, source: CheckpointSource) -> None:
        self._source, self._bindings = source, BindingCache()

    def __repr__(self) -> str:
        return f"OpenCheckpoint({str(self._source)!r})"

    def names(self) -> list[str]:
        """The keys of all saved tensors and plain values, sorted."""
        self._source.lifetime.check()
        return sorted(self._source.catalog().names())

    def get_tensor(self, name: str) -> RemoteTensor:
        """A view of a saved tensor or plain value. A slice of it reads only that part's bytes."""
        expect(name, str, "name")
        (info,) = self._source.catalog().describe([name], self._source.begin())
        return RemoteTensor(self._source, name, View.whole(info))

    def pull(
        self,
        target: Target,
        prefix: str = "",
        mapping: NameMap | None = None,
        *,
        cast: bool = False,
        progress: Callable[[int, int], object] | None = None,
    ) -> PullReport:
        """Fill a state dict or a module in place. The arguments are those of `Reader.pull`."""
        op = self._source.begin()
        pull = Pull(self._source, self._bindings, TargetItems(target), prefix, mapping, cast, op)
        with Loading() as loading:
            return pull.run(op, ANY, None, progress, None, loading)

    def pin(
        self, prefix: str = "", *, views: Mapping[str, RemoteTensor] | None = None
    ) -> AbstractContextManager[Pinned]:
        """Give what is under `prefix`, or else the `views`, as `Reader.pin` does, at version 0."""
        chosen = views_to_pin(self._source, prefix, views, self._source.begin())
        return handed_out(Pinned(self._source, chosen, prefix, self._bindings))

    def close(self) -> None:
        """Close the files. Its views raise from now on, but fetched tensors stay valid."""
        self._source.close()

    def __enter__(self) -> OpenCheckpoint:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_checkpoint(path: str | os.PathLike[str]) -> OpenCheckpoint:
    """Open a DCP or Hugging Face folder, or a safetensors or torch.save file, by path or URL.

    Any process may call it alone. It reads only the index, and never runs a checkpoint's code: a
    plain value that would need that raises when it is read. If the checkpoint is overwritten
    meanwhile, a read gives the values that were there at the opening, or raises `CheckpointError`.
    """
    return OpenCheckpoint(open_files(locate(path)))


def source_of_checkpoint(saved: OpenCheckpoint) -> CheckpointSource:
    return saved._source  # noqa: SLF001
