"""A load leaves nothing out and overwrites nothing without saying so, whatever else goes on."""

import collections
import os
import resource
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn

import spaces
from spaces_core import faults
from tests import interrupts
from tests.data import arange

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is", "ignore:Detected an existing"
)
by_either = pytest.mark.parametrize(
    "save", [spaces.save, lambda state, path: dcp.save(state, checkpoint_id=path, no_dist=True)]
)


class Loader:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def load_quietly(state, path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        spaces.load(state, path)


@by_either
@pytest.mark.parametrize(
    ("fresh", "saved"),
    [
        (
            lambda: {"epoch": 0, "offsets": {"a": 0}},
            {"epoch": 2, "offsets": {"a": 5, "b": 7}, "shard": 9},
        ),
        (lambda: {"n": 0}, {"n": 1, "new": {"deep": [arange(2), {"x": 1}]}}),
        (lambda: {"l": [torch.zeros(2)]}, {"l": [arange(2), arange(3), 4]}),
        (lambda: {"l": [{"a": 0}]}, {"l": [{"a": 1, "b": 2}, {"a": 3}]}),
        (lambda: {"l": [torch.zeros(2), {"a": 0}, torch.zeros(1)]}, {"l": [arange(2)]}),
        (lambda: {"l": [torch.zeros(2)]}, {"l": []}),
        (lambda: {"l": [{"a": 0}]}, {"l": [None]}),
        (lambda: {"l": [{"a": 0}, {}]}, {"l": [{"a": 1}, {}]}),
        (lambda: {"l": [{"a": 0}, {"b": {}}]}, {"l": [{"a": 1}, {"b": {}}]}),
        (lambda: {"at": {0: 0}}, {"at": {0: 5, 1: 6}}),
    ],
)
def test_an_object_gets_all_that_was_saved_under_its_key(tmp_path, save, fresh, saved):
    save({"loader": Loader(saved), "loader2": 1, "other": {"x": 1}}, tmp_path)
    load_quietly({"loader": (loader := Loader(fresh()))}, tmp_path)
    assert repr(loader.state) == repr(saved)


def test_a_list_keeps_the_items_that_save_no_key(tmp_path):
    spaces.save(Loader([nn.Linear(1, 1), nn.ReLU()]), tmp_path)
    load_quietly(fresh := Loader([nn.Linear(1, 1), nn.ReLU()]), tmp_path)
    assert list(map(type, fresh.state)) == [nn.Linear, nn.ReLU]


def test_a_fresh_scheduler_may_have_one_tensor_for_rates_that_differ_later(tmp_path):
    def after(steps):
        model, kinds = nn.Linear(1, 1), torch.optim.lr_scheduler
        optimizer = torch.optim.SGD(model.parameters(), lr=torch.tensor(1.0))
        phases = [kinds.LinearLR(optimizer), kinds.ExponentialLR(optimizer, 0.5)]
        scheduler = kinds.SequentialLR(optimizer, phases, [2])
        for _ in range(steps):
            optimizer.step()
            scheduler.step()
        return {"model": model, "optim": optimizer, "scheduler": scheduler}

    spaces.save(saved := after(4), tmp_path)
    load_quietly(fresh := after(0), tmp_path)
    assert fresh["scheduler"].state_dict() == saved["scheduler"].state_dict()
    assert fresh["scheduler"].get_last_lr() == [0.25]


def test_an_object_that_keeps_such_numbers_tied_is_refused(tmp_path):
    class Tied:
        number = torch.zeros(())

        def state_dict(self):
            return {"a": self.number, "b": self.number}

        def load_state_dict(self, state):
            for value in state.values():
                self.number.copy_(value)

    spaces.save({"o": {"a": torch.tensor(1.0), "b": torch.tensor(2.0)}}, tmp_path)
    with pytest.raises(spaces.LayoutError, match="'o.a' and 'o.b' were saved with different"):
        spaces.load({"o": Tied()}, tmp_path)


class WithExtra(nn.Module, Loader):
    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


def test_so_do_a_root_a_nested_object_and_extra_state(tmp_path):
    def make(state):
        module = WithExtra()
        module.state = dict(state)
        return Loader({"inner": Loader(dict(state)), "module": module, **state})

    spaces.save(make(saved := {"a": 1, 7: {"b": 2}, "empty": {}}), tmp_path)
    load_quietly(root := make({"a": 0}), tmp_path)
    assert root.state.pop("inner").state == root.state.pop("module").state == root.state == saved


def test_an_object_may_clear_the_containers_that_it_gave_out(tmp_path):
    class Clearing(Loader):
        def load_state_dict(self, state):
            for key, own in self.state.items():
                own.clear()
                own.update(state[key])

    saved = {"some": {"a": 1, "b": 2}, "none": collections.Counter(c=3)}
    spaces.save(Clearing(saved), tmp_path)
    load_quietly(fresh := Clearing({"some": {"a": 0}, "none": collections.Counter()}), tmp_path)
    assert fresh.state == saved


def test_or_reset_their_values(tmp_path):
    class Resetting(Loader):
        def load_state_dict(self, state):
            self.state["n"] = 0
            self.state.update(state)

    spaces.save(Loader({"n": 3}), tmp_path)
    load_quietly(fresh := Resetting({"n": 0}), tmp_path)
    assert fresh.state == {"n": 3}


def test_an_object_still_shares_its_containers_with_the_training_loop(tmp_path):
    spaces.save(Loader({"step": 4, "seen": {"a": 1}, "best": {"loss": 2}}), tmp_path)
    progress = {"step": 0, "seen": (seen := {"a": 0}), "best": (best := {})}
    load_quietly(fresh := Loader(progress), tmp_path)
    assert fresh.state is progress and progress["seen"] is seen and progress["best"] is best
    assert progress == {"step": 4, "seen": {"a": 1}, "best": {"loss": 2}}


def test_an_object_that_consumes_its_state_is_loaded_once(tmp_path):
    class Skipping(Loader):
        def state_dict(self):
            return {"n": self.state}

        def load_state_dict(self, state):
            self.state += state.pop("n")

    spaces.save(Skipping(3), tmp_path)
    load_quietly(fresh := Skipping(0), tmp_path)
    assert fresh.state == 3


def test_an_object_decides_which_new_keys_it_keeps(tmp_path):
    class OwnRank(Loader):
        def load_state_dict(self, state):
            self.state["at"][0] = state["at"][0]

    spaces.save(Loader({"at": {0: 5, 1: 6}}), tmp_path)
    load_quietly(fresh := OwnRank({"at": {0: 0}}), tmp_path)
    assert fresh.state == {"at": {0: 5}}


def test_a_key_that_was_not_saved_is_still_an_error(tmp_path):
    spaces.save({"loader": Loader({"a": 1})}, tmp_path)
    with pytest.raises(spaces.TensorNotFoundError, match="'loader.b'"):
        spaces.load({"loader": Loader({"a": 0, "b": 0})}, tmp_path)


def test_a_stage_that_refuses_the_other_stages_keys_gets_its_own(tmp_path):
    class Wrapper(Loader):
        def state_dict(self):
            return self.state.state_dict()

        def load_state_dict(self, state):
            self.state.load_state_dict(state)

    spaces.save({"model": (whole := nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))}, tmp_path)
    state = {"model": Wrapper(stage := nn.Sequential(nn.Linear(2, 2)))}
    with pytest.raises(spaces.LayoutError, match="refused 'model.1.weight', 'model.1.bias'"):
        spaces.load(state, tmp_path)
    spaces.load(state, tmp_path, strict=False)
    assert torch.equal(stage[0].weight, whole[0].weight)


