"""`Reader.pin`: one version for the length of a block, whatever the trainer or the caller does."""

import threading
import time
import weakref
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import spaces
from spaces.pulling import pinned as pinned_module
from spaces_core.faults import inject
from tests import interrupts
from tests.data import arange
from tests.events import eventually
from tests.ports import free_port

NAMES = ["a", "b", "c", "d", "e", "f"]
TTL = 0.6


def _publish(me, kind):
    me.kind, me.log = kind, ""
    me.tensors = {name: torch.zeros(4, 3) for name in NAMES}
    if kind == "live":
        me.space.register_state_dict({"model": me.tensors})
    else:
        _snapshot(me, 0)
    return me.space.address


def _snapshot(me, version):
    state = {"model": me.tensors | {"log": "x" * 100 * version}}
    me.space.snapshot(state, version=version)


def step(me):
    version = int(me.tensors["a"][0, 0]) + 1
    if me.kind == "snapshot":
        torch._foreach_add_(list(me.tensors.values()), 1)
        return _snapshot(me, version)
    with me.space.update():
        torch._foreach_add_(list(me.tensors.values()), 1)
    return None


def start_step(trainer):
    """Returns once the trainer's update waits for a pin."""

    def start(me):
        is_held = threading.Event()
        with inject("update.held", is_held.set):
            me.stepping = threading.Thread(target=step, args=(me,), daemon=True)
            me.stepping.start()
            is_held.wait()

    trainer.run(start)


def is_pinned(trainer):
    return trainer.run(lambda me: bool(spaces.space.rank_of(me.space).store.versions.pinned_by()))


def threads():
    return [thread.name for thread in threading.enumerate() if thread.name == "spaces-pin"]


@pytest.fixture(autouse=True)
def one_tensor_at_a_time(monkeypatch):
    monkeypatch.setattr(pinned_module, "BATCH_BYTES", 1)


@pytest.fixture
def connect(lab):
    def connect(kind="live", timeout=20, **options):
        (trainer,) = lab.job(1, token="t", **options)
        return trainer, lab.keep(spaces.connect(trainer.run(_publish, kind), "t", timeout=timeout))

    return connect


def test_reads_names_views_and_plain_values_of_sharded_tensors(lab):
    def publish(me):
        me.rows = arange(4, 6)[2 * me.rank : 2 * me.rank + 2].clone()
        me.space.register_shard("model.w", (4, 6), (2 * me.rank, 0), (2, 6), me.rows)
        me.space.register_state_dict({"model.step": 7, "model.no": torch.empty(0, 2), "other": 1})
        return me.space.address

    reader = lab.keep(spaces.connect(lab.job(2, token="t").run(publish)[0], "t"))
    view = reader.get_tensor("model.w")
    with reader.pin("model.") as pinned:
        assert (pinned.version, pinned.names()) == (0, ["no", "step", "w"])
        assert pinned.run_id == reader.pull({"other": 0}).run_id
        assert pinned.read("step") == pinned.read(reader.get_tensor("model.step")) == 7
        assert torch.equal(pinned.read(view[1:, ::2].T), arange(4, 6)[1:, ::2].T)
        out = torch.zeros(6, 4).T
        assert pinned.read("w", out=out) is out
        assert torch.equal(out, arange(4, 6))
        found = dict(pinned.items())
        assert list(found) == ["no", "w"]
        assert torch.equal(found["w"], arange(4, 6))
        assert [name for name, _ in pinned.items(["w"])] == ["w"]
        with pytest.raises(spaces.TensorNotFoundError, match="do not have the prefix 'model.'"):
            pinned.read("model.w")
        with pytest.raises(spaces.TensorNotFoundError, match="'other' is not pinned"):
            pinned.read(reader.get_tensor("other"))
        with pytest.raises(spaces.TensorNotFoundError, match=r"names\(\)\.$"):
            pinned.read("v")
        with pytest.raises(spaces.DtypeError, match="float64"):
            pinned.read("w", out=torch.zeros(4, 6, dtype=torch.float64))
        with pytest.raises(spaces.LayoutError, match="shape"):
            pinned.read("w", out=torch.zeros(4, 5))
    with reader.pin(views={"row": view[3]}) as pinned:
        assert pinned.names() == ["row"]
        assert torch.equal(pinned.read("row"), arange(4, 6)[3])
    with pytest.raises(spaces.TensorNotFoundError, match="'nothing.\\*'"):
        reader.pin("nothing.", timeout=0.1).__enter__()


