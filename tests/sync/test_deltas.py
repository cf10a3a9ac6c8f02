"""`snapshot(delta=True)` and `pull(newer_than=)`: few bytes, and always the exact version."""

import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import spaces
from spaces.adapters.shards import BoxShard
from spaces.space import rank_of
from spaces_core.dtypes import ITEMSIZE, VALUE
from spaces_core.errors import ProtocolError
from spaces_core.faults import inject
from spaces_core.geometry.boxes import Box
from spaces_core.host.tensors import torch_dtype
from spaces_protos import deltas
from spaces_server.store import deltas as changes
from tests.events import after_each_step, eventually
from tests.gpu import DEVICES, needs_gpu
from tests.ranks import Job

SHAPE = 1500, 4000
NBYTES = 2 * 1500 * 4000


def weights(version, shape=SHAPE, share=0.02, dtype=torch.bfloat16):
    """Random bits, of which each version changes a share."""
    random, count = np.random.default_rng(0), int(np.prod(shape))
    words = random.bit_generator.random_raw(count * dtype.itemsize // 8 + 1)
    data = words.view(np.uint8)[: count * dtype.itemsize].reshape(count, dtype.itemsize)
    for _ in range(version):
        data[random.integers(0, count, int(share * count)), 0] ^= 1
    if dtype is torch.bool:
        data &= 1
    return torch.from_numpy(data).view(dtype).view(shape)


def same(one, other):
    one, other = (t.cpu().contiguous().view(-1).view(torch.uint8) for t in (one, other))
    # NumPy compares far faster, but a storage that it has seen can never be resized.
    return np.array_equal(one.clone().numpy(), other.clone().numpy())


def publish(space, version, **options):
    space.snapshot({"w": weights(version, **options)}, version=version, delta=True)


def connect(lab, space, route="stream"):
    return lab.keep(spaces.connect(space.address, space.token, routes=[route], timeout=20))


@pytest.fixture
def pulled(lab, space):
    """A reader, its target and its report, at version 1."""
    publish(space, 1)
    reader, target = connect(lab, space), {"w": torch.empty(SHAPE, dtype=torch.bfloat16)}
    return reader, target, reader.pull(target)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("route", ["stream", "grpc"])
def test_each_step_moves_a_twentieth_or_less(lab, space, route, device):
    reader, report = connect(lab, space, route), None
    target, told = {"w": torch.empty(SHAPE, dtype=torch.bfloat16, device=device)}, []
    for version in range(1, 4):
        publish(space, version)
        served = space.metrics()["bytes_served"]
        report = reader.pull(target, newer_than=report, progress=lambda *n: told.append(n))
        assert report.version == version and same(target["w"], weights(version))
        assert (report.bytes_by_route, told[-1]) == ({route: NBYTES}, (NBYTES, NBYTES))
        assert report.wire_bytes == NBYTES if version == 1 else 0 < report.wire_bytes < NBYTES / 20
        total = served + report.wire_bytes
        assert eventually(lambda: space.metrics()["bytes_served"] == total)  # noqa: B023
        assert reader.stats() == {route: {0: total}}


def test_a_reader_catches_up_over_many_versions(lab, space):
    """Each version changes one element of its own, so the bytes tell how many were sent."""
    tensor, reader, held = torch.zeros(2000, dtype=torch.int16), connect(lab, space), []
    for version in range(1, 150):
        tensor[version] = 1
        space.snapshot({"w": tensor}, version=version, delta=True)
        for behind in (1, 2, 4, 9, 24, 70) if version > 70 else ():
            values, report = held[-behind]
            report = reader.pull(target := {"w": values.clone()}, newer_than=report)
            assert torch.equal(target["w"], tensor)
            sent = (report.wire_bytes - deltas.HEADER_BYTES) / 3
            assert report.wire_bytes > 4000 if behind == 70 else behind <= sent <= 4 * behind - 3
        held.append((values := tensor.clone(), reader.pull({"w": values})))


def test_an_exact_version_and_an_old_snapshot_get_deltas_too(space, pulled):
    reader, target, report = pulled
    for version in 2, 3:
        space.snapshot({"w": weights(version)}, version=version, keep=2, delta=True)
    report = reader.pull(target, version=2, newer_than=report)
    assert same(target["w"], weights(2)) and report.wire_bytes < NBYTES / 20


@pytest.mark.parametrize("dtype", sorted(ITEMSIZE.keys() - {VALUE}))
def test_every_dtype_is_compared_by_its_bits(lab, space, dtype):
    options = {"shape": (70, 300), "dtype": torch_dtype(dtype)}
    reader, report, target = connect(lab, space), None, {"w": weights(0, **options)}
    for version in 1, 2:
        publish(space, version, **options)
        report = reader.pull(target, newer_than=report)
    assert same(target["w"], weights(2, **options)) and report.wire_bytes < target["w"].nbytes / 10


def test_nan_is_unchanged_and_negative_zero_is_a_change(lab, space):
    state = {
        "w": torch.zeros(10_000),
        "n": torch.full((10_000,), torch.nan),
        "s": torch.tensor(1.0),
    }
    state |= {"empty": torch.empty(0, 3), "step": 1}
    reader, target = connect(lab, space), {k: v * 1 for k, v in state.items()}
    space.snapshot(state, delta=True)
    report = reader.pull(target)
    state["w"][7], state["s"], state["step"] = -0.0, torch.tensor(2.0), 2
    state["n"].view(torch.int32)[9] += 1
    space.snapshot(state, delta=True)
    assert reader.pull(target, newer_than=report).wire_bytes < 100
    assert target["step"] == 2 and all(same(target[name], state[name]) for name in "wns")


def test_a_changed_target_is_repaired_where_it_was_changed(space, pulled):
    reader, target, report = pulled
    target["w"].view(torch.int16)[3, 3] += 2
    publish(space, 2)
    report = reader.pull(target, newer_than=report)
    assert same(target["w"], weights(2)) and NBYTES / 20 < report.wire_bytes < 0.6 * NBYTES


@pytest.mark.parametrize("lie", [{"version": 0}, {"version": 2}, {"run_id": "another"}, None])
def test_a_wrong_report_or_target_costs_only_bytes(space, pulled, lie):
    reader, target, report = pulled
    publish(space, 2)
    publish(space, 3)
    if lie is None:
        target["w"] = torch.zeros_like(target["w"])
    report = reader.pull(target, newer_than=replace(report, **lie or {}))
    assert same(target["w"], weights(3)) and NBYTES <= report.wire_bytes < 1.1 * NBYTES


def test_a_dense_change_is_sent_whole_and_the_next_one_is_not(space, pulled):
    reader, target, report = pulled
    dense = ~weights(1).view(torch.int16)
    for most in NBYTES + 100, 100:
        space.snapshot({"w": dense.view(torch.bfloat16)}, delta=True)
        report = reader.pull(target, newer_than=report)
        assert same(target["w"], dense) and most - 100 <= report.wire_bytes < most


def test_what_has_no_delta_comes_whole_beside_what_has(lab, space, pulled):
    reader, target, report = pulled
    state = {"w": weights(2), "new": weights(0, (50, 50)), "cast": torch.rand(40).bfloat16()}
    space.snapshot(state, version=2, delta=True)
    with space.update(2 + 1):
        space.register("live", torch.ones(100))
    space.snapshot(state, delta=True)
    target |= {
        "new": torch.empty_like(state["new"]),
        "cast": torch.empty(40),
        "live": torch.empty(100),
    }
    report = reader.pull(target, newer_than=report, cast=True)
    assert report.version == 3 and report.wire_bytes < NBYTES / 20 and target["live"].sum() == 100
    assert same(target["w"], state["w"]) and same(target["new"], state["new"])
    assert torch.equal(target["cast"], state["cast"].float())


@pytest.mark.parametrize("route", ["mapped", "direct"])
def test_routes_within_a_host_copy_everything(lab, space, route):
    publish(space, 1)
    reader, target = connect(lab, space, route), {"w": weights(0)}
    report = reader.pull(target)
    publish(space, 2)
    assert reader.pull(target, newer_than=report).wire_bytes == NBYTES


def test_deltas_can_be_turned_on_and_off_beside_kept_versions(lab, space):
    reader, target = connect(lab, space), {"w": weights(0)}
    for version, delta in (1, False), (2, True), (3, False):
        space.snapshot({"w": weights(version)}, version=version, keep=3, delta=delta)
    report = reader.pull(target, version=1)
    for _ in range(2):
        report = reader.pull(target, version=2, newer_than=report)
        assert same(target["w"], weights(2)) and report.wire_bytes < NBYTES / 20
    assert report.wire_bytes < 100


def test_a_piece_that_is_moved_out_of_a_mostly_unused_buffer_keeps_its_deltas(lab, space):
    reader, target, report = connect(lab, space), {"w": weights(0, (300, 300))}, None
    for version in 1, 2:
        space.snapshot({"w": weights(version, (300, 300)), "big": weights(0)}, delta=True)
        space.unregister("big")
        report = reader.pull(target, newer_than=report)
    assert same(target["w"], weights(2, (300, 300))) and report.wire_bytes < target["w"].nbytes / 20


def test_a_plain_snapshot_in_between_breaks_the_chain(space, pulled):
    reader, target, report = pulled
    space.snapshot({"w": weights(2)}, version=2)
    publish(space, 3)
    assert reader.pull(target, newer_than=report).wire_bytes >= NBYTES
    assert same(target["w"], weights(3))


@pytest.fixture(scope="module")
def sharded(module_lab):
    """Three ranks that each hold some columns, and a reader."""
    job = module_lab.job(3, token="t")
    job.run(lambda me: setattr(changes, "_CHUNK_ELEMENTS", 4096))
    reader = spaces.connect(job[0].run(lambda me: me.space.address), "t", routes=["stream"])
    return job, module_lab.keep(reader)


def _publish_columns(me, step):
    whole, first = weights(step, (20, 30, 99)), 33 * me.rank
    shard = BoxShard((20, 30, 99), Box((0, 0, first), (20, 30, 33)), whole[..., first : first + 33])
    me.space.snapshot({"w": shard}, version=me.space.version + 1, delta=True)
    return me.space.version


def _slices(size):
    return st.builds(
        slice, st.integers(0, size // 4), st.integers(size // 2, size), st.integers(1, 3)
    )


@settings(max_examples=25)
@given(st.tuples(*map(_slices, (20, 30, 99))), st.permutations([0, 1, 2]), st.booleans())
def test_any_slice_goes_into_any_layout(sharded, key, order, gaps):
    job, reader = sharded
    version = job.run(_publish_columns, 0)[0]
    view = reader.get_tensor("w")[key].permute(*order)
    room = torch.zeros(*view.shape, 1 + gaps, dtype=torch.bfloat16)
    target, mapping = {"part": room[..., 0]}, {"part": view}
    report = reader.pull(target, mapping=mapping, version=version)
    job.run(_publish_columns, 1)
    job.run(_publish_columns, 2)
    report = reader.pull(target, mapping=mapping, newer_than=report)
    assert same(target["part"], weights(2, (20, 30, 99))[key].permute(order))
    assert report.wire_bytes < 100 + target["part"].nbytes / 4
    assert not room[..., 1:].view(torch.int16).any()


@needs_gpu
def test_a_group_takes_deltas_for_its_shards_through_copy_threads(lab, space):
    def join(me, address, token):
        me.reader, me.report = spaces.connect(address, token, routes=["stream"]), None
        me.local = torch.empty(2000, 1500, dtype=torch.bfloat16, device="cuda").T

    def pull(me):
        target = {"w": BoxShard(SHAPE, Box((0, 2000 * me.rank), (1500, 2000)), me.local)}
        me.report = me.reader.pull(target, newer_than=me.report, group=dist.group.WORLD)
        assert same(me.local, weights(me.report.version).chunk(2, 1)[me.rank])
        return me.report.wire_bytes

    (engine := lab.group(2)).run(join, space.address, space.token)
    for version in 1, 2:
        publish(space, version)
        moved = engine.run(pull)
    assert sum(moved) < NBYTES / 20


def test_an_interrupted_delta_is_completed_by_a_later_version(space, pulled):
    reader, target, report = pulled
    publish(space, 2)

    def interrupt(_):
        if not same(target["w"], weights(1)):
            raise KeyboardInterrupt

    with after_each_step(interrupt), pytest.raises(KeyboardInterrupt):
        reader.pull(target, newer_than=report)
    publish(space, 3)
    assert reader.pull(target, newer_than=report).wire_bytes < NBYTES / 10
    assert same(target["w"], weights(3))


def test_readers_at_their_own_pace_and_a_restart(lab):
    def train(me):
        def loop():
            tensor = torch.zeros(1 << 20, dtype=torch.int32)
            for version in range(1, 1 << 20):
                tensor[version % 97 :: 97] = version
                me.space.snapshot({"w": tensor}, version=version, delta=True)
                threading.Event().wait(0.01)

        threading.Thread(target=loop, daemon=True).start()
        return me.space.address

    (trainer,) = lab.job(1, token="t")
    address, target, report = (
        trainer.run(train),
        {"w": torch.empty(1 << 20, dtype=torch.int32)},
        None,
    )
    reader, moved = lab.keep(spaces.connect(address, "t", routes=["stream"])), []
    for turn in range(40):
        if turn == 20:
            trainer.kill()
            lab.open(Job([lab.process()]), token="t", port=int(address.split(":")[1])).run(train)
        report = reader.pull(target, newer_than=report)
        last = report.version - (report.version - torch.arange(1 << 20)) % 97
        assert torch.equal(target["w"], last.clamp(min=0).int())
        moved.append(report.wire_bytes / target["w"].nbytes)
        threading.Event().wait(0.01 * (turn % 7))
    assert moved[20] >= 1 and min(moved[:20]) < 0.1 and min(moved[21:]) < 0.1


def test_a_version_is_compared_once_and_not_by_the_training_thread(lab, space):
    tied, threads = weights(1, (100, 100)), []
    with inject("changes.comparing", lambda: threads.append(threading.current_thread().name)):
        space.snapshot({"a": tied, "b": tied}, delta=True)
        readers = [(connect(lab, space), {"a": tied * 1, "b": tied * 1}) for _ in range(3)]
        reports = [reader.pull(target) for reader, target in readers]
        space.snapshot({"a": tied, "b": tied}, delta=True)
        assert eventually(lambda: threads)
        for (reader, target), report in zip(readers, reports):
            assert reader.pull(target, newer_than=report).wire_bytes < 100
    assert threads == ["spaces-delta"]


def test_slow_comparisons_delay_no_snapshot_and_hold_bounded_memory(space, pulled, monkeypatch):
    reader, target, report = pulled
    monkeypatch.setattr(changes, "_BACKLOG_BYTES", 0)
    go_on, table, storages = threading.Event(), rank_of(space).store.table, []
    with inject("changes.comparing", go_on.wait):
        for version in range(2, 10):
            publish(space, version)
            storages.append(
                torch.multiprocessing.reductions.StorageWeakRef(table.pieces("w")[0].storage)
            )
        # The one that is being compared, and the newest with the two before it.
        assert eventually(lambda: sum(not storage.expired() for storage in storages) <= 4)
        go_on.set()
    assert eventually(lambda: sum(not storage.expired() for storage in storages) == 1)
    reader.pull(target, newer_than=report)
    assert same(target["w"], weights(9))


@given(st.sets(st.integers(0, 99_999), max_size=300))
def test_gaps_of_any_length_survive_the_coding(positions):
    positions, elements = np.array(sorted(positions), np.int64), np.zeros(100_000, np.uint16)
    data = deltas.encode(positions, np.ones(len(positions), np.uint16), 7)
    header = deltas.Header.of(data, len(elements))
    assert (len(data), header.checksum) == (deltas.HEADER_BYTES + header.body_bytes(2), 7)
    header.apply(data[deltas.HEADER_BYTES :], elements)
    assert elements.nonzero()[0].tolist() == positions.tolist()
    if len(positions):
        with pytest.raises(ProtocolError):
            header.apply(data[deltas.HEADER_BYTES :], elements[: positions[-1]])


def test_delta_is_true_or_false(space):
    with pytest.raises(spaces.ArgumentError, match="delta"):
        space.snapshot({"w": torch.ones(1)}, delta="no")
