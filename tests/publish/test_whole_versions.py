"""A version is one whole step, with no call of `track` or `update`."""

import copy
import pickle
import resource
import threading
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard, zeros

import spaces
from spaces import Spaces
from tests.ports import free_port

pytestmark = pytest.mark.filterwarnings("error::UserWarning:spaces")


def counting_model():
    """Each step of `stepper` raises every weight by one."""
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return model


def backward(module):
    for parameter in module.parameters():
        parameter.grad = torch.full_like(parameter, -1)


def stepper(module, kind=torch.optim.SGD):
    backward(module)
    return kind(module.parameters(), lr=1)


class Subclass(torch.optim.SGD):
    def step(self):
        super().step()


def pulled(reader, **options):
    report = reader.pull(model := counting_model(), **options)
    return report.version, *nn.utils.parameters_to_vector(model.parameters()).unique().tolist()


PUBLISH = {
    "module": Spaces.register_module,
    "state dict": lambda space, model: space.register_state_dict(model.state_dict()),
    "tensors": lambda space, model: [space.register(*item) for item in model.named_parameters()],
}


@pytest.mark.parametrize("how", PUBLISH)
def test_a_step_of_published_parameters_is_an_update_and_no_other_step_is(space, how):
    optimizer, unrelated = stepper(model := counting_model()), stepper(counting_model())
    optimizer.step()
    PUBLISH[how](space, model)
    optimizer.step()
    unrelated.step()
    assert pulled(space) == (1, 2)


def test_no_pull_is_torn_beside_a_trainer_that_never_calls_track(lab):
    def train(me):
        me.space.register_module(model := counting_model())
        optimizer, me.stop = stepper(model), threading.Event()
        threading.Thread(
            target=lambda: [optimizer.step() for _ in iter(me.stop.is_set, True)]
        ).start()

    space, (trainer,) = lab.space(2)
    trainer.run(train)
    version = 0
    for _ in range(30):
        version, *values = pulled(space, min_version=version + 1)
        assert values == [version]
    trainer.run(lambda me: me.stop.set())


def test_a_step_follows_a_model_that_has_moved_and_stops_counting_at_close(space):
    space.register_module(model := counting_model())
    (optimizer := stepper(model.double())).step()
    assert pulled(space, cast=True) == (1, 1)
    space.close()
    optimizer.step()
    assert space.version == 1


@pytest.mark.parametrize("how", PUBLISH)
@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.SGD, Subclass])
def test_two_optimizers_of_one_model_make_one_version(lab, space, how, tracked, kind):
    PUBLISH[how](space, model := counting_model())
    first, second = stepper(model[0]), stepper(model[1], kind)
    if tracked:
        space.track(first, version=lambda: 10 * step)
        space.track(second)
    reader = lab.keep(spaces.connect(space.address))
    for step in 1, 2:
        backward(model)
        first.step()
        with pytest.raises(spaces.VersionConflictError):
            pulled(reader, timeout=0.05)
        second.step()
        assert pulled(reader) == (10 * step if tracked else step, step)


@pytest.mark.parametrize(
    "shown_by", ["forward", "snapshot", "second step", "no gradients", "scaler", "block", "save"]
)
def test_an_optimizer_that_takes_turns_with_another_is_not_waited_for(space, tmp_path, shown_by):
    views = space.register_module(model := counting_model())
    first, second = map(stepper, model)
    if shown_by == "no gradients":
        second.zero_grad()
    first.step()
    {
        "forward": lambda: model[0](torch.ones(2)),
        "snapshot": lambda: space.snapshot(model, "frozen."),
        "second step": first.step,
        "no gradients": second.step,
        "scaler": torch.amp.GradScaler("cpu", enabled=False).update,
        "block": space.update()(int),
        "save": lambda: spaces.save(views, tmp_path),
    }[shown_by]()
    assert space.version == 1


def test_an_actor_and_a_critic_that_keep_their_used_gradients_make_a_version_each(space):
    space.register_module(model := counting_model())
    actor, critic = (torch.optim.SGD(part.parameters(), lr=1) for part in model)
    for part, optimizer in [(model[0], actor)] * 3 + [(model[1], critic)] * 3:
        backward(part)
        optimizer.step()
    assert pulled(space) == (6, 3)