def test_nothing_can_be_read_after_the_block(connect):
    trainer, reader = connect()
    with reader.pin("model.") as pinned:
        started, unstarted = pinned.items(), pinned.items()
        _, kept = next(started)
    assert not is_pinned(trainer)
    trainer.run(step)
    assert (pinned.version, kept.max()) == (0, 0)
    for call in pinned.names, pinned.items, partial(pinned.read, "a"):
        with pytest.raises(spaces.ClosedError, match="inside the `with` block"):
            call()
    for items in started, unstarted:
        with pytest.raises(spaces.ClosedError, match="inside the `with` block"):
            next(items)
    assert eventually(lambda: not threads())


def test_items_keeps_few_tensors_and_stops_with_its_loop(connect):
    trainer, reader = connect()
    made = []
    with reader.pin("model.") as pinned:
        with inject("read.attempt", lambda attempt: made.append(weakref.ref(attempt.tensors[0]))):
            for name, _ in pinned.items():
                ahead = NAMES.index(name) + 2
                assert eventually(lambda: len(made) == ahead)  # noqa: B023
                if name == "c":
                    break
            assert len(made) == 4
            assert eventually(lambda: sum(tensor() is not None for tensor in made) <= 2)
        assert len(dict(pinned.items())) == len(NAMES)
    assert not is_pinned(trainer)


@pytest.mark.parametrize("kind", ["live", "snapshot"])
def test_a_consumer_that_is_slower_than_the_ttl_gets_one_version(connect, monkeypatch, kind):
    monkeypatch.setenv("SPACES_LEASE", str(TTL))
    trainer, reader = connect(kind)
    with reader.pin("model.") as pinned:
        items = pinned.items()
        next(items)
        if kind == "live":
            start_step(trainer)
        else:
            trainer.run(lambda me: [step(me) for _ in range(3)])
        time.sleep(2 * TTL)
        assert [tensor.max() for _, tensor in items] == [0] * (len(NAMES) - 1)
        assert kind == "live" or pinned.read("log") == ""
    with reader.pin("model.", newer_than=pinned) as later:
        assert later.version == later.read("f").min() == (1 if kind == "live" else 3)
    assert reader.wait(newer_than=later, timeout=0) is None


def test_pulls_its_version_while_the_next_update_waits(connect):
    trainer, reader = connect()
    target = {"a": torch.ones(4, 3), "sum": torch.ones(3, dtype=torch.float64)}
    mapping = {"sum": spaces.apply(partial(torch.sum, dim=0), reader.get_tensor("model.b"))}
    with reader.pin("model.") as pinned:
        start_step(trainer)
        report = pinned.pull(target, mapping, cast=True)
        assert (report.version, report.run_id) == (0, pinned.run_id)
        assert target["a"].max() == target["sum"].max() == 0
    assert reader.pull(target, "model.", mapping, cast=True, newer_than=report).version == 1
    with pytest.raises(spaces.ClosedError):
        pinned.pull(target, mapping)
    # Only a report vouches for what the target holds.
    with pytest.raises(spaces.ArgumentError, match="report of a pull"):
        reader.pull(target, "model.", mapping, newer_than=pinned)


def test_waits_for_no_name_that_it_does_not_have(connect):
    _, reader = connect(timeout=1000)
    with reader.pin("model.") as pinned:
        with pytest.raises(spaces.TensorNotFoundError, match="'a' is not pinned.*with the prefix"):
            pinned.pull({"x": torch.empty(4, 3)}, {"x": "a"})
        with pytest.raises(spaces.TensorNotFoundError, match="'a' is not pinned"):
            pinned.read(reader.get_tensor("a"))
        pinned.pull(everything := {})
        assert list(everything) == NAMES


