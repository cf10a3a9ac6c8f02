"""Who takes part in a save, what it leaves behind, and saves in the background."""

import os
import socket
import threading
import time

import pytest
import torch
import torch.distributed as dist

import spaces
from spaces.checkpoint.save import batches, task
from spaces.job import discovery
from spaces.space import rank_of
from spaces_core.faults import inject
from tests.checkpoint.stock import stock_load
from tests.checkpoint.test_failures import save_step, saved_step
from tests.checkpoint.test_out_of_step import save_threads
from tests.data import arange
from tests.ports import free_port
from tests.ranks import Job


def test_saves_leave_no_registration_thread_or_file_behind(ranks, tmp_path):
    def run(me):
        with spaces.Spaces() as space:
            space.register("mine", arange(2))
            for step in range(5):
                save_step(me, tmp_path, step, space=space)
                assert (space.names(), space.version) == (["mine"], 0)
                assert len(rank_of(space).store.manifest(0).names) == 1
            with space.update():
                save_step(me, tmp_path, 5, space=space)
        save_step(me, tmp_path, 6)
        assert not [one for one in discovery.listings() if one.name == "spaces.save"]
        return save_threads()

    assert ranks.run(run) == [[]] * 4
    assert saved_step(tmp_path) == 6
    assert len(list(tmp_path.iterdir())) == 1 + 4


@pytest.mark.parametrize("route", ["stream", "grpc"])
def test_a_save_works_on_the_network_routes(ranks, tmp_path, route):
    def run(me):
        with spaces.Spaces(routes=[route]) as space:
            save_step(me, tmp_path, 1, space=space)
            return set(space.stats()) - {"local"}

    assert ranks.run(run) == [{route}] * 4
    assert saved_step(tmp_path) == 1


def test_buffers_are_not_reused_before_they_are_written(ranks, tmp_path):
    def run(me):
        writev = os.writev
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(batches, "BATCH_BYTES", 2048)
            patch.setattr(os, "writev", lambda *args: time.sleep(0.005) or writev(*args))
            save_step(me, tmp_path, 1)

    ranks.run(run)
    assert saved_step(tmp_path) == 1


def test_without_a_process_group_the_views_space_saves_together(lab, tmp_path):
    def run(me):
        me.space.register_shard("x", 4, 2 * me.rank, 2, arange(4).chunk(2)[me.rank])
        spaces.save({"x": me.space.get_tensor("x"), f"own{me.rank}": me.rank}, tmp_path)

    lab.job(2).run(run)
    assert repr(stock_load(tmp_path)) == repr({"x": arange(4), "own0": 0, "own1": 1})


