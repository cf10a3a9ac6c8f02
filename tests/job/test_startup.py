"""Every way into a space, and out of it."""

import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import spaces
from spaces import PeerUnavailableError, Spaces, SpacesError
from spaces.storage.claim import process_state
from spaces_core.faults import inject
from tests.ports import free_port
from tests.ranks import Job

ROOT = Path(__file__).parents[2]


def exchange(space, tag=0):
    """Each rank publishes its number, and reads everyone's."""
    space.register_shard("ranks", space.world_size, space.rank, 1, torch.tensor([space.rank + tag]))
    return space.get_tensor("ranks").local_copy().tolist()


def open_and_exchange(me, **options):
    with Spaces(**options) as space:
        return space.rank, exchange(space)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [[], ["-m", "torch.distributed.run", "--nproc-per-node=2"]])
def test_the_tour(launcher):
    if launcher:
        launcher = [*launcher, "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [sys.executable, *launcher, ROOT / "examples/tour.py"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    values = {
        "tensor_0": [0.0] * 3,
        "tensor_1": [1.0] * 3,
        "sharded": [0.0, 1.0, 2.0, 3.0],
        "linear": [[0.0, 1.0], [2.0, 3.0]],
    }
    assert sorted(done.stdout.splitlines()) == sorted(
        f"rank {rank}: {name} = {value}, locality {share}"
        for rank, shares in enumerate([(1, 0, 0.5, 0.75), (0, 1, 0.5, 0.25)])
        for (name, value), share in zip(values.items(), shares)
    )
    assert launcher or not done.stderr


