"""How the ranks find each other at start-up: two rounds of records in a torch.distributed store.

A store can outlive a job, as under torchrun's restarts, and can serve many spaces of one name. So
rank 0 opens each meeting with a random id, and the others answer under that id. An answer can only
come from a process that was alive after the call, and a rank accepts a result only if its own
random ticket is in it. Nothing that an older job left behind can pass either test.

This is not a `Group`, whose members count their calls: the processes that start up have no count in
common, and cannot tell a new post in the store from an old one except by these random ids.
"""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgpack

from spaces.job.identity import JobIdentity
from spaces_core.documents import check_form, parse_msgpack
from spaces_core.errors import PeerUnavailableError, SettingError, SpacesError
from spaces_core.faults import fault_point
from spaces_core.limits import MAX_REPLY_BYTES, PROTOCOL, check_amount, check_protocol
from spaces_core.wording import list_ranks

Record = dict[str, Any]
Amend = Callable[[Record], Record]
_HELLO = {"ticket": str, "protocol": int, "size": int}

# How long a rank that dies at the very end of a meeting delays rank 0.
_RECEIPT_SECONDS = 10.0


def _polls(deadline: float) -> Iterator[None]:
    """Yields now and then. A blocking get would hold up all other users of the connection."""
    pause = 0.001
    yield
    while time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(pause * 1.3, 0.1)
        yield


