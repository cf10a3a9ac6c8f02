"""How the ranks of a job find a whole step in the memory of their hosts.

Each rank lists the labels on its host, and rank 0 deals out the files of each save that may be
whole. The ranks check their files' CRCs, at first leaving out the replicas, and rank 0 sees whether
the intact chunks make up the step. Nothing here changes a file.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from spaces.checkpoint.memory.buffers import Buffers
from spaces.checkpoint.memory.files import LABEL_BYTES, Label, Save
from spaces.checkpoint.memory.parts import Chunk, PartReader, ReusedError, damaged
from spaces.checkpoint.memory.source import CheckedPart, Link, MemorySource, WholeStep
from spaces.checkpoint.run.root import Root
from spaces.checkpoint.save.together import Together
from spaces.checkpoint.state.local import LocalState
from spaces.storage.base import DamageError
from spaces_core.faults import fault_point
from spaces_core.wording import abbreviate, first_few, warn


class Attempt(NamedTuple):
    """A save to try, and the files in which the job's hosts have it."""

    save: Save
    # Each file's name, whether it is a replica, and the rank that checks it.
    files: Sequence[tuple[str, bool, int]]
    hosts: Sequence[str]
    # Whether the step may be whole without its replicas.
    has_originals: bool
    nbytes: int

    @staticmethod
    def of(fields: Sequence[Any]) -> Attempt:
        """The attempt whose fields have come through msgpack."""
        return Attempt(Save(*fields[0]), *fields[1:])


class Recovery:
    """It lasts for one call of `restore` or `persist`, on every rank."""

    def __init__(self, buffers: Buffers, root: Root, ranks: Together) -> None:
        self._buffers, self._root = buffers, root
        self._queue, self._agree = ranks.queue, ranks.agree
        self._tried: set[str] = set()
        # What is wrong with each damaged file that has been met, and the steps that had holes.
        self.damage: list[str] = []
        self._incomplete: set[int] = set()
        # Whether a running job has taken a step away during a read.
        self.was_overtaken = False

    def survey(self) -> tuple[str, list[tuple[str, Label]], list[str]]:
        """This rank's host, the sealed files there, and what is wrong with unreadable ones."""
        self._queue().await_saves()
        files = self._buffers.folder.files()
        sealed = [(found.path.name, found.label) for found in files if found.label and found.save]
        unreadable = [f.path for f in files if f.label is None and f.nbytes > LABEL_BYTES]
        damage = [str(damaged(path, "its label cannot be read")) for path in unreadable]
        return self._buffers.host(), sealed, damage

    def choose(self, surveys: Sequence[Any]) -> list[Attempt]:
        """On rank 0: the saves of the run's line that are left to try, newest first."""
        hosts = [host for host, _, _ in surveys]
        found: dict[Save, dict[str, dict[str, Label]]] = {}
        for host, sealed, _ in surveys:
            for name, fields in sealed:
                label = Label.of(fields)
                assert label.save is not None
                found.setdefault(label.save, {}).setdefault(host, {})[name] = label
        with self._root.reachable():
            if not (found or any(said[2] for said in surveys)) or self._root.marker() is None:
                return []
            saves = saves_of_run(self._root, found)
        self.hear(cause for _, _, damage in surveys for cause in damage)
        attempts = []
        for save in sorted(saves, reverse=True):
            if save.id not in self._tried:
                labels = [label for own in found[save].values() for label in own.values()]
                if sum(label.chunks for label in labels) < save.chunks:
                    self._incomplete.add(save.step)
                    continue
                originals = sum(label.chunks for label in labels if not label.is_replica)
                nbytes = sum(label.capacity for label in labels) // len(found[save])
                files = _deal(found[save], hosts)
                attempts.append(Attempt(save, files, hosts, originals >= save.chunks, nbytes))
        return attempts

    def read(
        self, attempt: Attempt, work: Callable[[MemorySource], object], agree: Callable[..., bool]
    ) -> bool:
        """Have every rank call `work` with the step, if it is whole. Gives whether all could.

        `agree` is `Together.agree` for the round that has the work.
        """
        readers: dict[str, PartReader] = {}
        step = self._find(attempt, readers)
        if step is None:
            return False
        # A host that lacks a chunk has to read it from another.
        on_host: dict[str, set[object]] = {host: set() for host in step.hosts}
        for part in step.parts:
            on_host[step.hosts[part.rank]].update(chunk[:2] for chunk in part.chunks)
        is_spread = any(len(chunks) < step.save.chunks for chunks in on_host.values())
        queue = self._queue()
        link = Link(queue.client, queue.side_channel("memory")) if is_spread else None
        folder, rank = self._buffers.folder, queue.rank
        source = MemorySource(folder, step, rank, readers, link)

        def load() -> bool:
            source.publish()
            try:
                work(source)
            except DamageError:
                # A file that another rank has checked was gone when this rank came to read it.
                return False
            except Exception:
                if _is_unchanged(readers):
                    raise
            return _is_unchanged(readers)

        with closing(source):
            is_read = agree(load, all, attempt.nbytes)
            if is_read and is_spread:
                # The other hosts may have read this rank's files after its own look at them.
                is_read = self._agree(partial(_is_unchanged, readers), all)
        self.was_overtaken |= not is_read
        return bool(is_read)

    def own_part(self, attempt: Attempt) -> tuple[LocalState, Callable[[], None]] | None:
        """This rank's part in a save of the step to the root, or None if the step has a hole.

        The function raises if the part's files have been reused since they were checked.
        """
        readers: dict[str, PartReader] = {}
        step = self._find(attempt, readers)
        if step is None:
            return None
        folder, rank = self._buffers.folder, self._queue().rank
        with closing(MemorySource(folder, step, rank, readers, None)) as source:
            return source.own_state(), partial(_check_unchanged, dict(readers))

    def notes(self) -> tuple[list[str], list[int]]:
        """What `choose` has noticed on rank 0, for the other ranks to `hear`."""
        return self.damage, sorted(self._incomplete)

    def hear(self, damage: Iterable[str], incomplete: Iterable[int] = ()) -> None:
        self.damage = list(dict.fromkeys([*self.damage, *damage]))
        self._incomplete.update(incomplete)

    def warn(self, step: int | None, *, is_newest: bool = True) -> None:
        """Tell a job that goes on from this step, or from none, what it has passed over."""
        for cause in self.damage:
            warn(f"Some bytes in memory are passed over. {cause}")
        lost = sorted(other for other in self._incomplete if step is None or other > step)
        # A kill may leave one step unfinished, which is no surprise.
        if is_newest and len(lost) > (step is not None):
            warn(
                f"Step {first_few(lost)} is passed over, as this job's hosts have only a part of "
                "it in memory. Its save has not finished, or more hosts were lost than it had "
                "`replicas`."
            )

    def _find(self, attempt: Attempt, readers: dict[str, PartReader]) -> WholeStep | None:
        """Check a save's files, and add this rank's to `readers`. None if the save has a hole."""
        save = attempt.save
        self._tried.add(save.id)
        reports: list[tuple[Any, ...]] = []

        def check(kinds: tuple[bool, ...]) -> list[tuple[Any, ...]]:
            me = self._queue().rank
            for name, is_replica, rank in attempt.files:
                if rank == me and is_replica in kinds:
                    reports.append(self._check(name, save, readers))
            fault_point("memory.checked")
            return reports

        passes = [(False,), (True,)] if attempt.has_originals else [(False, True)]
        for kinds in passes:
            if any(is_replica in kinds for _, is_replica, _ in attempt.files):
                said = self._agree(partial(check, kinds), partial(_join, save), attempt.nbytes)
                contents, parts, damage = said
                self.hear(damage)
                if contents is not None:
                    checked = [CheckedPart(r, n, list(map(Chunk.of, own))) for r, n, own in parts]
                    return WholeStep(save, contents, checked, attempt.hosts)
        self._incomplete.add(save.step)
        return None

    def _check(self, name: str, save: Save, readers: dict[str, PartReader]) -> tuple[Any, ...]:
        """The file's name, the step's contents, the intact chunks, and any damage."""
        path = self._buffers.folder.path / name
        try:
            reader = PartReader(path, save)
            contents, intact, bad = reader.verify()
        except ReusedError:
            return name, None, [], None
        except DamageError as error:
            return name, None, [], str(error)
        readers[name] = reader
        cause = f"the checksum of {abbreviate(list(map(repr, bad)))} does not match"
        return name, contents, intact, str(damaged(path, cause)) if bad else None


