"""What is particular to the mapped route: who gets a mapping, what it allows, and when it ends."""

import mmap
import os
import resource
import signal
import socket
import threading
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
import torch

import spaces
from spaces.space import rank_of
from spaces_protos import mapped_messages as messages
from tests.client.routes import needs_ipc
from tests.client.routes.steps import steps_of_at_most
from tests.data import arange
from tests.events import after_each_step, eventually
from tests.memory import refuse_kernel_copies, shared_mappings
from tests.ranks import Job, inject_for_good

SIZE = 1 << 20


def snapshot(me, value, name="w", size=SIZE):
    me.space.snapshot({name: torch.full((size,), float(value))})


def pull(reader, name="w", size=SIZE, device="cpu", **options):
    report = reader.pull(target := {name: torch.empty(size, device=device)}, **options)
    return *target[name].unique().tolist(), *report.bytes_by_route


def pull_there(me, *arguments):
    return pull(me.space, *arguments)


def test_it_needs_no_ptrace_right(lab):
    job = Job(lab.process() for _ in range(2))
    job.run(refuse_kernel_copies)
    owner, reader = lab.open(job)
    for value in (1, 2, 3):
        owner.run(snapshot, value)
        assert reader.run(pull_there) == (value, "mapped")


def test_a_warm_read_runs_no_code_in_the_owner(lab):
    owner, reader = lab.job(2)
    owner.run(snapshot, 1)
    reader.run(pull_there)
    owner.freeze()
    assert reader.run(pull_there) == (1, "mapped")


def test_an_owner_that_hands_out_nothing_is_read_directly(lab):
    owner, reader = lab.job(2, timeout=10)
    owner.run(snapshot, 1)
    owner.run(inject_for_good, "export.request", lambda kind: 1 / 0)
    assert reader.run(pull_there) == reader.run(pull_there) == (1, "direct")


def test_a_new_buffer_of_a_stopped_owner_is_read_directly(lab):
    owner, reader = lab.job(2)
    owner.run(snapshot, 1)
    reader.run(pull_there)
    owner.run(snapshot, 2)
    owner.freeze()
    assert reader.run(pull_there) == (2, "direct")


def test_a_reader_that_cannot_open_a_socket_reads_directly(lab):
    space, (owner,) = lab.space(2)
    owner.run(snapshot, 1)
    space.names()
    with mock.patch("socket.socket", side_effect=OSError(24, "Too many open files")):
        assert pull(space) == (1, "direct")


@needs_ipc
def test_without_ptrace_a_live_tensor_that_was_freed_is_named(lab):
    def register(me):
        me.w = torch.ones(SIZE, device="cuda")
        me.space.register("w", me.w)

    job = Job(lab.process() for _ in range(2))
    job[1].run(refuse_kernel_copies)
    owner, reader = lab.open(job)
    owner.run(register)
    assert reader.run(pull_there, "w", SIZE, "cuda") == (1, "mapped")
    owner.run(lambda me: me.w.untyped_storage().resize_(0).nbytes())
    with pytest.raises(spaces.LayoutError, match="'w'"):
        reader.run(pull_there, "w", SIZE, "cuda")


class Visitor:
    """Speaks the protocol by hand, to a space in this process."""

    def __init__(self, space):
        space.names()
        self.access = rank_of(space).server._service._access
        self.sock, self.fds = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET), []
        self.sock.connect(messages.address(self.access.export_socket))

    def ask(self, kind, body):
        messages.send(self.sock, (kind, 1, body))
        return messages.receive_reply(self.sock, self.fds)[::2]

    def close(self):
        self.sock.close()
        for fd in self.fds:
            os.close(fd)


def piece_id(space, name):
    (piece,) = rank_of(space).server.store.table.pieces(name)
    return piece.id


@pytest.mark.parametrize(
    "first", [("hello", b"x" * 32), ("hello", b""), ("hello", "text"), ("map", [1])], ids=str
)
def test_nothing_is_handed_out_without_the_key(lab, space, first):
    space.snapshot({"w": arange(4)})
    visitor = lab.keep(Visitor(space))
    kind, (error, _) = visitor.ask(*first)
    assert (kind, error, visitor.fds) == ("error", "AuthenticationError", [])
    assert visitor.sock.recv(1) == b""


def test_what_is_handed_out_cannot_be_changed(lab, space):
    space.snapshot({"w": arange(4)})
    visitor = lab.keep(Visitor(space))
    visitor.ask("hello", visitor.access.export_key)
    visitor.ask("map", [piece_id(space, "w")])
    assert len(visitor.fds) == 2
    for fd in visitor.fds:
        for change in (
            lambda fd: mmap.mmap(fd, 16),
            lambda fd: os.pwrite(fd, b"x", 0),
            lambda fd: os.ftruncate(fd, 0),
        ):
            with pytest.raises(PermissionError):
                change(fd)
    assert os.pread(visitor.fds[1], 16, 0) == bytes(arange(4).untyped_storage())


