"""The files that one rank takes turns to fill, and why a step in memory can be trusted.

A rank copies its pieces into a file on a tmpfs, which outlives the process. The ranks then agree on
a random id for the save, and each seals its file with that id (`saving.py`). Ranks on other hosts
copy the chunks into files of their own. A restore lists what each host has, whoever wrote it, and
reads the newest save that has no hole (`recovery.py`).

No step is torn. A restore joins only files that have the same id. An id is given out only after all
ranks have made their copies and rank 0 has compared them, as it does for a save to the root. A
writer removes the id from a file before it changes a byte, and writes the new id last. A reader
checks the id again after it has read, since the job that it reads from may still be running.

A kill at any moment leaves a whole step. A save is committed when rank 0 has heard that all files
and replicas are sealed, and has told the ranks so. A rank never reuses a file of the last save that
it knows to be committed, and begins a save only when its previous one has ended. So one rank may
fill a file with step n + 1 while another has not yet heard of the commit of step n. The first rank
overwrites n - 1, and by then step n is whole. If a save fails on a rank that has sealed its file,
the others may have heard of a commit or not, so either of its files may be the one that counts.
Such a rank is in doubt. It copies its next save aside, and picks a file only after the ranks have
compared what they know. A restarted job likewise keeps the files that it restored from, until its
own first save is committed.

No step is another run's, or an abandoned one. The folder's name is a digest of the root, and each
save carries the id of its line. The root has a small file that names the current line and the saves
which that line continues (`run/marker.py`). A job replaces that file before its first save is
sealed. So the steps that it went back from stop counting, even on hosts that are away at the time,
and so do all steps of a root that was deleted.

No damaged byte is loaded. Each chunk has a CRC from the rank that saved it, which a replica keeps.
A restore checks the chunks before it changes the state, and treats a bad one as missing.
"""

from __future__ import annotations

import errno
import math
import mmap
import os
import shutil
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from spaces.checkpoint.memory import files
from spaces.checkpoint.memory.files import Folder, Found, Save
from spaces.checkpoint.memory.parts import PartWriter
from spaces_core.errors import CheckpointError
from spaces_core.net import network

# A state whose size has changed is likely to change again, so its next file gets this much more.
_SLACK = 1 / 128
# Memory that another rank is freeing just now comes back within this time.
_FREEING_SECONDS = 0.5
_EXPIRY_PAUSE_SECONDS = 600.0