def test_a_sharded_object_gets_new_values_but_no_whole_tensors(ranks, tmp_path):
    def run(me):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard, distribute_tensor

        w = distribute_tensor(arange(4), init_device_mesh("cpu", (4,)), [Shard(0)])
        spaces.save(Loader({"model": {"0": w, "1": w + 1}, "data": {"a": 1, "b": 2}}), tmp_path)
        fresh = Loader({"model": {"0": w}, "data": {"a": 0}})
        with pytest.raises(spaces.LayoutError, match="holds 'model.1'"):
            spaces.load(fresh, tmp_path)
        spaces.load(fresh, tmp_path, strict=False)
        return list(fresh.state["model"]), fresh.state["data"]

    assert ranks.run(run) == [(["0"], {"a": 1, "b": 2})] * 4


def test_what_a_module_or_a_list_has_no_place_for_is_named(tmp_path):
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    spaces.save({"model": model, "l": [arange(1), arange(2)], "rng": {0: 5, 1: 6}}, tmp_path)
    state, listed = (
        {"model": model[:1], "l": [arange(1)]},
        "'model.1.weight', 'model.1.bias', 'l.1'",
    )
    with pytest.raises(spaces.LayoutError, match=listed):
        spaces.load(state, tmp_path)
    with pytest.warns(UserWarning, match=listed) as caught:
        spaces.load(state, tmp_path, allow_missing=True)
    assert caught[0].filename == __file__
    load_quietly(subset := {"model": model, "rng": {1: 0}}, tmp_path)
    assert subset["rng"] == {1: 6}