@pytest.mark.parametrize(
    ("rank", "size"),
    [
        ("RANK", "WORLD_SIZE"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("SLURM_PROCID", "SLURM_NTASKS"),
    ],
)
def test_without_a_process_group_the_launchers_ranks_save_together(lab, tmp_path, rank, size):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    job = Job(lab.process(**{rank: str(n), size: "2"}, **rendezvous) for n in range(2))
    job.run(lambda me: spaces.save({os.environ[rank]: True}, tmp_path))
    assert stock_load(tmp_path) == {"0": True, "1": True}


def test_saves_go_on_under_a_new_process_group(lab, tmp_path):
    def run(me, store):
        spaces.save({f"first{me.rank}": 0}, tmp_path)
        dist.destroy_process_group()
        rank = 1 - me.rank
        dist.init_process_group("gloo", store=dist.FileStore(store, -1), rank=rank, world_size=2)
        spaces.save({f"second{rank}": rank}, tmp_path)

    lab.group(2).run(run, lab.store_path())
    assert stock_load(tmp_path) == {"second0": 0, "second1": 1}


@pytest.mark.parametrize("save", [spaces.save, lambda *args: spaces.save_async(*args).result()])
def test_an_outside_reader_saves_alone(lab, tmp_path, save):
    def publish(me):
        me.space.register_shard("x", 4, 2 * me.rank, 2, arange(4).chunk(2)[me.rank])
        return me.space.address, me.space.token

    reader = lab.keep(spaces.connect(*lab.job(2).run(publish)[1]))
    save({"x": reader.get_tensor("x")}, tmp_path)
    assert torch.equal(stock_load(tmp_path)["x"], arange(4))


def test_an_async_save_holds_the_state_as_of_the_call(ranks, tmp_path):
    def run(me):
        changed = threading.Event()
        with spaces.Spaces() as space, inject("save.write", lambda: changed.wait(60)):
            piece, plain, log = torch.ones(2), torch.ones(3), [1]
            space.register_shard("x", 8, 2 * me.rank, 2, piece)
            state = {"view": space.get_tensor("x"), "plain": plain, "log": log}
            future = spaces.save_async(state, tmp_path)
            with space.update():
                piece += 1
            space.unregister("x")
            plain += 1
            log.append(2)
            dist.barrier()
            assert not future.done() and not future.cancel()
            changed.set()
            future.result()

    ranks.run(run)
    expected = {"view": torch.ones(8), "plain": torch.ones(3), "log": [1]}
    assert repr(stock_load(tmp_path)) == repr(expected)


def test_async_saves_run_beside_the_groups_collectives(lab, tmp_path):
    def run(me):
        futures, total = [], torch.ones(1)
        for step in range(6):
            # The ranks do not even agree on whether a save comes before a barrier or after it.
            if me.rank:
                dist.barrier()
            futures.append(save_step(me, tmp_path, step, spaces.save_async))
            if not me.rank:
                dist.barrier()
            dist.all_reduce(total)
        save_step(me, tmp_path, 6)
        reports = [future.result(0) for future in futures[:-1]] + [futures[-1].result()]
        return [report.bytes for report in reports], total.item()

    assert lab.group(2).run(run) == [([98304] * 6, 64)] * 2
    assert saved_step(tmp_path) == 6


async def test_an_async_save_can_be_awaited_and_reuses_its_buffer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    await spaces.save_async({"x": arange(1000)}, "relative")
    (buffer,) = task.copies.idle
    await spaces.save_async({"x": arange(999)}, "relative")
    assert task.copies.idle[0] is buffer
    assert torch.equal(stock_load(tmp_path / "relative")["x"], arange(999))


def test_a_failure_in_the_background_is_logged_too(tmp_path, caplog):
    error = spaces.save_async({"a.b": 1, "a": {"b": 2}}, tmp_path).exception()
    assert str(error) in caplog.text


def test_a_failed_save_does_not_keep_its_copy(tmp_path):
    def fail(*_):
        raise OSError("no disk")

    spaces.save_async({"x": arange(1000)}, tmp_path).result()
    (buffer,) = task.copies.idle
    with inject("storage.wrote", fail):
        kept = spaces.save_async({"x": arange(1000)}, tmp_path)
        assert "no disk" in str(kept.exception())
    assert task.copies.idle[0] is buffer


@pytest.mark.parametrize("save", [spaces.save, lambda *args: spaces.save_async(*args).result()])
def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch, save):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    save({"x": 1}, "~/ck")
    assert stock_load(tmp_path / "home" / "ck") == {"x": 1}
    assert os.listdir(tmp_path) == ["home"]


def test_swapped_arguments_are_named(tmp_path):
    with pytest.raises(spaces.ArgumentError, match="`path` is a dict"):
        spaces.save(tmp_path, {"x": 1})


def test_a_save_beside_a_space_that_has_the_advertised_port(lab, tmp_path):
    def run(me):
        port = free_port()
        os.environ.update(SPACES_PORT=str(port), SPACES_ADVERTISE=f"127.0.0.1:{port}")
        with spaces.Spaces():
            save_step(me, tmp_path, 1)

    lab.group(2).run(run)
    assert saved_step(tmp_path) == 1


def test_own_live_views_are_refused_inside_an_update(space, tmp_path):
    space.register("x", arange(4))
    with space.update(), pytest.raises(spaces.VersionConflictError, match="inside update"):
        spaces.save({"x": space.get_tensor("x")}, tmp_path)