def test_importing_the_package_does_nothing_else():
    code = (
        "import os, sys, threading; before = dict(os.environ); import spaces; "
        "assert not {'torch', 'grpc', 'numpy'} & set(sys.modules); "
        "assert before == os.environ and threading.active_count() == 1; "
        "assert not hasattr(spaces, 'GPU')"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("name", spaces.__all__)
def test_every_public_name_is_documented(name):
    assert getattr(spaces, name).__doc__


def test_alone_it_is_a_space_of_one_on_loopback():
    with Spaces() as space:
        assert (space.rank, space.world_size, space.version) == (0, 1, 0)
        assert space.address.startswith("127.0.0.1:")
        assert exchange(space) == [0]
        assert space.token not in repr(space)
    with pytest.raises(SpacesError, match="closed"):
        space.get_tensor("ranks")
    space.close()


def test_on_a_process_group_and_on_a_subgroup(lab):
    job = lab.group(3)
    assert job.run(open_and_exchange) == [(rank, [0, 1, 2]) for rank in range(3)]

    def in_subgroup(me):
        group = dist.new_group([0, 2])
        if me.rank == 1:
            with pytest.raises(SpacesError, match="not in `group`"):
                Spaces(group=group)
            return open_and_exchange(me, world_size=1)
        return open_and_exchange(me, group=group)

    assert job.run(in_subgroup) == [(0, [0, 1]), (0, [0]), (1, [0, 1])]


def test_on_launcher_variables_and_before_a_process_group(lab):
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    job = Job(lab.process(RANK=str(rank), **shared) for rank in range(2))

    def then_group(me):
        with Spaces() as space:
            dist.init_process_group("gloo")
            dist.barrier()
            return exchange(space)

    assert job.run(then_group) == [[0, 1]] * 2


def test_spaces_live_side_by_side_and_follow_each_other(lab):
    def cycle(me):
        with Spaces("other") as other:
            found = [exchange(other, 100)]
            for tag in range(0, 50, 10):
                with Spaces() as space:
                    found.append(exchange(space, tag))
            return [*found, other.get_tensor("ranks").local_copy().tolist()]

    expected = [[tag, tag + 1] for tag in (100, 0, 10, 20, 30, 40, 100)]
    assert lab.group(2).run(cycle) == [expected] * 2


def test_ranks_may_be_threads_on_a_store_that_does_not_fill_up():
    store = dist.HashStore()

    def rank(number):
        with Spaces(store=store, rank=number, world_size=3) as space:
            return exchange(space), space.token

    with ThreadPoolExecutor(3) as pool:
        for _ in range(3):
            (values, token), *others = pool.map(rank, range(3))
            assert values == [0, 1, 2] and others == [(values, token)] * 2
            assert store.num_keys() == 2


def test_a_missing_rank_is_named_and_the_store_stays_usable():
    store = dist.HashStore()
    with pytest.raises(PeerUnavailableError, match="waited 0.2 s for rank 1 to join"):
        Spaces(store=store, rank=0, world_size=2, timeout=0.2)
    with pytest.raises(PeerUnavailableError, match="for rank 0 to join"):
        Spaces(store=store, rank=1, world_size=2, timeout=0.2)
    with ThreadPoolExecutor(2) as pool:
        found = pool.map(
            lambda r: open_and_exchange(None, store=store, rank=r, world_size=2), [0, 1]
        )
        assert list(found) == [(0, [0, 1]), (1, [0, 1])]


def test_a_new_job_never_meets_a_killed_one_in_the_same_store(lab):
    path = lab.store_path()

    def join(me, rank):
        me.space = Spaces(store=dist.FileStore(path, -1), rank=rank, world_size=3)
        return exchange(me.space)

    # One job completes its start-up, and the next dies in the middle of it.
    for ranks in ([0, 1, 2], [0, 1], [1, 2, 0]):
        job = [lab.process() for _ in ranks]
        for process, rank in zip(job, ranks):
            process.start(join, rank)
            time.sleep(0.2)
        if len(ranks) == 3:
            assert [process.result() for process in job] == [[0, 1, 2]] * 3
        for process in job:
            process.kill()


def test_rank_0_may_drop_the_store_that_it_hosts_as_soon_as_it_has_started(lab):
    port, (first, slow) = free_port(), (lab.process(), lab.process())

    def join(me, rank):
        store = dist.TCPStore("127.0.0.1", port, is_master=rank == 0, wait_for_workers=False)
        with inject("rendezvous.answered", lambda: signal.raise_signal(signal.SIGSTOP)):
            me.space = Spaces(store=store, rank=rank, world_size=2)

    first.start(join, 0), slow.start(join, 1)
    while process_state(slow.pid) != "stopped":
        assert slow.busy(0.01)
    assert first.busy(0.5)
    slow.thaw()
    first.result(), slow.result()
    assert Job([first, slow]).run(lambda me: exchange(me.space)) == [[0, 1]] * 2
    # The space did not keep the store alive.
    socket.create_server(("127.0.0.1", port)).close()


@pytest.mark.parametrize("broken", [0, 1])
def test_a_rank_that_cannot_listen_fails_the_others_too(broken):
    store = dist.HashStore()
    with socket.create_server(("127.0.0.1", 0)) as taken, ThreadPoolExecutor(2) as pool:
        port = taken.getsockname()[1]
        starts = [
            pool.submit(
                Spaces, store=store, rank=r, world_size=2, port=port * (r == broken), timeout=600
            )
            for r in range(2)
        ]
        for start in starts:
            with pytest.raises(SpacesError, match=f"cannot listen on 127.0.0.1:{port}"):
                start.result()


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"rank": 2, "world_size": 2}, ValueError, "rank"),
        ({"rank": 0, "world_size": 2}, ValueError, "MASTER_ADDR"),
        ({"rank": "0", "world_size": 2}, TypeError, "`rank`"),
        ({"rank": 0, "world_size": "2"}, TypeError, "`world_size`"),
        ({"rank": 0, "world_size": 2, "store": "/tmp/store"}, TypeError, "`store`"),
        ({"routes": ["carrier pigeon"]}, ValueError, "Choose one or more of"),
        ({"routes": []}, ValueError, "Choose one or more of"),
        ({"routes": 1}, TypeError, "`routes`"),
        ({"token": ""}, PermissionError, "printable ASCII"),
        ({"port": 70000}, ValueError, "port"),
        ({"port": "7400"}, TypeError, "`port`"),
        ({"host": 7400}, TypeError, "`host`"),
        ({"advertise": 7400}, TypeError, "`advertise`"),
        ({"advertise": "trainer:grpc"}, ValueError, "host:port"),
        ({"tls": "yes"}, TypeError, "`tls`"),
        ({"tls": spaces.TLS(ca="ca.pem")}, ValueError, "needs cert and key"),
    ],
)
def test_bad_settings_are_refused(options, kind, message):
    with pytest.raises(SpacesError, match=message) as caught:
        Spaces(**options)
    assert isinstance(caught.value, kind)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda _: spaces.connect(7400), TypeError, "`address`"),
        (lambda at: spaces.connect(at, tls="yes"), TypeError, "`tls`"),
        (lambda at: spaces.connect(at, tls=spaces.TLS(ca="no.pem")), FileNotFoundError, "no.pem"),
        (lambda _: spaces.TLS(cert="cert.pem"), ValueError, "together"),
        (lambda _: spaces.TLS(mutual=True), ValueError, "Mutual"),
        (lambda _: spaces.TLS(ca=True), TypeError, "`ca`"),
        (lambda _: spaces.init_distributed(30), TypeError, "`backend`"),
        (lambda _: spaces.dist_run(print, 0), ValueError, "at least 1"),
        (lambda _: spaces.dist_run(print, "2"), TypeError, "`world_size`"),
        (lambda _: spaces.dist_run(print, args=1), TypeError, "`args`"),
        (lambda _: spaces.dist_run(print, timeout="1"), TypeError, "`timeout`"),
        (lambda _: spaces.dist_run(lambda: 0), TypeError, "top level"),
    ],
)
def test_a_bad_argument_is_a_spaces_error_of_the_usual_type(space, call, kind, message):
    with pytest.raises(SpacesError, match=message) as caught:
        call(space.address)
    assert isinstance(caught.value, kind)


