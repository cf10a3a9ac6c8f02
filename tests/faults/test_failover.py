"""Holders that die, freeze or come back."""

import ctypes
import os
import signal
import socket
from concurrent.futures import wait
from contextlib import suppress

import pytest
import torch

import spaces
from spaces import AuthenticationError, PeerUnavailableError
from spaces.space import rank_of
from tests.client.routes import REMOTE_ROUTES, live, needs_ipc
from tests.data import arange
from tests.events import after_each_step, reaching, short_gpu_steps
from tests.ports import free_port
from tests.ranks import Job

SIZE = 24_000_000


def register(me, device):
    me.space.register("x", arange(SIZE, dtype=torch.int32).to(device))


@pytest.mark.parametrize("fault", ["kill", pytest.param("freeze", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("route", "device"), live(REMOTE_ROUTES))
@short_gpu_steps()
def test_a_read_fails_over_to_a_replica_in_mid_transfer(lab, route, device, fault):
    space, owners = lab.space(3, routes=[route])
    owners.run(register, device)
    view, out = space.get_tensor("x"), torch.zeros(SIZE, dtype=torch.int32, device=device)
    space.names()
    view[:1].local_copy(device=device)
    (first,) = space.stats()[route]
    pending = [getattr(owners[first - 1], fault)]

    def strike(attempt):
        with suppress(IndexError):
            # A step into a GPU has only queued its copy, which may not show before the last step.
            if out.is_cuda or out[:: SIZE // 64].any():
                pending.pop()()

    with after_each_step(strike):
        assert torch.equal(view.local_copy(out).cpu(), arange(SIZE, dtype=torch.int32))
    assert not pending
    assert fault == "freeze" or len(space.stats()[route]) == 2


@pytest.mark.parametrize(("route", "device"), live([None, *REMOTE_ROUTES]))
def test_a_dead_rank_costs_only_what_it_alone_held(lab, route, device):
    def register_half(me, offset):
        me.space.register_shard("x", 4, offset, 2, arange(2).to(device))

    space, (dying, living) = lab.space(3, routes=route and [route], timeout=600)
    dying.run(register_half, 0)
    living.run(register_half, 2)
    view = space.get_tensor("x")
    view.local_copy(device=device)
    dying.kill()
    with pytest.raises(PeerUnavailableError, match=r"Rank 1 at .* its part of 'x'") as caught:
        view.local_copy(device=device)
    assert isinstance(caught.value, ConnectionError)
    assert view[2:].local_copy(device=device).tolist() == [0, 1]
    with pytest.raises(PeerUnavailableError, match=r"Rank 1 at .* may hold .* 'unheard of'"):
        space.get_tensor("unheard of").local_copy(timeout=0.5)
    living.run(register_half, 0)
    assert view.local_copy(device=device).tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("route", ["stream", "grpc"])
def test_a_timed_out_or_cancelled_read_writes_nothing_when_the_holder_wakes(lab, route):
    space, (owner,) = lab.space(2, routes=[route])
    owner.run(lambda me: me.space.register("x", torch.ones(1000)))
    view, out = space.get_tensor("x"), torch.zeros(1000)
    view.local_copy()
    owner.freeze()
    with pytest.raises(PeerUnavailableError, match="Rank 1"):
        view.local_copy(out, timeout=0.5)
    with reaching("read.attempt"):
        transfer = view.to_local_async(out, timeout=600)
    assert transfer.cancel() and not out.any()
    waiting = view.to_local_async()
    owner.thaw()
    assert waiting.result().all() and not out.any()


@pytest.mark.slow
def test_a_holder_that_answers_again_is_preferred_again(lab):
    job = lab.open(Job(lab.process(SPACES_HOST_ID=host) for host in "aab"), host="127.0.0.1")
    Job(job[1:]).run(lambda me: me.space.register("x", arange(2)))

    def route(me):
        return set(me.space.pull({"x": torch.empty(2)}).bytes_by_route)

    job[1].freeze()
    job[0].run(lambda me: me.space.names())
    assert job[0].run(route) == {"stream"}
    job[1].thaw()
    while (routes := job[0].run(route)) != {"direct"}:
        assert routes == {"stream"}


@pytest.mark.slow
@pytest.mark.parametrize("route", ["stream", "grpc"])
def test_an_owner_that_keeps_the_gil_for_seconds_is_waited_for(lab, route):
    def keep_the_gil(me, address):
        libc = ctypes.PyDLL(None)
        with socket.create_connection(address) as sock:
            libc.write(sock.fileno(), b".", 1)
            libc.usleep(3_800_000)

    space, (owner,) = lab.space(2, routes=[route])
    owner.run(lambda me: me.space.register("x", arange(2)))
    view = space.get_tensor("x")
    view.local_copy()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        owner.start(keep_the_gil, listener.getsockname())
        with listener.accept()[0] as told:
            told.recv(1)
    assert view.local_copy().tolist() == [0, 1]


def test_neither_rank_0_nor_its_store_is_needed_after_start_up(lab):
    shared = {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    first, *job = (lab.process(RANK=str(rank), **shared) for rank in range(3))
    everyone = Job([first, *job])
    everyone.run(lambda me: setattr(me, "space", spaces.Spaces(timeout=600)))
    first.kill()

    def exchange(me):
        with me.space as space:
            space.register_shard("x", 2, space.rank - 1, 1, torch.tensor([space.rank]))
            return space.get_tensor("x").local_copy().tolist()

    assert Job(job).run(exchange) == [[1, 2]] * 2


@pytest.mark.slow
def test_a_long_quiet_wait_completes(lab, capfd):
    space, (owner,) = lab.space(2)
    transfer = space.get_tensor("x").to_local_async()
    assert not wait([transfer], 5).done
    assert rank_of(space).client.directory.route_generation == 1
    owner.run(lambda me: me.space.register("x", arange(2)))
    assert transfer.result().tolist() == [0, 1]
    assert "too_many_pings" not in capfd.readouterr().err


def serve(lab, port, size, world_size, token, device="cpu"):
    def publish(me):
        me.space.register("x", torch.full((size,), float(world_size), device=device))
        me.space.register(f"only in {world_size}", arange(1))

    job = Job(lab.process() for _ in range(world_size))
    lab.open(job, port=port, token=token)[-1].run(publish)
    return job


@pytest.mark.parametrize(
    ("route", "device", "token", "pause"),
    [
        pytest.param("mapped", "cuda", None, 0, marks=needs_ipc),
        ("direct", "cpu", None, 0),
        ("stream", "cpu", "fixed", 0),
        pytest.param("grpc", "cpu", "fixed", 10, marks=pytest.mark.slow),
    ],
)
def test_an_outside_reader_carries_on_when_the_job_comes_back(lab, route, device, token, pause):
    port = free_port()
    job = serve(lab, port, 4, 1, token, device)
    reader = lab.keep(spaces.connect(f"localhost:{port}", token, routes=[route]))
    view = reader.get_tensor("x")
    assert view.local_copy(device=device).tolist() == [1] * 4
    job[0].kill()
    with pytest.raises(PeerUnavailableError):
        view.local_copy(device=device, timeout=pause or 0.3)
    with pytest.raises(PeerUnavailableError):
        reader.pull({"x": torch.empty(4, device=device)}, timeout=0.2)
    job = serve(lab, port, 4, 2, token, device)
    assert view.local_copy(device=device, timeout=2).tolist() == [2] * 4
    assert (reader.world_size, reader.names()) == (2, ["only in 2", "x"])
    for process in job:
        process.kill()
    serve(lab, port, 6, 1, token, device)
    assert reader.get_tensor("x").local_copy(device=device).tolist() == [1] * 6


def test_a_job_gets_its_port_back_while_the_old_ones_forked_child_lives(lab):
    (old,) = serve(lab, port := free_port(), 4, 1, "t")
    view = lab.keep(spaces.connect(f"127.0.0.1:{port}", "t")).get_tensor("x")
    view.local_copy()
    child = old.run(lambda me: os.fork() or signal.pause())
    try:
        old.kill()
        serve(lab, port, 4, 2, "t")
        assert view.local_copy().tolist() == [2] * 4
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_job_that_comes_back_with_another_token_is_an_authentication_error(lab):
    port = free_port()
    (old,) = serve(lab, port, 4, 1, "old")
    view = lab.keep(spaces.connect(f"127.0.0.1:{port}", "old", timeout=600)).get_tensor("x")
    view.local_copy()
    old.kill()
    serve(lab, port, 4, 1, "new")
    with pytest.raises(AuthenticationError):
        view.local_copy()


@pytest.mark.slow
@pytest.mark.parametrize(("route", "device"), live(REMOTE_ROUTES))
def test_64_readers_at_once_all_get_exact_data(lab, route, device):
    (owner,) = lab.job(1)
    owner.run(lambda me: me.space.register("x", arange(512, 512).to(device)))
    address = owner.run(lambda me: me.space.address)
    readers = [lab.keep(spaces.connect(address, routes=[route])) for _ in range(64)]
    transfers = [
        reader.get_tensor("x")[index:].to_local_async(device=device)
        for index, reader in enumerate(readers)
    ]
    for index, transfer in enumerate(transfers):
        assert torch.equal(transfer.result().cpu(), arange(512, 512)[index:])