def test_a_key_opens_only_its_own_space(lab, space):
    other = lab.keep(spaces.Spaces("other", world_size=1))
    other.snapshot({"w": arange(4)})
    visitor = lab.keep(Visitor(space))
    visitor.ask("hello", visitor.access.export_key)
    assert visitor.ask("map", [piece_id(other, "w")])[0] == "error"
    assert len(visitor.fds) == 1


@pytest.mark.parametrize("garbage", [b"\xc1", b"\x93\x01\x02\x03", b"\x93\xa3map\x01\x91\xa1x"])
def test_garbage_ends_only_its_own_connection(lab, space, garbage):
    space.snapshot({"w": torch.ones(SIZE)})
    visitor = lab.keep(Visitor(space))
    visitor.ask("hello", visitor.access.export_key)
    visitor.sock.send(garbage)
    assert visitor.sock.recv(1) == b""
    assert pull(lab.keep(spaces.connect(space.address, space.token))) == (1, "mapped")


@pytest.mark.parametrize("end", ["unregister", "resize", "close", "kill", "reader closes"])
def test_an_idle_reader_lets_go(lab, end):
    (owner,), reader = lab.job(1), lab.process()
    owner.run(snapshot, 1)
    access = owner.run(lambda me: (me.space.address, me.space.token))
    reader.run(lambda me: setattr(me, "space", spaces.connect(*access)))
    reader.run(pull_there)
    assert shared_mappings(reader.pid) == [(4 * SIZE, "r--s")]
    {
        "unregister": lambda: owner.run(lambda me: me.space.unregister("w")),
        "resize": lambda: owner.run(snapshot, 2, "w", 3 * SIZE),
        "close": lambda: owner.run(lambda me: me.space.close()),
        "kill": owner.kill,
        "reader closes": lambda: reader.run(lambda me: me.space.close()),
    }[end]()
    assert eventually(lambda: not shared_mappings(reader.pid))
    if end in ("unregister", "close"):
        assert eventually(lambda: not shared_mappings(owner.pid))


def test_a_buffer_that_is_filled_again_during_a_read_gives_no_mixture(lab):
    def publish(me, value):
        snapshot(me, value)
        return rank_of(me.space).server.store.table.pieces("w")[0].address

    space, (owner,) = lab.space(2, routes=["mapped"])
    addresses, lock = [owner.run(publish, 1)], threading.Lock()

    def overtake(attempt):
        # Every thread stops here after its first step, so most of the steps are still to come.
        with lock:
            while len(addresses) < 3:
                addresses.append(owner.run(publish, len(addresses) + 1))

    target = {"w": torch.empty(SIZE)}
    with steps_of_at_most(SIZE // 8), after_each_step(overtake):
        report = space.pull(target)
    assert addresses[2] == addresses[0]
    assert target["w"].unique().tolist() == [3]
    assert (report.attempts, list(report.bytes_by_route)) == (2, ["mapped"])


def test_a_dead_owner_gives_no_old_bytes_though_its_forked_child_lives(lab):
    def fork(me):
        if not (pid := os.fork()):
            signal.pause()
        return pid

    space, (owner,) = lab.space(2, routes=["mapped"])
    owner.run(snapshot, 1)
    pull(space)
    child = owner.run(fork)
    try:
        assert eventually(lambda: not any("memfd:spaces" in link for link in links(child)))
        assert not shared_mappings(child)
        assert pull(space) == (1, "mapped")
        owner.kill()
        with pytest.raises(spaces.PeerUnavailableError):
            pull(space, timeout=0.3)
    finally:
        os.kill(child, signal.SIGKILL)


def links(pid):
    found = []
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            found.append(str(path.readlink()))
    return found


def test_snapshots_and_readers_beyond_a_share_of_the_descriptors_take_another_route(lab):
    def publish(me):
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        for index in range(300):
            snapshot(me, index, f"w{index}", 4)
        snapshot(me, 1)
        return me.space.address, me.space.token

    (owner,) = lab.job(1)
    access = owner.run(publish)
    readers = [lab.keep(spaces.connect(*access)) for _ in range(17)]
    assert [pull(reader) for reader in readers] == [(1, "mapped")] * 16 + [(1, "direct")]
    assert pull(readers[0], "w0", 4) == (0, "mapped")
    assert pull(readers[0], "w299", 4) == (299, "direct")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_ipc)])
def test_more_exports_than_one_message_holds(lab, device):
    def publish(me):
        # Each snapshot is an export of its own, and one in host memory takes a descriptor.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        for name, tensor in state.items():
            me.space.snapshot({name: tensor.to(device)}, version=0, device=device)

    state = {f"w{index}": torch.full((3,), index) for index in range(messages.MAX_EXPORTS + 9)}
    space, (owner,) = lab.space(2, routes=["mapped"])
    owner.run(publish)
    space.pull(target := {name: torch.empty(3, dtype=torch.int64, device=device) for name in state})
    assert all(torch.equal(target[name].cpu(), state[name]) for name in state)