def test_so_is_the_state_of_a_parameter_that_the_optimizer_lacks(tmp_path):
    optimizer = torch.optim.SGD((model := nn.Linear(1, 1)).parameters(), momentum=0.9)
    model(torch.ones(1)).backward()
    optimizer.step()
    spaces.save({"model": model, "optim": optimizer}, tmp_path)
    spaces.Checkpoints(tmp_path / "run").save({"model": model, "optim": optimizer}, 1)
    state = {"model": model, "optim": torch.optim.SGD([model.weight])}
    with pytest.raises(spaces.LayoutError, match="holds 'optim.state.bias.momentum_buffer', for"):
        spaces.load(state, tmp_path)
    with pytest.raises(spaces.LayoutError, match="holds 'optim.state.bias.momentum_buffer', for"):
        spaces.Checkpoints(tmp_path / "run").restore(state)
    model.bias.requires_grad = False
    load_quietly(state, tmp_path)


def test_only_an_optimizer_of_the_same_class_is_loaded(tmp_path):
    model = nn.Linear(1, 1)
    spaces.save({"model": model, "optim": torch.optim.AdamW(model.parameters())}, tmp_path)
    with pytest.raises(spaces.LayoutError, match="saved by AdamW, and this SGD"):
        spaces.load({"model": model, "optim": torch.optim.SGD(model.parameters())}, tmp_path)
    load_quietly({"model": model, "optim": torch.optim.AdamW(model.parameters())}, tmp_path)
    state = {"model": model, "optim": torch.optim.Optimizer(model.parameters(), {"options": {}})}
    spaces.save(state, tmp_path)
    load_quietly(state, tmp_path)


def layers(*numbers):
    return nn.ModuleDict({str(number): nn.Linear(2, 2) for number in numbers})


@pytest.mark.parametrize("stages", [2, 4])
@pytest.mark.parametrize("how", ["majority", "in_place", "stock"])
def test_pipeline_stages_that_share_a_key_load_quietly(ranks, tmp_path, stages, how):
    def run(me):
        own = range(me.rank % stages, 8, stages)
        model, fresh = layers(*own), layers(*own)
        for parameter in model.parameters():
            nn.init.constant_(parameter, own[0])
        if how == "stock":
            dcp.save({"model": model}, checkpoint_id=tmp_path)
        else:
            spaces.save({"model": model}, tmp_path, policy=how)
        load_quietly({"model": fresh}, tmp_path)
        if not own[0]:
            with pytest.raises(spaces.LayoutError, match="has no place"):
                spaces.load({"model": layers(0)}, tmp_path)
        return torch.cat([p.flatten() for p in fresh.parameters()]).unique().tolist()

    assert ranks.run(run) == [[rank % stages] for rank in range(4)]


@pytest.mark.parametrize("depth", [2, 3, 6])
def test_replicas_that_took_turns_to_write_are_not_stages(ranks, tmp_path, depth):
    def run(me):
        torch.manual_seed(0)
        spaces.save({"model": layers(*range(depth))}, tmp_path)
        for kept in range(1, depth):
            with pytest.raises(spaces.LayoutError, match=f"holds 'model.{kept}.weight'"):
                spaces.load({"model": layers(*range(kept))}, tmp_path)

    ranks.run(run)


@pytest.mark.slow
def test_a_stage_leaves_the_large_tensors_of_other_stages_on_disk(ranks, tmp_path):
    def run(me):
        def stage(value):
            return Loader({f"{kind}{me.rank}": torch.full((3 << 20,), value) for kind in "ab"})

        replay = {"n": 1, "frames": torch.ones(17 << 20)}
        spaces.save({"model": stage(1.0), "replay": Loader(replay)}, tmp_path)
        state = {"model": stage(0.0), "replay": Loader({"n": 0})}
        load_quietly(state, tmp_path)
        assert torch.equal(state["replay"].state["frames"], replay["frames"])
        return {key: bool(tensor.all()) for key, tensor in state["model"].state.items()}

    assert ranks.run(run) == [{f"a{rank}": True, f"b{rank}": True} for rank in range(4)]


@by_either
@pytest.mark.parametrize(
    "views",
    [
        lambda m: (m, m),
        lambda m: (m, m.T),
        lambda m: (m[:3], m[2:]),
        lambda m: (m[:, 1], m.view(torch.int16)),
        lambda m: (m.view(torch.complex64), m.view(torch.complex64).conj()),
    ],
)
def test_targets_that_overlap_take_only_values_that_agree(tmp_path, save, views):
    def state(one, other):
        return {"first": arange(2), "embed": views(one)[0], "head": views(other)[1]}

    source, memory = arange(4, 4), torch.zeros(4, 4)
    save(state(source, source + 1), tmp_path)
    with pytest.raises(spaces.LayoutError, match="'embed' and 'head' share memory"):
        spaces.load(state(memory, memory), tmp_path)
    assert not memory.any()
    save(state(source, source.clone()), tmp_path)
    spaces.load(state(memory, memory), tmp_path)
    assert torch.equal(memory, source)