def test_a_call_that_waits_behind_the_readers_own_pin_says_so(connect):
    trainer, reader = connect()
    with reader.pin("model.") as pinned:
        start_step(trainer)
        with pytest.raises(spaces.VersionConflictError, match="This reader has version 0 pinned"):
            reader.pin("model.", timeout=0.2).__enter__()
        with pytest.raises(spaces.VersionConflictError, match="This reader has version 0 pinned"):
            reader.pull({"a": torch.empty(4, 3)}, "model.", min_version=1, timeout=0.2)
        assert pinned.read("a").max() == 0


def test_the_ranks_of_a_sharded_target_never_pull_from_pins_of_different_versions(lab):
    (trainer,) = lab.job(1, token="t")
    address, ranks = trainer.run(_publish, "snapshot"), lab.group(2)

    def pin(me):
        me.reader, me.stack = spaces.connect(address, "t"), ExitStack()
        me.pinned = me.stack.enter_context(me.reader.pin("model."))

    def pull(me):
        whole = torch.full((4, 3), -1.0)
        target = {"a": distribute_tensor(whole, init_device_mesh("cpu", (2,)), [Shard(0)])}
        with me.stack:
            with pytest.raises(spaces.VersionConflictError, match=r"\[0, 1\].*pin\(group=\)"):
                me.pinned.pull(target)
            assert target["a"].to_local().max() == -1
            assert me.pinned.pull(target, group=False).version == me.rank
        with me.reader.pin("model.", group=dist.group.WORLD) as pinned:
            pinned.pull(target)
        return target["a"].full_tensor().unique().tolist()

    ranks[0].run(pin)
    trainer.run(step)
    ranks[1].run(pin)
    assert list(ranks.run(pull)) == [[1], [1]]


def test_a_block_that_reads_nothing_lets_the_trainer_go_at_the_timeout(connect, monkeypatch):
    # A pin that was only left to run out would be broken by max_hold, which is another error.
    monkeypatch.setenv("SPACES_LEASE", "60")
    trainer, reader = connect(timeout=1, max_hold=30)
    with reader.pin("model.") as pinned:
        trainer.run(step)
        with pytest.raises(spaces.VersionGoneError, match="nothing was read for 1 s"):
            pinned.read("a")


def test_a_rank_that_steps_inside_its_own_block_does_not_hang(lab, monkeypatch):
    monkeypatch.setenv("SPACES_LEASE", str(TTL))
    space, _ = lab.space(1, timeout=1000)
    space.register("w", tensor := torch.zeros(2))
    with space.pin() as pinned:
        with space.update():
            tensor.add_(1)
        with pytest.raises(spaces.VersionGoneError, match="End the block first"):
            pinned.read("w")


def test_max_hold_ends_the_pin_with_an_error(connect):
    trainer, reader = connect(max_hold=0.05)
    with reader.pin("model.") as pinned:
        trainer.run(step)
        with pytest.raises(spaces.VersionConflictError):
            dict(pinned.items())


def test_a_trainer_that_dies_ends_the_loop_with_an_error(connect):
    trainer, reader = connect(timeout=1)
    with reader.pin("model.") as pinned:
        items = pinned.items()
        next(items)
        trainer.kill()
        with pytest.raises(spaces.PeerUnavailableError):
            list(items)


def test_a_reader_that_closes_inside_the_block_ends_the_loop_with_an_error(connect):
    _, reader = connect()
    with reader.pin("model.") as pinned:
        items = pinned.items()
        next(items)
        reader.close()
        with pytest.raises(spaces.ClosedError):
            list(items)
    assert eventually(lambda: not threads())


