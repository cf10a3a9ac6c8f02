"""What a source holds: names, shapes, dtypes and ties, but no values. It needs no torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from operator import add, le

from spaces.sources.paths import Path
from spaces.storage.base import OversizeError, damaged
from spaces_client.plan.views import View, ViewPart
from spaces_core.dtypes import VALUE
from spaces_core.errors import IncompleteTensorError, PeerUnavailableError, TensorNotFoundError
from spaces_core.geometry.boxes import Box, Shape, carve
from spaces_core.manifest import TensorInfo
from spaces_core.threads.operation import Operation
from spaces_core.wording import abbreviate

# Finding the holes among a real layout's chunks takes a few steps for each chunk.
_FREE_STEPS, _STEPS_PER_CHUNK = 1 << 19, 64


class Catalog(ABC):
    """Lists a source's tensors and plain values. Its `str` says where they are.

    A plain value has the dtype VALUE, and the number of its bytes as its shape. A method makes no
    call and does not wait, unless it takes an `Operation`.
    """

    # Each name's place in the saved tree, if that is known. Any further name was an empty dict.
    paths: Mapping[str, Path] = {}
    # Stock DCP records no empty dict in `paths`, and it records every key of a dict as text.
    is_stock = True
    # Whether the version that a read reports means anything.
    has_versions = False

    @property
    def layout(self) -> int:
        """A number that rises when a name comes or goes, or gets another shape or dtype."""
        return 0

    @property
    def revision(self) -> int:
        """A number that rises whenever an `identity` may have changed."""
        return 0

    @abstractmethod
    def names(self, prefix: str = "") -> list[str]:
        """The names under a prefix of all tensors and plain values that can be read now."""

    def known_names(self, prefix: str = "") -> list[str]:
        """`names`, and those that only a silent rank holds."""
        return self.names(prefix)

    @abstractmethod
    def find(self, name: str) -> TensorInfo | None:
        """A name's shape and dtype, or None if the source does not have the name."""

    def whole(self, name: str) -> View:
        """The view of all of one of `names()`."""
        info = self.find(name)
        if info is None:
            raise TensorNotFoundError(f"{name!r} is no longer in {self}.")
        return View.whole(info)

    def tensor_names(self) -> list[str]:
        """`names()` without those of plain values."""
        infos = map(self.find, self.names())
        return [info.name for info in infos if info is not None and info.dtype != VALUE]

    def silent_ranks(self, prefix: str | None = None) -> list[str]:
        """A sentence about each rank that has not answered, so that its names are left out.

        With a `prefix`, only the ranks count that may hold a name under it which no other has.
        """
        return []

    def check_no_name_is_hidden(self, prefix: str, advice: str = "") -> None:
        """Raise if a silent rank may hold a name under `prefix` that no other rank has."""
        silences = self.silent_ranks(prefix)
        if silences:
            message = f"{silences[0]}. Names that only that rank holds would be missing. {advice}"
            raise PeerUnavailableError(message.rstrip())

    def has(self, info: TensorInfo) -> bool:
        """Whether the source gives the name this shape and dtype."""
        return self.find(info.name) == info

    @abstractmethod
    def identity(self, source: str | View) -> Hashable:
        """A key that is equal for names, or for views, whose elements are stored only once."""

    def first_hole(self, view: View) -> tuple[str, Box] | None:
        """A range that the view needs and that will never be there, with its tensor's name."""
        return None

    def writers(self, names: Iterable[str]) -> Counter[str]:
        """How many chunks of these tensors each rank has saved, where that is known."""
        return Counter()

    def check_saved(self, view: View) -> None:
        if hole := self.first_hole(view):
            raise IncompleteTensorError(f"{hole[0]!r} {hole[1]} was not saved in {self}.")

    def await_names(self, missing: Callable[[], list[str]], op: Operation) -> None:
        """Return once `missing` gives no name. Only a running space is worth waiting for."""
        if names := missing():
            listed = abbreviate(list(map(repr, names)))
            raise TensorNotFoundError(f"{self} does not hold {listed}. See names().")

    def describe(self, names: Iterable[str], op: Operation) -> list[TensorInfo]:
        """The shape and dtype of each name. It waits for them as `await_names` does."""
        found = [(name, self.find(name)) for name in names]
        self.await_names(lambda: [name for name, info in found if info is None], op)
        return [info for _, info in found if info is not None]

    def await_whole(self, views: Iterable[View], op: Operation, *, wait: bool = True) -> None:
        """Raise if a view has a hole. With `wait`, the ranks of a space may still fill it."""
        for view in views:
            self.check_saved(view)

    def is_live(self, views: Iterable[View]) -> bool:
        """Whether any of the views' tensors changes with its holder's updates."""
        return False

    def catch_up(self, op: Operation) -> None:  # noqa: B027
        """Wait for the news of any change that a read has come across."""

    def step(self, op: Operation) -> None:
        """Call this now and then during long planning. It raises if the call has to end."""
        op.check()