def test_equal_values_need_not_be_equal_bits_and_columns_do_not_overlap(tmp_path):
    nan, tied, matrix = float("nan"), torch.ones(2), torch.zeros(3, 2)
    saved = {"a": torch.tensor([0.0, nan]), "b": -torch.tensor([0.0, nan])}
    spaces.save(saved | {"q": arange(3), "k": -arange(3)}, tmp_path)
    spaces.load({"a": tied, "b": tied, "q": matrix[:, 0], "k": matrix[:, 1]}, tmp_path)
    assert tied[0] == 0 and tied[1].isnan() and matrix.T.tolist() == [[0, 1, 2], [0, -1, -2]]


def at_step(step):
    return {"a": torch.full((3,), step), "b": torch.full((3,), step), "step": step}


def test_a_load_keeps_its_checkpoint_while_a_save_replaces_it(tmp_path):
    spaces.save(at_step(1), tmp_path)
    with faults.inject("load.fill", lambda: spaces.save(at_step(2), tmp_path)):
        spaces.load(state := at_step(0), tmp_path)
    assert repr(state) == repr(at_step(1))


def test_a_load_starts_over_if_a_stock_save_overwrites_its_files(tmp_path):
    def overwrite():
        if steps:
            dcp.save(at_step(step := steps.pop()), checkpoint_id=tmp_path, no_dist=True)
            for file in tmp_path.iterdir():
                os.utime(file, (step, step))

    steps = [2, 1]
    overwrite()
    with faults.inject("load.fill", overwrite):
        spaces.load(state := at_step(0), tmp_path)
    assert repr(state) == repr(at_step(2))


def test_more_files_than_descriptors_still_give_one_checkpoint(lab, tmp_path):
    def run(me):
        def state(step):
            return {str(key): torch.full((2,), step) for key in range(60)}

        def replace():
            if steps:
                spaces.save(state(steps.pop()), tmp_path)

        writer, steps = dcp.FileSystemWriter(tmp_path, single_file_per_rank=False), [2]
        dcp.save(state(1), storage_writer=writer, no_dist=True)
        limit = len(os.listdir("/dev/fd")) + 30
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        spaces.load(first := state(0), tmp_path)
        with faults.inject("load.fill", replace):
            spaces.load(second := state(0), tmp_path)
        return [torch.cat(list(found.values())).unique().tolist() for found in (first, second)]

    assert lab.process().run(run) == [[1], [2]]


@pytest.mark.slow
def test_loads_beside_a_process_that_keeps_saving_are_whole(lab, tmp_path):
    def keep_saving(me):
        for step in range(2, 200):
            spaces.save(at_step(step), tmp_path)

    spaces.save(at_step(1), tmp_path)
    (saver := lab.process()).start(keep_saving)
    while saver.busy():
        spaces.load(state := at_step(0), tmp_path)
        assert repr(state) == repr(at_step(state["step"]))
    saver.result()


def test_safetensors_are_those_that_were_opened_or_an_error(tmp_path):
    save_file({"w": arange(4)}, path := tmp_path / "model.safetensors")
    with spaces.open_checkpoint(tmp_path) as checkpoint:
        save_file({"w": -arange(4)}, tmp_path / "new")
        os.replace(tmp_path / "new", path)
        assert torch.equal(checkpoint.get_tensor("w").local_copy(), arange(4))
    with spaces.open_checkpoint(tmp_path) as checkpoint:
        path.write_bytes(b"")
        with pytest.raises(spaces.CheckpointError, match="replaced while it was being read"):
            checkpoint.get_tensor("w").local_copy()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("stride", [13, pytest.param(1, marks=pytest.mark.slow)])
def test_an_interrupted_load_leaves_no_file_open(tmp_path, stride):
    def is_open():
        links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
        return any(link.startswith(str(tmp_path)) for link in links)

    def load():
        try:
            spaces.load({"w": (state := at_step(0))["a"], "l": Loader({"a": 0})}, tmp_path)
        except KeyboardInterrupt as error:
            # A notebook keeps the last traceback, and so all that its frames refer to.
            kept[:] = [error]
            raise
        assert state["a"].tolist() == [1, 1, 1]

    spaces.save({"w": at_step(1)["a"], "l": {"a": 1, "b": 2}}, tmp_path)
    kept = []
    for place in interrupts.everywhere(load, stride):
        assert not is_open() and not torch.is_inference_mode_enabled(), place


def test_a_path_may_start_at_home_and_must_be_a_path(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    spaces.save({"n": 1}, tmp_path / "ck")
    spaces.load(state := {}, source="~/ck")
    assert state == {"n": 1}
    with pytest.raises(TypeError, match="`path` must be") as caught:
        spaces.load({}, 3)
    assert isinstance(caught.value, spaces.SpacesError)
