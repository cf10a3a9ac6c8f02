"""A follower's side of `Follow`. spaces_server.services.grpc.followers has the rank's side."""

from __future__ import annotations

import secrets
import threading
import time
import weakref
from functools import partial

from spaces_client.directory.directory import RETRY_SECONDS, Directory
from spaces_client.directory.peer import Peer
from spaces_core import limits
from spaces_core.errors import SpacesError
from spaces_core.faults import fault_point
from spaces_core.net.network import process_name
from spaces_core.seqlock import State
from spaces_core.threads.interrupts import start_thread_soon
from spaces_core.threads.operation import Lifetime
from spaces_core.threads.wakeups import Wakeups
from spaces_protos import spaces_pb2 as pb
from spaces_protos.codec import decode_state

# The length of each call to a rank that has finished, which shows that this process is not frozen.
_RENEWAL_SECONDS = 1.0
# gRPC's pings find a dead rank much sooner.
_CALL_SECONDS = 2 * limits.MAX_WAIT_SECONDS
# For each follower of this process, the thread that has last run its loop.
_threads: weakref.WeakKeyDictionary[Endings, threading.Thread] = weakref.WeakKeyDictionary()


class _Line:
    """The calls to one rank. Each field has one writer at a time, so it needs no lock."""

    def __init__(self, peer: Peer) -> None:
        self.peer = peer
        # The rank's last state, once it has said that it has finished.
        self.final: State | None = None
        # Whether the first call has ended, and whether the last call was answered.
        self.has_tried = self.is_listed = False
        # Whether the call that leaves the rank has been sent, and whether it has ended.
        self.is_released = self.has_left = False


class Endings:
    """Keeps this process on the ranks' lists of followers, and hears which ranks have finished.

    A thread for each rank does that, also while the user's code runs, and finds a job that
    restarts meanwhile. The lock lets one thread at a time start the lines to a new job.
    """

    def __init__(self, directory: Directory, lifetime: Lifetime) -> None:
        self._directory, self._lifetime = directory, lifetime
        # A closing rank waits for the other ranks of its own space in any case.
        self._id = secrets.randbits(63) + 1 if directory.me is None else 0
        self._lock, self._changes = threading.Lock(), Wakeups()
        self._lines: dict[Peer, _Line] = {}
        self._is_closed = False

    def open(self) -> None:
        """Tell the ranks of this follower. A silent rank delays that only for a moment."""
        self.note_thread()
        start_thread_soon(self._call_new_ranks, "spaces-follow")

        def is_known() -> bool:
            lines = self._lines
            return bool(lines) and all(line.has_tried for line in lines.values())

        self._changes.wait_until(is_known, limits.STALL_SECONDS)

    def note_thread(self) -> None:
        """Note that the calling thread runs the follower's loop."""
        _threads[self] = threading.current_thread()

    @staticmethod
    def close_stranded() -> None:
        """At exit, close the followers whose loops cannot go on, so that no rank waits for them."""
        for reference in _threads.keyrefs():
            if (endings := reference()) is not None:
                thread = _threads[endings]
                if thread is threading.current_thread() or not thread.is_alive():
                    endings.close()

    def final_state(self, peer: Peer) -> State | None:
        line = self._lines.get(peer)
        return None if line is None else line.final

    def release_finished(self) -> None:
        """Let the ranks that have finished go."""
        for line in self._lines.values():
            if line.final is not None:
                self._release(line)

    def close(self) -> None:
        """Leave all ranks. It takes no lock, since the garbage collector may call it."""
        self._is_closed = True
        if self._lifetime.inherited or self._lifetime.closed:
            return
        lines = list(self._lines.values())
        for line in lines:
            self._release(line)
        # The process may be about to end, and a rank that has not heard would wait for a lease.
        listed = [line for line in lines if line.is_listed]
        self._changes.wait_until(lambda: all(line.has_left for line in listed), 1.0)

    def _release(self, line: _Line) -> None:
        def done(_: object) -> None:
            line.has_left = True
            self._changes.notify()

        if not line.is_released and line.peer.own is None:
            request = pb.FollowRequest(follower_id=self._id, leave=True)
            line.peer.channel.send("Follow", request, limits.STALL_SECONDS, done)
            line.is_released = True

    def _call_new_ranks(self) -> None:
        with self._lock:
            peers = self._directory.peers
            if peers[0] in self._lines:
                return
            self._lines = lines = {peer: _Line(peer) for peer in peers}
        for line in lines.values():
            line.has_tried = line.peer.own is not None
            if line.peer.own is None:
                start_thread_soon(partial(self._follow, line), "spaces-follow")
        self._changes.notify()

    def _follow(self, line: _Line) -> None:
        directory, peer = self._directory, line.peer
        while not (self._is_closed or self._lifetime.closed):
            if peer not in directory.peers:
                self._call_new_ranks()
                return
            if line.is_released or not self._call(line):
                if line.final is not None and peer.is_dead:
                    return
                # A manifest that cannot be fetched makes the directory look for a new job.
                directory.ask([peer], time.monotonic())
                time.sleep(RETRY_SECONDS)
        if line.is_listed:
            # An interrupt may have cut `close` short.
            self._release(line)

    def _call(self, line: _Line) -> bool:
        """Make one call, and give whether the rank has answered it."""
        knows_end = line.final is not None
        wait = _RENEWAL_SECONDS if knows_end else limits.MAX_WAIT_SECONDS
        request = pb.FollowRequest(
            follower_id=self._id,
            reader=process_name(),
            wait_seconds=wait if line.is_listed else 0,
            knows_end=knows_end,
        )
        try:
            reply = line.peer.channel.call("Follow", request, _CALL_SECONDS)
        except SpacesError:
            line.is_listed = False
        else:
            line.is_listed = True
            if reply.finished and not knows_end:
                state = decode_state(reply.state)
                self._directory.observe(line.peer, state)
                line.final = state
                self._directory.wake()
                fault_point("follow.finished", line.peer.rank)
        line.has_tried = True
        self._changes.notify()
        return line.is_listed