def saves_of_run(root: Root, saves: Collection[Save]) -> list[Save]:
    """Those that the root's marker covers. Deleting all of the root's steps also ends the run."""
    marker = root.marker() if saves else None
    if marker is None:
        return []
    is_bare = root.is_bare()
    if is_bare and marker.wrote_first_step:
        return []
    covered = (save for save in saves if marker.covers(save.line, save.id))
    return [save for save in covered if not (is_bare and save.follows_root)]


def _deal(found: dict[str, dict[str, Label]], hosts: Sequence[str]) -> list[tuple[str, bool, int]]:
    """Give each host's files to its ranks in turn, so that an unchanged job checks its own."""
    files = []
    for host, labels in found.items():
        ranks = [rank for rank, own in enumerate(hosts) if own == host]
        in_order = sorted(labels, key=lambda name: (labels[name].is_replica, labels[name].rank))
        for turn, name in enumerate(in_order):
            files.append((name, labels[name].is_replica, ranks[turn % len(ranks)]))
    return files


def _join(save: Save, ranks: list[Any]) -> tuple[bytes | None, list[CheckedPart], list[str]]:
    """Rank 0's verdict on the ranks' reports. The contents are None if the step has a hole."""
    reports: list[Any] = [(rank, *report) for rank, own in enumerate(ranks) for report in own]
    parts = [CheckedPart(rank, name, chunks) for rank, name, _, chunks, _ in reports if chunks]
    damage = [cause for *_, cause in reports if cause is not None]
    if len({chunk[:2] for part in parts for chunk in part.chunks}) < save.chunks:
        return None, [], damage
    return next(filter(None, (report[2] for report in reports)), None), parts, damage


def _check_unchanged(readers: dict[str, PartReader]) -> None:
    for reader in readers.values():
        reader.check_unchanged()


def _is_unchanged(readers: dict[str, PartReader]) -> bool:
    try:
        _check_unchanged(readers)
    except ReusedError:
        return False
    return True