def test_optimizers_of_two_models_and_an_optimizers_successor_make_a_version_each(space):
    one, other = counting_model(), counting_model()
    space.register_module(one, "one.")
    space.register_module(other, "other.")
    for optimizer in [stepper(one), stepper(other), stepper(one)]:
        optimizer.step()
    assert space.version == 3


def test_optimizers_that_step_inside_the_backward_pass_make_one_version(space):
    space.register_module(model := counting_model())
    for parameter in model.parameters():
        optimizer = torch.optim.SGD([parameter], lr=1)
        parameter.register_post_accumulate_grad_hook(lambda _, own=optimizer: own.step())
    for step in 1, 2:
        model.zero_grad()
        sum(-parameter.sum() for parameter in model.parameters()).backward()
        assert pulled(space) == (step, step)


def test_a_compiled_step_is_one_update(space):
    space.register_module(model := counting_model())
    step = torch.compile(stepper(model).step, backend="eager")
    for version in 1, 2:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Dynamo does not know")
            step()
        assert pulled(space) == (version, version)


def test_buffers_are_published_as_they_were_at_the_version(space):
    space.register_module(model := nn.BatchNorm1d(3))
    optimizer, target = torch.optim.SGD(model.parameters(), lr=0.1), nn.BatchNorm1d(3)
    expected = copy.deepcopy(model.state_dict())
    for version in range(3):
        model(torch.rand(5, 3)).sum().backward()
        assert space.pull(target).version == version
        torch.testing.assert_close(target.state_dict(), expected, rtol=0, atol=0)
        optimizer.step()
        expected = copy.deepcopy(model.state_dict())


@pytest.mark.parametrize("writer", ["moving average", "own pull"])
def test_buffers_keep_up_with_weights_that_change_in_no_update(space, writer):
    (source := nn.BatchNorm1d(3))(torch.rand(5, 3))
    space.snapshot(source, "source.")
    if writer == "own pull":
        space.register_module(model := nn.BatchNorm1d(3), "module.")
        space.pull(model, "source.")
    else:
        space.register_module(model := torch.optim.swa_utils.AveragedModel(nn.BatchNorm1d(3)))
        model.update_parameters(source)
    assert torch.equal(space.get_tensor("module.running_mean").local_copy(), source.running_mean)


def test_a_codebook_is_copied_and_a_quantized_weight_is_not(space):
    model = counting_model()
    model.register_buffer("quantized", torch.zeros(1 << 21, dtype=torch.int8))
    model.register_buffer("codebook", torch.zeros(1 << 19))
    views = space.register_module(model)
    for buffer in model.buffers():
        buffer.data += 1
    values = [views[name].local_copy().unique().item() for name in ("codebook", "quantized")]
    assert values == [0, 1]


def test_a_load_into_published_state_is_an_update_and_no_other_load_is(space):
    model, source = counting_model(), counting_model()
    space.register_module(model)
    space.register_optimizer(model, optimizer := torch.optim.SGD(model.parameters()))
    for parameter in source.parameters():
        nn.init.ones_(parameter)
    model.load_state_dict(source.state_dict())
    assert pulled(space) == (1, 1)
    model[0].load_state_dict(source[0].state_dict())
    optimizer.load_state_dict(optimizer.state_dict())
    assert space.version == 3
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        twin.load_state_dict(source.state_dict())
    assert space.version == 3


@pytest.mark.parametrize("call", ["load", "restore", "pull", "pull_async"])
def test_the_librarys_own_loads_into_published_state_are_updates(lab, space, tmp_path, call):
    stepper(source := counting_model()).step()
    (checkpoints := spaces.Checkpoints(tmp_path)).save(source, 1)
    (other := lab.keep(Spaces("other"))).snapshot(source)
    load = {
        "load": lambda model: spaces.load(model, tmp_path / "step-1"),
        "restore": checkpoints.restore,
        "pull": other.pull,
        "pull_async": lambda model: other.pull_async(model).result(),
    }[call]
    space.register_module(model := counting_model())
    load(counting_model())
    assert pulled(space) == (0, 0)
    load(model)
    assert pulled(space) == (1, 1)