def test_a_trainer_that_restarts_gives_no_tensor_of_its_new_run(connect, lab):
    port = free_port()
    trainer, reader = connect(port=port)
    with reader.pin("model.") as pinned:
        trainer.kill()
        lab.job(1, token="t", port=port).run(_publish, "live")
        with pytest.raises(spaces.VersionGoneError):
            pinned.read("a")
    with reader.pin("model.", newer_than=pinned) as later:
        assert (later.version, later.run_id != pinned.run_id) == (0, True)


def test_the_names_of_a_dead_rank_are_not_left_out_unnoticed(lab):
    job = lab.job(2, token="t")
    job.run(lambda me: me.space.register(f"stage{me.rank}", torch.zeros(2)))
    address = job[0].run(lambda me: me.space.address)
    early = lab.keep(spaces.connect(address, "t"))
    assert early.names() == ["stage0", "stage1"]
    job[1].kill()
    late = lab.keep(spaces.connect(address, "t"))
    for reader in early, late:
        with pytest.raises(spaces.PeerUnavailableError, match="[Rr]ank 1"):
            reader.pin().__enter__()
    with late.pin(views={"own": late.get_tensor("stage0")}) as pinned:
        assert pinned.read("own").tolist() == [0, 0]


def test_lists_the_names_of_the_version_that_it_waited_for(connect):
    trainer, reader = connect("snapshot")

    def grow(me):
        me.tensors["g"] = torch.zeros(1)
        step(me)

    grown = []
    with inject("read.behind", lambda: grown or grown.append(trainer.run(grow))):  # noqa: SIM117
        with reader.pin("model.", version=1) as pinned:
            assert pinned.names() == [*NAMES, "g", "log"]
            assert (pinned.read("g"), pinned.read("log")) == (1, "x" * 100)
    with pytest.raises(spaces.VersionGoneError):
        reader.pin("model.", version=0).__enter__()


def test_a_group_pins_one_version_while_the_trainer_runs(lab):
    (trainer,) = lab.job(1, token="t")
    address = trainer.run(_publish, "live")

    def train(me):
        while True:
            step(me)
            time.sleep(0.001)

    def follow(me):
        seen = []
        with spaces.connect(address, "t") as reader:
            for _ in range(5):
                with reader.pin("model.", group=dist.group.WORLD) as pinned:
                    assert {int(tensor.max()) for _, tensor in pinned.items()} == {pinned.version}
                    seen.append(pinned.version)
            with pytest.raises(spaces.TensorNotFoundError):
                prefix = "nothing." if me.rank else "model."
                reader.pin(prefix, group=dist.group.WORLD, timeout=20 - 19.8 * me.rank).__enter__()
        return seen

    trainer.start(train)
    first, second = lab.group(2).run(follow)
    assert first == second


@pytest.mark.slow
def test_an_interrupt_at_any_point_leaves_no_pin(space):
    space.register_state_dict({"a": arange(2), "b": arange(3)})
    store = spaces.space.rank_of(space).store

    def read():
        with space.pin() as pinned:
            dict(pinned.items())

    for place in interrupts.everywhere(read):
        assert not store.versions.pinned_by(), place
    assert eventually(lambda: not threads())


def test_numpy_takes_the_values_of_a_view(space):
    half = torch.ones(2, dtype=torch.bfloat16)
    space.register_state_dict({"w": arange(2, 3), "half": half, "sizes": [1, 2]})
    view = space.get_tensor("w")
    assert np.array_equal(np.asarray(view.T), arange(2, 3).T.numpy())
    assert np.asarray(view[1, 2], dtype=np.int8) == np.int8(5)
    assert np.mean(view) == 2.5
    with pytest.raises(spaces.ArgumentError, match=r"call its local_copy\(\)"):
        torch.as_tensor(view)
    assert np.asarray(space.get_tensor("sizes")).tolist() == [1, 2]
    with pytest.raises(spaces.DtypeError, match=r"'half' is torch.bfloat16.*local_copy\(dtype="):
        np.asarray(space.get_tensor("half"))