class Buffers:
    """One rank's files for one root: two for its own pieces, and two for replicas.

    Saves and restores take turns, so it needs no lock.
    """

    def __init__(self, memory: Path, root: str) -> None:
        self.folder, self._root = Folder.of(memory, root), root
        # The ids of the saves whose files must stay, and the serial number of the newest.
        self.kept: frozenset[str] = frozenset()
        self.serial = 0
        self.is_in_doubt = False
        # The files that this process has locked, by whether they are for replicas.
        self._own: dict[bool, list[PartWriter]] = {False: [], True: []}
        # How many more commits may leave files of earlier jobs to free.
        self._sweeps = 2
        # When to look for other runs' expired files again, by `time.monotonic`.
        self._next_expiry = -math.inf
        self._pid = os.getpid()

    def host(self) -> str:
        """Text that is the same on ranks which see the same files, and would lose them together."""
        with suppress(OSError):
            status = self.folder.memory.stat()
            return f"{network.host_id()}/{status.st_dev}/{status.st_ino}"
        return f"{network.host_id()}/{self.folder.memory}"

    def keep(self, ids: Collection[str], serial: int) -> None:
        """Note which saves must stay. The files of all others may be reused from now on."""
        self.kept, self.serial = frozenset(ids), serial
        self.is_in_doubt = False

    def restored(self, save: Save | None) -> None:
        """Note that the job goes on from this save, or from none that is in memory."""
        self.keep([save.id] if save else [], save.serial if save else 0)
        self._sweeps = 2

    def committed(self, save: Save) -> None:
        """Note that a save is whole on all hosts, and free what earlier jobs have left.

        The files that the job restored from are left for one more save, which takes them over.
        A job that has not restored has kept all saves that it found, and has no use for so many.
        """
        earlier = self.kept if len(self.kept) == 1 else frozenset()
        self.keep([save.id], save.serial)
        if self._sweeps:
            self._sweeps -= 1
            spared = {save.id, *(earlier if self._sweeps else ())}
            with suppress(OSError):
                for found in self._not_own(spared):
                    if found.save is None:
                        found.free_if_dead()
                    elif found.save.line != save.line:
                        # A process of an earlier job may live on, but its steps no longer count.
                        found.path.unlink(missing_ok=True)

    def take(self, nbytes: int, *, replica: bool) -> PartWriter:
        """An unsealed file with room for `nbytes`. It raises `CheckpointError` if there is none."""
        try:
            if time.monotonic() > self._next_expiry:
                self._next_expiry = time.monotonic() + _EXPIRY_PAUSE_SECONDS
                files.free_expired(beside=self.folder)
            part = self._reuse(nbytes, replica)
            part.unseal()
        except OSError as error:
            raise self.explain(error, nbytes) from None
        return part

    def explain(self, error: OSError, nbytes: int) -> CheckpointError:
        memory = self.folder.memory
        message = f"{memory} cannot hold a step: {error}. Pass another folder as `memory`."
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM):
            usage = shutil.disk_usage(memory)
            message = (
                f"{memory} has no room for {_megabytes(nbytes)} of a step: {_megabytes(usage.free)}"
                f" of its {_megabytes(usage.total)} are free. Each rank needs twice its share of "
                "the state, and as much again for each replica. Enlarge the folder (in Docker, "
                "with --shm-size), pass another one as `memory`, or free what dead jobs have left "
                "with `spaces memory --free`."
            )
        explained = CheckpointError(message)
        explained.errno = error.errno
        return explained

    def let_go(self) -> list[Path]:
        """Unmap this rank's files, which leaves them to the next job. Gives their paths."""
        parts, self._own = [*self._own[False], *self._own[True]], {False: [], True: []}
        return [part.path for part in parts]

    def free(self, *, leftovers_up_to: float | None) -> bool:
        """Remove this rank's files, and what the root's dead jobs have left up to that step.

        In a forked child, it does nothing and gives False.
        """
        if os.getpid() != self._pid:
            return False
        for path in self.let_go():
            path.unlink(missing_ok=True)
        if leftovers_up_to is not None:
            self.folder.free_dead(leftovers_up_to)
        self.restored(None)
        return True

    def _reuse(self, nbytes: int, replica: bool) -> PartWriter:
        own, slack = self._own[replica], 0
        for part in list(own):
            if part.label.save is None or part.label.save.id not in self.kept:
                if _fits(part.label.capacity, nbytes) and part.path.exists():
                    return part
                own.remove(part)
                part.path.unlink(missing_ok=True)
                slack = int(nbytes * _SLACK)
                # The memory comes back only with the last reference to the mapping.
                del part
        own.append(self._acquire(nbytes, slack))
        return own[-1]

    def _acquire(self, nbytes: int, slack: int) -> PartWriter:
        """Take over a dead job's file, since fresh pages cost far more than the copy into them."""
        unwanted = self._not_own(self.kept)
        for found in unwanted:
            if found.label is not None and _fits(found.label.capacity, nbytes):
                part = PartWriter.adopt(found.path)
                if part is not None:
                    return part
        for found in unwanted:
            found.free_if_dead()
        try:
            return PartWriter.create(self.folder, self._root, nbytes + slack)
        except OSError as error:
            if error.errno != errno.ENOSPC or not (slack or unwanted):
                raise
        time.sleep(_FREEING_SECONDS)
        return PartWriter.create(self.folder, self._root, nbytes)

    def _not_own(self, spared: Collection[str]) -> list[Found]:
        """The files of other processes, living or dead, except those of the `spared` saves."""
        own = {part.path for parts in self._own.values() for part in parts}
        others = (found for found in self.folder.files() if found.path not in own)
        return [found for found in others if found.save is None or found.save.id not in spared]


def _fits(capacity: int, nbytes: int) -> bool:
    return nbytes <= capacity <= nbytes * (1 + 2 * _SLACK) + mmap.PAGESIZE


def _megabytes(nbytes: int) -> str:
    return f"{nbytes / 1e6:,.1f} MB"
