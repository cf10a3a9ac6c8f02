"""Lets one save at a time into a folder, also from several hosts and with no file locks.

Locks stay on their host on FUSE and on many NFS and Lustre mounts, and a forked child keeps them.
So a save makes an empty file whose name says who it is, and holds the folder if it then finds no
other such file. It touches the file while it runs. A claim is revoked, by renaming it, once its
process is known to be dead or it has not been touched for `LEASE_SECONDS`.

That guess may be wrong, and safety does not rest on it: a save commits by filling its claim with
the index and renaming that very file. Of the two renames only one can succeed, so a save whose
claim was revoked cannot commit, and its files may be removed.
"""

from __future__ import annotations

import errno
import hashlib
import os
import queue
import re
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from spaces.storage import files
from spaces.storage.base import Claim
from spaces_core.errors import CheckpointError
from spaces_core.faults import fault_point
from spaces_core.host import processes
from spaces_core.net import network

LEASE_SECONDS = 10.0

_BEAT_SECONDS = 0.5
_POLL_SECONDS = 0.05
_ATTEMPTS = 8
_NAME = re.compile(r"(?P<save>\.save\.[0-9a-f]+)\.(?P<place>[0-9a-f]+)-(?P<pid>\d{1,9})\.tmp")

_NOT_SUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV)

# The device numbers of the file systems on which this process has renamed a file.
_renaming_devices: set[int] = set()


class FolderClaim(Claim):
    def __init__(self, folder: Path, save_id: str, index: str) -> None:
        self._folder, self.save_id, self._index = folder, save_id, index
        self._made: list[Path] = []
        self.name = f".save.{save_id}.{_place()}-{os.getpid()}.tmp"
        self._path = folder / self.name
        self._publishing = False
        # Unlike an Event, it has no lock that an interrupt could leave held.
        self._stop = queue.SimpleQueue[None]()
        self._heart = threading.Thread(target=self._beat, name="spaces-claim", daemon=True)

    def take(self) -> list[str]:
        self._made = files.missing_folders(self._folder)
        files.make_folders(self._made)
        for _ in range(_ATTEMPTS):
            self._path.touch(exist_ok=False)
            fault_point("claim.made")
            names = [name for name in os.listdir(self._folder) if name != self._path.name]
            rivals = [self._folder / name for name in names if _NAME.fullmatch(name)]
            if not rivals:
                self._check_renames()
                # With no thread to be had, as at exit, the save only risks losing to another job.
                with suppress(RuntimeError):
                    self._heart.start()
                return names
            # The file system's clock, which the hosts share.
            now = _touched(self._path)
            self._path.unlink()
            if any(_outlasts(rival, now) for rival in rivals):
                break
            # Two saves that began together have both stepped back, and one must be first.
            time.sleep(_POLL_SECONDS * secrets.randbelow(100) / 50)
        raise CheckpointError(
            f"Another job is saving to {self._folder} as well. Give each job a path of its own."
        )

    def check(self) -> None:
        with self._still_held():
            self._path.open("rb").close()

    def fill(self, index: bytes) -> None:
        with self._still_held():
            files.fill_file(self._path, index)

    def publish(self) -> None:
        # The data files' names must be on the disk before the name that refers to them.
        files.sync_folder(self._folder)
        self._publishing = True
        with self._still_held():
            files.rename(self._path, self._index)
        files.sync_folder(self._folder)

    def release(self) -> bool:
        self._stop.put(None)
        with suppress(OSError):
            _revoke(self._path)
            self._publishing = False
        if self._heart.is_alive():
            self._heart.join(LEASE_SECONDS)
        return not self._publishing

    def remove_folders(self) -> None:
        files.remove(self._made)

    def _check_renames(self) -> None:
        """A mounted bucket may take all of the data, and then refuse the commit's rename."""
        device = self._folder.stat().st_dev
        if device in _renaming_devices:
            return
        # Under both names, the next save removes the file if this one is killed.
        first, second = (self._folder / f".{x}.{self.save_id}.tmp" for x in ("index", "metadata"))
        try:
            first.touch()
            os.replace(first, second)
        except OSError as error:
            if error.errno not in _NOT_SUPPORTED:
                raise
            raise CheckpointError(
                f"The file system of {self._folder} cannot rename files ({error.strerror}), which "
                "a save needs. If it is a mounted bucket, as with Mountpoint for S3, pass the "
                "bucket's URL instead, such as s3://bucket/run."
            ) from None
        finally:
            files.remove([first, second])
        _renaming_devices.add(device)

    def _beat(self) -> None:
        while True:
            with suppress(queue.Empty):
                return self._stop.get(timeout=_BEAT_SECONDS)
            with suppress(OSError):
                os.utime(self._path)

    @contextmanager
    def _still_held(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise CheckpointError(
                f"Another job took {self._folder} over while this save stood still, or the folder "
                "was cleared. Give each job a path of its own."
            ) from None


def _place() -> str:
    """The same in all processes to which a process id means the same."""
    return hashlib.sha256((network.host_id() + network.pid_namespace()).encode()).hexdigest()[:12]


def _touched(path: Path) -> float:
    # Opening makes an NFS client ask the server, where stat would answer from its cache.
    with path.open("rb") as file:
        return os.fstat(file.fileno()).st_mtime


def _revoke(claim: Path) -> None:
    """It stays as a leftover, as it may list files that its save has already put in place."""
    os.rename(claim, claim.with_name(_NAME.sub(r"\g<save>.tmp", claim.name)))


def _outlasts(rival: Path, now: float) -> bool:
    """Watch another save's claim until it shows life, goes away or can be revoked."""
    owner = _NAME.fullmatch(rival.name)
    assert owner is not None
    with suppress(FileNotFoundError):
        touched = _touched(rival)
        deadline = time.monotonic() + LEASE_SECONDS - max(now - touched, 0)
        while True:
            state = processes.state(int(owner["pid"])) if owner["place"] == _place() else None
            if state == "stopped" or _touched(rival) != touched:
                return True
            # A process that runs may have been given a dead one's id, so it must show life too.
            if state == "dead" or time.monotonic() >= deadline:
                break
            time.sleep(_POLL_SECONDS)
        _revoke(rival)
    return False
