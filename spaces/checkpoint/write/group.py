"""Which ranks take part in a save, and the order of their saves."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager

import torch.distributed as dist

from spaces.checkpoint.write.rounds import Alone, Exchange
from spaces.launch import lifecycle
from spaces.launch.environment import find_launch
from spaces.launch.job import find_job
from spaces.membership.join import Listening
from spaces.membership.rank import Rank
from spaces.publish.mailbox import CallLog
from spaces.reader import Reader, client_of_reader
from spaces_client.client import Client
from spaces_core.errors import CheckpointError, SettingError

_TIMEOUT = 60.0


class SaveGroup:
    """Ranks that save together, one save at a time: `lock` is held from its call to its end.

    Without a `client`, the first save opens a space of the group's own, which later ones reuse.
    """

    def __init__(
        self, size: int, client: Client | None = None, group: dist.ProcessGroup | None = None
    ) -> None:
        self.size, self.lock = size, threading.Lock()
        self._client, self._group = client, group
        self._own: Rank | None = None
        self._log: CallLog | None = None
        self._numbers = itertools.count()
        self._calls = threading.local()

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Refuse a save from inside another on this thread, which would wait for itself."""
        if getattr(self._calls, "open", False):
            raise CheckpointError(
                "This thread is already inside a save. In a signal handler, set a flag and save "
                "from the training loop."
            )
        try:
            self._calls.open = True
            yield
        finally:
            self._calls.open = False

    def begin(self) -> Alone:
        """The exchange of the next save. All ranks count their saves alike."""
        if self.size == 1:
            return Alone()
        number = next(self._numbers)
        if self._client is None:
            # It is no space of the user's: no tool lists it, and this group closes it.
            job = find_job(self._group, None, None, None, _TIMEOUT)
            self._own = Rank("spaces.save", job, Listening.of().on_any_port(), _TIMEOUT)
            self._client = self._own.client
        self._log = self._log or Rank.of(self._client).call_log("save")
        return Exchange(self._log, number)

    def is_over(self) -> bool:
        if self._client is not None and self._client.lifetime.closed:
            return True
        return self._group is not None and self._group is not dist.group.WORLD

    def announce_closing(self) -> None:
        """Peers need no notice: each save ends with all ranks' receipts."""

    def abandon(self) -> None:
        if self._own is not None:
            self._own.abandon()

    def close(self, *, wait: bool) -> None:
        if wait:
            # A save that is still running ends by its own deadlines.
            with self.lock:
                pass
        lifecycle.closed(self)
        if self._own is not None:
            self._own.close(wait=False)


_groups: dict[Hashable, SaveGroup] = {}
os.register_at_fork(after_in_child=_groups.clear)


def group_for(space: Reader | None, viewed: Iterable[Client]) -> SaveGroup:
    """The ranks of `space`, the process group, the views' space or the launcher, in that order."""
    if space is not None and not isinstance(space, Reader):
        raise SettingError(f"`space` is a {type(space).__name__}. Pass a Spaces, or None.")
    for key, known in list(_groups.items()):
        if known.is_over() and not known.lock.locked():
            _groups.pop(key, known).close(wait=False)
    group = dist.group.WORLD if space is None and dist.is_initialized() else None
    client = None if space is None else client_of_reader(space)
    if client is None and group is None:
        client = min(viewed, key=lambda one: one.rank is None, default=None)
    if client is not None:
        client.lifetime.check()
        size = 1 if client.rank is None else len(client.directory.peers)
    else:
        size = group.size() if group is not None else find_launch().world_size or 1
    if size == 1:
        client = group = None
    save_group = _groups.setdefault((size, client, group), SaveGroup(size, client, group))
    # The last to be listed is the first to be closed at exit, while the spaces still serve.
    lifecycle.closed(save_group)
    lifecycle.opened(save_group)
    return save_group
