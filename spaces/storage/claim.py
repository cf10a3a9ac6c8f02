"""Lets one save at a time into a folder, even from several hosts, without file locks.

File locks will not do. On FUSE and on many NFS and Lustre mounts they bind only their own host, and
a forked child keeps them. So a save makes an empty file, its claim, whose name says which process
it belongs to. The save has the folder if it then finds no other claim there. While the save runs,
it keeps touching its claim. Another save revokes a claim, by renaming it, once the claim's process
is known to be dead or the claim has not been touched for `LEASE_SECONDS`.

The guess that a save is dead may be wrong, and safety does not rest on it. A save commits by
writing the index into its claim and renaming that very file. Only one of the two renames can
succeed. So a save whose claim was revoked cannot commit, and its files may be removed.
"""

from __future__ import annotations

import errno
import hashlib
import os
import re
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from spaces.storage import files
from spaces.storage.base import Claim
from spaces_core.errors import CheckpointError
from spaces_core.faults import fault_point
from spaces_core.net import network
from spaces_core.threads.interrupts import start_thread
from spaces_core.threads.wakeups import Wakeups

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
        self._released, self._changes = False, Wakeups()
        self._heart: threading.Thread | None = None

    def take(self) -> list[str]:
        self._made = files.missing_folders(self._folder)
        for folder in reversed(self._made):
            folder.mkdir(exist_ok=True)
            files.sync_folder(folder.parent)
        for _ in range(_ATTEMPTS):
            self._path.touch(exist_ok=False)
            fault_point("claim.made")
            names = [name for name in os.listdir(self._folder) if name != self._path.name]
            rivals = [self._folder / name for name in names if _NAME.fullmatch(name)]
            if not rivals:
                self._check_renames()
                self._heart = start_thread(self._beat, "spaces-claim")
                return names
            # Take the time from the file system, whose clock all hosts share.
            now = _touched(self._path)
            self._path.unlink()
            if any(_outlasts(rival, now) for rival in rivals):
                break
            # Two saves that began together have both stepped back. A random pause lets one go
            # first.
            time.sleep(_POLL_SECONDS * secrets.randbelow(100) / 50)
        raise CheckpointError(
            f"Another job is saving to {self._folder} as well. Give each job a path of its own."
        )

    def check(self) -> None:
        with self._still_held():
            self._path.open("rb").close()

    def fill(self, index: bytes) -> None:
        with self._still_held():
            # This mode never makes the file anew, which would bring a revoked claim back.
            files.write(self._path, "r+b", [[index]])

    def publish(self) -> None:
        # The data files' names must be on the disk before the name that refers to them.
        files.sync_folder(self._folder)
        self._publishing = True
        with self._still_held():
            files.rename(self._path, self._index)
        files.sync_folder(self._folder)

    def release(self) -> bool:
        self._released = True
        self._changes.notify()
        with suppress(OSError):
            _revoke(self._path)
            self._publishing = False
        if self._heart is not None:
            self._heart.join(LEASE_SECONDS)
        return not self._publishing

    def remove_folders(self) -> None:
        files.remove(self._made)

    def _check_renames(self) -> None:
        """Fail early on a mounted bucket, which may take all the data but refuse the commit."""
        device = self._folder.stat().st_dev
        if device in _renaming_devices:
            return
        # If this save is killed, the next save removes the file under either name.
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
        while not self._changes.wait_until(lambda: self._released, _BEAT_SECONDS):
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
    """An id that is equal in all processes that share a host and a PID namespace."""
    return hashlib.sha256((network.host_id() + network.pid_namespace()).encode()).hexdigest()[:12]


def _touched(path: Path) -> float:
    # Opening makes an NFS client ask the server, where stat would answer from its cache.
    with files.open_regular(path) as file:
        return os.fstat(file.fileno()).st_mtime


def process_state(pid: int) -> Literal["running", "stopped", "dead"]:
    """A process that has ended is dead, even while its parent has not collected it."""
    try:
        with suppress(PermissionError):
            os.kill(pid, 0)
    except ProcessLookupError:
        return "dead"
    with suppress(OSError):
        letter = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1]
        if letter in (b"T", b"t"):
            return "stopped"
        if letter == b"Z":
            return "dead"
    return "running"


def _revoke(claim: Path) -> None:
    """Rename a claim. It is not deleted, as it may list files that its save has put in place."""
    os.rename(claim, claim.with_name(_NAME.sub(r"\g<save>.tmp", claim.name)))


def _outlasts(rival: Path, now: float) -> bool:
    """Watch another save's claim.

    Returns True if it shows life, and False once it is gone or revoked.
    """
    writer = _NAME.fullmatch(rival.name)
    assert writer is not None
    with suppress(FileNotFoundError):
        touched = _touched(rival)
        deadline = time.monotonic() + LEASE_SECONDS - max(now - touched, 0)
        while True:
            state = process_state(int(writer["pid"])) if writer["place"] == _place() else None
            if state == "stopped" or _touched(rival) != touched:
                return True
            # A running process may only have been given a dead one's id, so its claim must show
            # life too.
            if state == "dead" or time.monotonic() >= deadline:
                break
            time.sleep(_POLL_SECONDS)
        _revoke(rival)
    return False