def test_an_argument_wins_over_a_variable(lab, monkeypatch):
    monkeypatch.setenv("SPACES_ROUTES", " GRPC, ")
    monkeypatch.setenv("SPACES_TOKEN", "from-the-variable")
    owner = lab.keep(Spaces(routes=["stream"]))
    assert owner.token == "from-the-variable"
    assert lab.keep(Spaces(token="given")).token == "given"
    owner.register("x", torch.ones(2))
    for routes, used in ((None, "grpc"), (["direct", "stream"], "stream")):
        reader = lab.keep(spaces.connect(owner.address, routes=routes))
        assert reader.pull({"x": torch.empty(2)}).bytes_by_route == {used: 8}


def test_ipv6_loopback(lab):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no ::1")
    owner = lab.keep(Spaces(host="::1"))
    owner.register("x", torch.ones(2))
    assert owner.address.startswith("[::1]:")
    for route in ("stream", "grpc"):
        reader = lab.keep(spaces.connect(owner.address, routes=[route]))
        assert reader.get_tensor("x").local_copy().tolist() == [1, 1]


def test_close_keeps_serving_until_every_rank_has_closed(lab):
    job = lab.job(3)
    job[0].run(lambda me: me.space.register("x", torch.ones(3)))
    job[0].start(lambda me: me.space.close())
    job[2].start(lambda me: me.space.close())
    assert job[0].busy(0.5) and job[2].busy()
    assert job[1].run(lambda me: me.space.get_tensor("x").local_copy().tolist()) == [1, 1, 1]
    job[1].run(lambda me: me.space.close())
    job[0].result(), job[2].result()


@pytest.mark.slow
def test_close_gives_up_on_a_rank_that_stays(lab, caplog):
    space, _ = lab.space(2, timeout=3)
    space.close()
    assert "waiting 3 s for rank 1 to close" in caplog.text


def test_neither_a_dead_rank_nor_an_exception_nor_a_reader_holds_close(lab):
    space, (other,) = lab.space(2, timeout=600)
    lab.keep(spaces.connect(space.address)).names()
    other.kill()
    space.close()
    space, _ = lab.space(2, timeout=600)
    with pytest.raises(ZeroDivisionError), space:
        raise ZeroDivisionError
    space, _ = lab.space(2, timeout=600)
    with pytest.raises(ZeroDivisionError), closing(space):
        raise ZeroDivisionError


def test_close_ends_pending_reads(lab):
    space = Spaces(timeout=600)
    transfers = [space.get_tensor("never").to_local_async() for _ in range(40)]
    space.close()
    assert all("closed" in str(transfer.exception(0)) for transfer in transfers)
