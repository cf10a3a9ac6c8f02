"""Commits a save in a bucket, where nothing can be renamed.

Any number of saves may write their files at once. But a save puts its index only on the condition
that the folder's index is still the one that the save saw when it began. So once a save has
committed, no save that began before that commit can follow, and the files of such saves may be
removed. For the same reason the put may be repeated: at most one of the tries can take effect.
"""

from __future__ import annotations

import errno
import time
from contextlib import suppress
from typing import Any

import obstore

from spaces.storage import connection
from spaces.storage.base import Claim, Location, OversizeError
from spaces_core.errors import CheckpointError
from spaces_core.faults import fault_point

_CREATE = "create"


class ConditionalPut(Claim):
    name = ".unseen"

    def __init__(
        self, client: connection.BucketClient, index: Location, key: str, save_id: str
    ) -> None:
        """`key` is the path of `index` within its bucket."""
        self._client, self._index, self._key, self.save_id = client, index, key, save_id
        self._expected: Any = _CREATE
        self._data, self._publishing = b"", False

    def take(self) -> list[str]:
        self._expected = self._condition_now()
        self._check_support()
        return []

    def fill(self, index: bytes) -> None:
        self._data = index

    def publish(self) -> None:
        self._publishing = True
        fault_point("storage.renaming")
        deadline, pause = time.monotonic() + connection.RETRY_SECONDS, connection.FIRST_PAUSE
        # obstore does not repeat a conditional put that may have reached the store.
        for retries_left in reversed(range(connection.RETRIES + 1)):
            try:
                self._put(self._client.store, self._key, self._data, self._expected)
                break
            except OSError as error:
                if self._has_landed():
                    break
                is_final = error.errno in (errno.EACCES, errno.ENOTSUP)
                if is_final or not retries_left or time.monotonic() > deadline:
                    cause = f"the store did not take {self._index}: {error.strerror}"
                    raise OSError(error.errno if is_final else errno.EIO, cause) from None
            time.sleep(pause)
            pause = min(pause * connection.PAUSE_GROWTH, connection.LONGEST_PAUSE)
        fault_point("storage.renamed")

    def release(self) -> bool:
        return not self._publishing

    def _condition_now(self) -> Any:
        """The condition under which a put replaces the index that is there now, and no other."""
        with suppress(FileNotFoundError):
            found: Any = connection.call(lambda: obstore.head(self._client.store, self._key))
            return {name: found[name] for name in ("e_tag", "version") if found[name]}
        return _CREATE

    def _has_landed(self) -> bool:
        """Whether a put with an unknown outcome took effect. Raises if another job's put did."""
        if self._condition_now() == self._expected:
            return False
        with suppress(FileNotFoundError, OversizeError):
            if self._index.read_bytes(len(self._data)) == self._data:
                return True
        self._publishing = False
        raise CheckpointError(
            f"Another job has saved to {self._index.parent} meanwhile. Give each job a path of its "
            "own."
        ) from None

    def _check_support(self) -> None:
        """Try the commit's kind of put on an empty object, once for each connection."""
        kind = _CREATE if self._expected == _CREATE else "replace"
        if kind in self._client.known_conditions:
            return
        # If this save is killed, an object of this name is removed together with the checkpoint.
        name = f".save.{self.save_id}.tmp"
        key = self._key.removesuffix(self._index.name) + name
        try:
            self._put(self._client.store_without_retries, key, b"", self._expected)
        except (FileExistsError, FileNotFoundError):
            self._client.known_conditions.add(kind)
            return
        except OSError as error:
            # Any other failure says nothing about conditions. The save's own requests report it.
            if error.errno == errno.ENOTSUP:
                raise CheckpointError(
                    f"The store of {self._index.parent} has no conditional puts, without which a "
                    f"save cannot be committed safely: {error.strerror}. Upgrade the store, or "
                    "save to a folder and upload that."
                ) from None
        else:
            self._client.known_conditions.add(kind)
        self._index.parent.remove([name])

    @staticmethod
    def _put(store: Any, key: str, data: bytes, condition: Any) -> None:
        connection.call(lambda: obstore.put(store, key, data, mode=condition, use_multipart=False))
