"""A step in memory as a source, from which a restore reads as it would from the root.

A rank copies the chunks that its host has straight from their files. It reads the others through
the space, from the ranks that have published them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from operator import sub
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from spaces.adapters.companions import PACKED, Companions
from spaces.adapters.shards import LocalShards
from spaces.checkpoint.memory.files import Folder, Save
from spaces.checkpoint.memory.parts import Chunk, PartReader, bytes_of, companions_key, threads_for
from spaces.checkpoint.memory.placement import ChunkId
from spaces.checkpoint.save.batches import Serialized
from spaces.checkpoint.state.local import LocalState
from spaces.publish.messages import unpack
from spaces.sources.catalog import CheckpointCatalog
from spaces.sources.checkpoint import CheckpointSource, ChunkReads
from spaces.sources.pickles.archive import load_archive
from spaces.sources.source import ConfigFiles
from spaces.storage.local import LocalPath
from spaces_client.plan.views import View
from spaces_client.readable import Progress
from spaces_core.device.copying import Pair, copy_all
from spaces_core.dtypes import VALUE
from spaces_core.errors import LayoutError, PeerUnavailableError
from spaces_core.faults import fault_point
from spaces_core.geometry.boxes import Box
from spaces_core.host.slabs import steps_of, values_for
from spaces_core.host.tensors import torch_dtype
from spaces_core.manifest import TensorInfo
from spaces_core.threads.workers import map_aside

if TYPE_CHECKING:
    from spaces.publish.mailbox import Mailbox
    from spaces_client.client import Client

# The copies that a thread makes between two looks at whether the read has been stopped.
_JOB_BYTES = 16 << 20


class CheckedPart(NamedTuple):
    """The intact chunks of a file, with the rank that has checked them and would publish them."""

    rank: int
    name: str
    chunks: Sequence[Chunk]


class WholeStep(NamedTuple):
    """A save whose parts have no hole."""

    save: Save
    contents: bytes
    parts: Sequence[CheckedPart]
    # The host of each rank of the job that has found it.
    hosts: Sequence[str]


class Link(NamedTuple):
    """How the ranks of a restore reach each other."""

    client: Client
    mailbox: Mailbox


class _MemoryCatalog(CheckpointCatalog):
    def __init__(self, where: str, step: WholeStep, parts: Sequence[CheckedPart]) -> None:
        """A chunk that several of the `parts` have is read from the first."""
        super().__init__(where)
        kinds, self.aliases, self.paths, self.models = unpack(step.contents)
        self.is_stock = False
        self.places: dict[ChunkId, tuple[CheckedPart, Chunk]] = {}
        for part in parts:
            for chunk in part.chunks:
                self.places.setdefault(chunk[:2], (part, chunk))
        boxes: dict[str, list[Box]] = {}
        for key, box in self.places:
            if box is not None:
                boxes.setdefault(key, []).append(box)
        for key, (shape, dtype) in kinds.items():
            if dtype == VALUE:
                self.add(TensorInfo(key, (self.locate(key, None)[1].size,), VALUE))
            else:
                self.add(TensorInfo(key, shape, dtype), boxes.get(self.aliases.get(key, key), ()))

    def locate(self, key: str, box: Box | None) -> tuple[CheckedPart, Chunk]:
        return self.places[self.aliases.get(key, key), box]

    def place_of(self, name: str, chunk: Box) -> Hashable:
        return self.aliases.get(name, name), chunk

    def writers(self, names: Iterable[str]) -> Counter[str]:
        tensors = self.chunks.keys() & names
        chunks = {self.locate(name, box)[1] for name in tensors for box in self.chunks[name]}
        return Counter(str(chunk.writer) for chunk in chunks)


class MemorySource(CheckpointSource):
    """Every rank makes one, and keeps it open until all have read.

    `readers` has the files that this rank has mapped, by their names. The source adds to them.
    """

    _catalog: _MemoryCatalog

    def __init__(
        self,
        folder: Folder,
        step: WholeStep,
        rank: int,
        readers: dict[str, PartReader],
        link: Link | None,
    ) -> None:
        self._folder, self._step, self._rank = folder, step, rank
        self._readers, self._link = readers, link
        self._own = [part for part in step.parts if part.rank == rank]
        super().__init__(LocalPath(folder.path))

    def __str__(self) -> str:
        return f"step {self._step.save.step} in {self._folder.memory}"

    def _open(self) -> _MemoryCatalog:
        def distance(part: CheckedPart) -> tuple[bool, int]:
            # Each rank begins with the ranks after it, which spreads the reads over the copies.
            return not self._is_here(part), (part.rank - self._rank) % len(self._step.hosts)

        return _MemoryCatalog(str(self), self._step, sorted(self._step.parts, key=distance))

    def publish(self) -> None:
        """Let the other hosts read the chunks that this rank has checked."""
        if self._link is not None:
            pieces = {}
            for part in self._own:
                for chunk in part.chunks:
                    data = self._tensor(part, chunk)
                    shape = tuple(data.shape)
                    piece = LocalShards(shape, data.dtype, [(Box.whole(shape), data)])
                    pieces[_label(part, chunk)] = piece
            self._link.mailbox.post(pieces)

    def own_state(self) -> LocalState:
        """The chunks that this rank has checked, as its part in a save of the whole step."""
        catalog = self._catalog
        held = {chunk[:2]: (part, chunk) for part in self._own for chunk in part.chunks}
        tensors = {
            key: LocalShards(info.shape, torch_dtype(info.dtype), [])
            for key, info in catalog.infos.items()
            if info.dtype != VALUE
        }
        values: dict[str, object] = {}
        for (key, box), place in held.items():
            data = self._tensor(*place)
            if box is not None:
                tensors[key].boxes.append((box, data))
            elif key in catalog.infos:
                values[key] = Serialized(bytes(bytes_of(data)))
        state = LocalState.of_copy(catalog.paths, tensors, catalog.aliases, values, catalog.models)
        for prefix in catalog.models:
            if own := held.get((companions_key(prefix), None)):
                state.companions[prefix] = Companions(str(bytes_of(self._tensor(*own)), "ascii"))
        return state

    def decode(self, name: str, data: torch.Tensor) -> Any:
        return load_archive(bytes(bytes_of(data)), f"{name!r} of {self}", self.trust)

    def config_files(self) -> ConfigFiles:
        models = {prefix: dict(files) for prefix, files in self._catalog.models.items()}
        for prefix, files in models.items():
            place = self._catalog.places.get((companions_key(prefix), None))
            if place is not None:
                data = torch.empty(place[1].size, dtype=torch.uint8, device="cpu")
                self._read_values([(place[1].key, data)])
                files[PACKED] = str(bytes_of(data), "ascii")
        return models

    def verify(self, progress: Progress | None = None) -> bool:
        """Every chunk was checked before the step was found to be whole."""
        return True

    def close(self) -> None:
        if self._link is not None:
            self._link.mailbox.close()
            self._link.client.directory.sync_own()
        # A file's memory is not freed while it is mapped, and a cycle may keep this source alive.
        self._readers.clear()
        super().close()

    def _read_values(self, buffers: Sequence[tuple[str, torch.Tensor]]) -> None:
        self._read([(key, None, None, data) for key, data in buffers])
        # Nothing that a running job has overwritten may be unpickled.
        for reader in self._readers.values():
            reader.check_unchanged()

    def _read_chunks(self, reads: ChunkReads, progress: Progress | None) -> None:
        fault_point("memory.reading")
        self._read([(*chunk, *piece) for chunk, pieces in reads.items() for piece in pieces])

    def _read(self, wanted: Sequence[tuple[str, Box | None, Box | None, torch.Tensor]]) -> None:
        """Fill each tensor with a box of a key's chunk. A plain value has neither."""
        local: list[Pair] = []
        remote: list[tuple[CheckedPart, Chunk, Box | None, torch.Tensor]] = []
        for key, held, box, target in wanted:
            part, chunk = self._catalog.locate(key, held)
            if not self._is_here(part):
                remote.append((part, chunk, box, target))
            elif held is None or box is None:
                local.append((target, self._tensor(part, chunk)))
            else:
                local.append((target, values_for((box, target), self._tensor(part, chunk), held)))
        threads = threads_for(sum(target.nbytes for target, _ in local if target.is_cpu))
        if threads > 1:
            map_aside(copy_all, list(_jobs(local)), threads)
        else:
            copy_all(local)
        if remote:
            self._fetch(remote)

    def _fetch(self, wanted: Sequence[tuple[CheckedPart, Chunk, Box | None, torch.Tensor]]) -> None:
        assert self._link is not None, "A single rank finds only the files of its own host."
        client, mailbox = self._link
        senders = [client.directory.peers[rank] for rank in {one[0].rank for one in wanted}]

        def check_alive() -> None:
            for peer in senders:
                if peer.is_dead:
                    raise PeerUnavailableError

        names = [mailbox.name(part.rank, _label(part, chunk)) for part, chunk, _, _ in wanted]
        op = client.begin(None, check_alive)
        try:
            views = list(map(View.whole, client.locator.describe_all(names, op)))
            for at, (_, chunk, box, target) in enumerate(wanted):
                if chunk.box is not None and box is not None and target.shape != chunk.box.length:
                    starts = map(sub, box.offset, chunk.box.offset)
                    taken = zip(starts, target.shape, steps_of((box, target)))
                    for axis, (start, count, step) in enumerate(taken):
                        views[at] = views[at].take(axis, start, count, step)
            client.read(views, [target for *_, target in wanted], op)
        except (LayoutError, LookupError, PeerUnavailableError) as error:
            # These errors name the chunks by their hidden names, which mean nothing to the user.
            raise PeerUnavailableError(
                f"Rank {self._rank} cannot read {self} from the other hosts. Check that all ranks "
                "are running, and restore again."
            ) from error

    def _is_here(self, part: CheckedPart) -> bool:
        return self._step.hosts[part.rank] == self._step.hosts[self._rank]

    def _tensor(self, part: CheckedPart, chunk: Chunk) -> torch.Tensor:
        if part.name not in self._readers:
            self._readers[part.name] = PartReader(self._folder.path / part.name, self._step.save)
        reader, end = self._readers[part.name], chunk.start + chunk.size
        if chunk.box is None:
            return reader.values[chunk.start : end]
        dtype = torch_dtype(self._catalog.infos[chunk.key].dtype)
        return reader.data[chunk.start : end].view(dtype).view(chunk.box.length)


def _label(part: CheckedPart, chunk: Chunk) -> str:
    """Keys that share their bytes also share a label, so the label has to tell their shapes."""
    return f"{part.name}/{chunk.start}/{chunk.box and chunk.box.length}"


def _jobs(pairs: Sequence[Pair]) -> Iterator[list[Pair]]:
    job: list[Pair] = []
    nbytes = 0
    for pair in pairs:
        job.append(pair)
        nbytes += pair[0].nbytes
        if nbytes >= _JOB_BYTES:
            yield job
            job, nbytes = [], 0
    yield job