class Rendezvous:
    """Call `introduce` and `conclude`, or `withdraw` on any failure.

    `name` is that of the space. The ranks of a process group meet under None.
    """

    def __init__(self, job: JobIdentity, name: str | None, timeout: float) -> None:
        self._job, self._timeout = job, timeout
        if name is None:
            self._prefix, self._subject = "group", "the process group"
            self._remedy = "call init_distributed()"
        else:
            self._prefix, self._subject = name.encode().hex(), f"the space {name!r}"
            self._remedy = "call Spaces() with this name, and open its spaces in the same order"
        self._deadline = time.monotonic() + timeout
        self._ticket = secrets.token_hex(8)
        self._tickets: list[str] = []
        self._concluded = False
        self.id = self._ticket if job.rank == 0 else ""

    def introduce(self, record: Record, amend: Amend = dict) -> list[Record]:
        """The first round, in which the ranks find each other. Gives every rank's record.

        Rank 0 passes each record of this protocol through `amend` before it posts them all.
        """
        job = self._job
        record = {**record, "ticket": self._ticket, "protocol": PROTOCOL, "size": job.world_size}
        with self._store_errors():
            if job.rank == 0:
                self._set("call", self.id)
                records = self._collect(1, record, amend)
                # Everyone is here, so nobody still needs the result of the meeting before.
                earlier = self._get("last", str)
                if earlier is not None:
                    self._delete(f"{earlier}/2")
                self._set("last", self.id)
            else:
                records = self._answer_call(record)
        self._tickets = [other["ticket"] for other in records]
        try:
            self._check_alike(records)
        except SpacesError:
            with suppress(RuntimeError):
                self._part(records)
            raise
        return records

    def conclude(self, record: Record) -> list[Record]:
        """The second round. It also clears the first from the store."""
        with self._store_errors():
            if self._job.rank == 0:
                try:
                    records = self._collect(2, record)
                finally:
                    self._delete(f"{self.id}/1")
                self._concluded = True
                self._part(records)
            else:
                records = self._await_result(record)
        for rank, other in enumerate(records):
            if "failed" in other:
                raise PeerUnavailableError(f"Rank {rank} could not start: {other['failed']}")
        return records

    def withdraw(self, error: BaseException) -> None:
        """Tell the others that this rank will not come, so that they do not wait for it."""
        if self._concluded or not self.id:
            return
        failure = {"failed": str(error) or type(error).__name__, "ticket": self._ticket}
        with suppress(RuntimeError):
            if self._job.rank == 0:
                self._set(f"{self.id}/2", [failure])
            else:
                self._set(f"{self.id}/2/{self._job.rank}", failure)

    def _await_result(self, record: Record) -> list[Record]:
        try:
            self._set(f"{self.id}/2/{self._job.rank}", record)
            fault_point("rendezvous.answered")
            for _ in _polls(self._deadline):
                records: list[Record] = self._get(f"{self.id}/2", [dict])
                if records:
                    self._concluded = True
                    return records
            raise self._late("the other ranks")
        finally:
            self._part([])

    def _check_alike(self, records: list[Record]) -> None:
        rank, size = self._job.rank, self._job.world_size
        for other, record in enumerate(records):
            check_protocol(record["protocol"])
            if record["size"] != size:
                raise SettingError(
                    f"Rank {rank} has world size {size}, but rank {other} has {record['size']}. "
                    "All ranks of a space must agree."
                )

    def _part(self, records: list[Record]) -> None:
        """Rank 0 may host the store and drop it at once, so it waits for the others' receipts."""
        if self._job.rank:
            with suppress(RuntimeError):
                self._set(f"{self.id}/3/{self._job.rank}", True)
            return
        ranks = [rank for rank in range(1, len(records)) if "failed" not in records[rank]]
        waiting = receipts = [f"{self.id}/3/{rank}" for rank in ranks]
        for _ in _polls(time.monotonic() + _RECEIPT_SECONDS):
            waiting = [key for key in waiting if not self._get(key, bool)]
            if not waiting:
                break
        for key in receipts:
            self._delete(key)

    def _answer_call(self, record: Record) -> list[Record]:
        rank = self._job.rank
        for _ in _polls(self._deadline):
            # In this order: rank 0 publishes one meeting's result before it calls the next.
            call = self._get("call", str)
            records: list[Record] = (self.id and self._get(f"{self.id}/1", [_HELLO])) or []
            if records and (rank >= len(records) or records[rank]["ticket"] == self._ticket):
                return records
            if call not in (None, self.id):
                self._delete(f"{self.id}/1/{rank}")
                self.id = call
                self._set(f"{self.id}/1/{rank}", record)
        self._delete(f"{self.id}/1/{rank}")
        raise self._late("all ranks" if self.id else "rank 0")

    def _collect(self, step: int, own: Record, amend: Amend = dict) -> list[Record]:
        records, size = {0: own}, self._job.world_size
        try:
            for _ in _polls(self._deadline):
                for rank in range(size):
                    key, form = f"{self.id}/{step}/{rank}", _HELLO if step == 1 else dict
                    found = None if rank in records else self._get(key, form)
                    if found and not self._is_stale(found, rank):
                        records[rank] = found
                if len(records) == size:
                    result = [records[rank] for rank in range(size)]
                    if all(other.get("protocol") == PROTOCOL for other in result):
                        result = list(map(amend, result))
                    self._set(f"{self.id}/{step}", result)
                    return result
            raise self._late(list_ranks([rank for rank in range(size) if rank not in records]))
        finally:
            self._delete("call")
            for rank in records.keys() - {0}:
                self._delete(f"{self.id}/{step}/{rank}")

    def _is_stale(self, record: Record, rank: int) -> bool:
        """Whether a record withdraws an attempt that its rank has since repeated."""
        return "failed" in record and record["ticket"] != self._tickets[rank]

    def _late(self, who: str) -> SpacesError:
        return PeerUnavailableError(
            f"Rank {self._job.rank} waited {self._timeout:g} s for {who} to join {self._subject}. "
            f"Each of the {self._job.world_size} ranks must {self._remedy}."
        )

    @contextmanager
    def _store_errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if isinstance(error, SpacesError):
                raise
            raise PeerUnavailableError(
                f"Rank {self._job.rank} lost the rendezvous store while joining {self._subject}: "
                f"{error}. Check the process that hosts the store."
            ) from None

    def _key(self, key: str) -> str:
        return f"tensor-spaces/{self._prefix}/{key}"

    def _get(self, key: str, form: object) -> Any:
        # Unlike get(), this never blocks on a key that was deleted after the check.
        store, key = self._job.store, self._key(key)
        value = store.compare_set(key, "?", "?") if store.check([key]) else b"?"
        if value == b"?":
            return None
        what = "A record in the rendezvous store"
        check_amount(len(value), MAX_REPLY_BYTES, what, "bytes")
        return check_form(parse_msgpack(value, what, use_list=True), form, what)

    def _set(self, key: str, value: object) -> None:
        self._job.store.set(self._key(key), msgpack.packb(value))

    def _delete(self, key: str) -> None:
        # Not every kind of store can delete, and nothing depends on it.
        with suppress(RuntimeError):
            self._job.store.delete_key(self._key(key))