class CheckpointCatalog(Catalog):
    """The contents of a checkpoint's files, which never change once they have been listed."""

    def __init__(self, where: str) -> None:
        self._where = where
        self.infos: dict[str, TensorInfo] = {}
        # The saved boxes of each tensor, which are disjoint and not empty. Values have no entry.
        self.chunks: dict[str, list[Box]] = {}
        # For each tensor of which a stock save has left a part out, the ranges that are missing.
        self._holes: dict[str, list[Box]] = {}
        # By a shape and its chunks as given: those chunks in order, and the holes between them.
        self._layouts: dict[tuple[Shape, tuple[Box, ...]], tuple[list[Box], list[Box]]] = {}
        self._steps = _FREE_STEPS
        # For the prefix of each transformers model, the text of its config files by their names.
        self.models: Mapping[str, Mapping[str, str]] = {}

    def __str__(self) -> str:
        return self._where

    def add(self, info: TensorInfo, chunks: Iterable[Box] | None = None) -> None:
        """List a plain value, or a tensor that was saved in these chunks or else in one."""
        self.infos[info.name] = info
        if info.dtype == VALUE:
            return
        if chunks is None:
            self.chunks[info.name] = [Box.whole(info.shape)] if all(info.shape) else []
            return
        layout = info.shape, tuple(chunks)
        if layout not in self._layouts:
            saved = sorted({chunk for chunk in layout[1] if chunk.volume})
            self._layouts[layout] = saved, self._find_holes(info, saved)
        self.chunks[info.name], holes = self._layouts[layout]
        if holes:
            self._holes[info.name] = holes

    def _find_holes(self, info: TensorInfo, chunks: list[Box]) -> list[Box]:
        """The chunks are sorted. Their volumes cannot tell, since an overlap may hide a hole."""
        passed, ahead = list[Box](), [Box.whole(info.shape)] if all(info.shape) else []
        for chunk in chunks:
            fits = len(chunk.offset) == len(chunk.length) == len(info.shape)
            if not fits or not all(map(le, map(add, *chunk), info.shape)):
                raise damaged(self, f"{info.name!r} {list(info.shape)} has a chunk at {chunk}")
            # No later chunk reaches a hole whose last element comes before this chunk's first.
            ends = [(tuple(a + n - 1 for a, n in zip(*hole)), hole) for hole in ahead]
            passed += (hole for end, hole in ends if end < chunk.offset)
            taken, ahead = carve((hole for end, hole in ends if end >= chunk.offset), chunk)
            self._steps += _STEPS_PER_CHUNK - len(info.shape) * (len(ahead) + len(taken))
            if self._steps < 0:
                raise OversizeError(
                    f"The chunks of {info.name!r} in {self} cut it into more pieces than any "
                    "sharding does, which is past the limit. Use another checkpoint."
                )
        return sorted(passed + ahead)

    def names(self, prefix: str = "") -> list[str]:
        return [name for name in self.infos if name.startswith(prefix)]

    def find(self, name: str) -> TensorInfo | None:
        return self.infos.get(name)

    def place_of(self, name: str, chunk: Box) -> Hashable:
        """A key that is equal for chunks which were saved once under several names."""
        return name, chunk

    def identity(self, source: str | View) -> Hashable:
        if isinstance(source, View):
            parts = ((self.identity(p.info.name), p.spans, p.origin) for p in source.parts)
            return source.shape, *parts
        places = [self.place_of(source, chunk) for chunk in self.chunks.get(source, ())]
        return frozenset(places) or source

    def holes(self, name: str) -> list[Box]:
        """The ranges of a tensor that were not saved."""
        return self._holes.get(name, [])

    def first_hole(self, view: View) -> tuple[str, Box] | None:
        if not self._holes:
            return None
        for part in view.parts:
            for hole in self._holes.get(part.info.name, ()):
                common = hole.intersect(box_around(part))
                if common is not None:
                    return part.info.name, common
        return None


def box_around(part: ViewPart) -> Box:
    """The smallest box of a tensor that has all the elements which a part of a view takes."""
    lengths = tuple((span.length - 1) * span.step + 1 for span in part.spans)
    return Box(tuple(span.start for span in part.spans), lengths)