def test_a_load_that_is_refused_before_it_writes_disturbs_no_reader(space, tmp_path):
    spaces.save(nn.Linear(3, 3), tmp_path)
    space.register_module(model := counting_model())
    with pytest.raises(spaces.SpacesError):
        spaces.load(model, tmp_path)
    assert pulled(space) == (0, 0)


def test_a_load_that_raises_keeps_readers_from_what_it_has_left(space):
    space.register_module(model := counting_model())
    with pytest.raises(RuntimeError, match="Missing key"):
        model.load_state_dict({"0.weight": torch.ones(2, 2)})
    with pytest.raises(spaces.VersionConflictError):
        pulled(space, timeout=0.1)


def _sharded(kind, ranks):
    model = nn.Linear(4, 4, bias=False)
    groups = {some: dist.new_group(some) for some in ranks}
    group = next(group for some, group in groups.items() if dist.get_rank() in some)
    if kind == "FSDP1":
        return FullyShardedDataParallel(model, group, device_id=torch.device("cpu"))
    return fully_shard(model, mesh=DeviceMesh.from_group(group, "cpu"))


@pytest.mark.parametrize("kind", ["FSDP1", "FSDP2"])
@pytest.mark.parametrize("ranks", [[(0, 1)], [(0, 1), (2,)]], ids=["all ranks", "some ranks"])
def test_the_ranks_of_a_sharded_target_get_one_version_with_no_group(group, space, kind, ranks):
    def pull(me, address, **options):
        with spaces.connect(address) as reader:
            return reader.pull(me.model, **options).version

    space.register_module(source := nn.Linear(4, 4, bias=False))
    job = group(sum(map(len, ranks)))
    job.run(lambda me: setattr(me, "model", _sharded(kind, ranks)))
    assert job[0].run(lambda me, address: pull(me, address, group=False), space.address) == 0
    job[0].start(pull, space.address)
    assert job[0].busy(0.3)
    stepper(source).step()
    assert [job[1].run(pull, space.address), job[0].result()] == [1, 1]


def test_tensors_on_the_rows_and_on_the_columns_of_a_mesh_make_one_group(group, space):
    def pull(me, address):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ep", "tp"))
        target = {
            dim: zeros(4, device_mesh=mesh[dim], placements=[Shard(0)]) for dim in ("ep", "tp")
        }
        with spaces.connect(address) as reader:
            reader.pull(target, timeout=20)
        return [tensor.to_local().tolist() for tensor in target.values()]

    space.register_state_dict({"ep": torch.ones(4), "tp": torch.ones(4)})
    assert group(4).run(pull, space.address) == [[[1, 1], [1, 1]]] * 4


def test_a_reader_that_waits_for_a_version_hears_of_a_restart_at_once(lab):
    def start(me, port, version):
        me.space = Spaces(port=port, token="t", version=version)
        me.space.snapshot(counting_model())

    port, first, second = free_port(), lab.process(), lab.process()
    first.run(start, port, 9)
    reader = lab.keep(spaces.connect(f"127.0.0.1:{port}", "t"))
    assert pulled(reader)[0] == 9 and reader.wait(min_version=10, timeout=0.1) is None
    first.kill()
    second.run(start, port, 4)
    assert reader.wait(min_version=10, timeout=30) == 4
    assert reader.wait(min_version=10, timeout=0.1) is None


def test_kept_snapshots_under_many_prefixes_stay_readable_with_few_descriptors(lab):
    def publish(me):
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        for version in range(1, 6):
            for prefix in range(12):
                state = {"w": torch.full((4,), version)}
                me.space.snapshot(state, f"{prefix}.", version=version, keep=3)
        return me.space.address

    reader = lab.keep(spaces.connect(lab.job(1)[0].run(publish)))
    for prefix in range(12):
        for version in 3, 4, 5:
            reader.pull(
                target := {"w": torch.empty(4, dtype=torch.int64)}, f"{prefix}.", version=version
            )
            assert target["w"].tolist() == [version] * 4
