"""The library's calls on an engine, on its module and on its parts, checked against DeepSpeed."""

import pytest
import torch
from torch.testing import assert_close

import spaces
from tests.frameworks.deepspeed import jobs
from tests.frameworks.deepspeed.cpu import deepspeed
from tests.frameworks.deepspeed.jobs import gathered, gathered_masters, make_engine, train

from spaces.integrations.deepspeed import sharded_state_dict, training_state  # isort: skip

STAGES = pytest.mark.parametrize("stage", [0, 2, 3])


def assert_same(found, expected):
    assert_close(found, expected, rtol=0, atol=0)


def read_all(source, prefix=""):
    with source.pin(prefix=prefix) as pinned:
        return {name.removeprefix(prefix): tensor for name, tensor in pinned.items()}


def saved(path, prefix=""):
    with spaces.open_checkpoint(path) as checkpoint:
        return read_all(checkpoint, prefix)


def moments(engine, key):
    model, zero = engine.module, engine.optimizer
    if engine.zero_optimization_stage() < 3:
        # DeepSpeed links the state for this lookup when only the first group has any.
        zero._hp_optimizer_states_linked = False
        zero._lazy_init_hp_params_optimizer_state()
    get = deepspeed.utils.safe_get_full_optimizer_state
    return {name: get(p, key).clone() for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("stage", [1, 3])
def test_a_checkpoint_has_the_masters_and_moments_under_torchs_keys(group, tmp_path, stage):
    def run(me):
        engine = make_engine(stage)
        train(engine, 2)
        spaces.save(engine, tmp_path / "engine")
        plain = jobs.Net(0)
        optimizer = jobs.adamw(plain)
        state = {"model": plain, "optimizer": optimizer, "scheduler": jobs.schedule(optimizer)}
        plain(jobs.tokens_of(0) * 0).backward()
        optimizer.step()
        spaces.save(state, tmp_path / "plain")
        return gathered(engine.module) | gathered_masters(engine.module), moments(engine, "exp_avg")

    weights, exp_avg = group(2).run(run)[0]
    assert_same(saved(tmp_path / "engine", "model."), weights)
    state = saved(tmp_path / "engine", "optimizer.state.")
    assert_same({name: state[f"{name}.exp_avg"] for name in exp_avg}, exp_avg)
    with spaces.open_checkpoint(tmp_path / "engine") as ours:
        names = {name for name in ours.names() if not name.startswith("deepspeed.")}
    with spaces.open_checkpoint(tmp_path / "plain") as plain:
        assert names == set(plain.names())


@STAGES
def test_each_way_to_list_an_engine_resumes_exactly(group, tmp_path, stage):
    def run(me):
        def forms(engine):
            parts = {"optim": engine.optimizer, "rate": engine.lr_scheduler}
            basic = training_state(engine) | {"optimizer": engine.basic_optimizer}
            return [{"model": engine, **parts}, {"actor": engine}, training_state(engine), basic]

        engine = make_engine(stage)
        train(engine, 2)
        for number, state in enumerate(forms(engine)):
            spaces.save(state, tmp_path / str(number))
        expected = train(engine, 2)
        # The same engine goes back each time, so its state and gathered weights are in the way.
        for number, state in enumerate(forms(engine)):
            report = spaces.load(state, tmp_path / str(number))
            assert (report.unused, report.missing) == ([], [])
            assert train(engine, 2) == expected

    group(2).run(run)
    with spaces.open_checkpoint(tmp_path / "0") as checkpoint:
        tops = {name.partition(".")[0] for name in checkpoint.names()}
    assert tops == {"model", "optim", "rate", "deepspeed"}


@STAGES
def test_a_module_alone_is_saved_as_its_weights(group, tmp_path, stage):
    def run(me):
        engine = make_engine(stage)
        train(engine, 1)
        spaces.save(engine.module, tmp_path / "dcp")
        spaces.save(engine.module, tmp_path / "files", format="safetensors")
        return gathered(engine.module)

    expected = group(2).run(run)[0]
    assert_same(saved(tmp_path / "dcp"), expected)
    model = jobs.Net(1).bfloat16()
    model.shift = model.shift.float()
    spaces.load(model, tmp_path / "files")
    assert_same(model.state_dict(), expected)


@STAGES
@pytest.mark.parametrize("how", ["load", "pull", "load a part"])
def test_the_next_step_does_not_undo_new_weights(group, tmp_path, stage, how):
    def run(me):
        other = make_engine(stage, seed=1)
        spaces.save(other.module, tmp_path / "other")
        engine = make_engine(stage, seed=0)
        engine(jobs.tokens_of(0))
        engine.eval()
        if how == "load":
            spaces.load(engine.module, tmp_path / "other")
        elif how == "pull":
            with spaces.open_checkpoint(tmp_path / "other") as checkpoint:
                checkpoint.pull(engine)
        else:
            own = {"gain": None, "shift": None}
            for name, part in engine.module.named_children():
                spaces.load(part, tmp_path / "other", prefix=f"{name}.")
            rest = {name: None for name in engine.module.state_dict() if name not in own}
            spaces.load(engine.module, tmp_path / "other", mapping=rest)
        engine.train()
        # In stage 0, DeepSpeed's set-up has already decayed the other engine's masters once.
        assert train(engine, 3) == pytest.approx(train(other, 3), rel=0 if stage else 5e-3)

    group(2).run(run)


def test_a_model_from_zero_init_is_loaded_before_it_has_an_engine(group, tmp_path):
    def run(me):
        spaces.save(jobs.Net(1), tmp_path / "weights")
        config = {"train_batch_size": jobs.BATCH, "zero_optimization": {"stage": 3}}
        with deepspeed.zero.Init(config_dict_or_path=config, dtype=torch.float32):
            model = jobs.Net(0)
        spaces.load(model, tmp_path / "weights")
        assert_same(gathered(model), jobs.Net(1).state_dict())
        engine = make_engine(3, "fp32", model=model, optimizer=None)
        spaces.save(engine, tmp_path / "again")

    group(2).run(run)
    assert_same(saved(tmp_path / "again", "model."), jobs.Net(1).state_dict())


@STAGES
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_each_step_is_one_version_of_what_is_published(group, stage, precision):
    def run(me):
        engine = make_engine(stage, precision)
        model, has_masters = engine.module, bool(stage)
        with spaces.Spaces(timeout=20) as space:
            space.register_module(engine, "live.")
            space.register_optimizer(engine, engine.optimizer)
            space.register_state_dict(sharded_state_dict(engine)["model"], "masters.")
            for step in range(1, 3):
                train(engine, 1)
                assert space.version == step
                assert_same(read_all(space, "live."), gathered(model))
                if has_masters:
                    expected = gathered(model) | gathered_masters(model)
                    assert_same(read_all(space, "masters."), expected)
                    for name, moment in moments(engine, "exp_avg_sq").items():
                        assert_same(
                            space.get_tensor(f"optim.state.{name}.exp_avg_sq").local_copy(), moment
                        )
                torch.distributed.barrier()

    group(2).run(run)


@STAGES
def test_a_snapshot_keeps_its_step(group, stage):
    def run(me):
        engine = make_engine(stage)
        train(engine, 2)
        with spaces.Spaces(timeout=20) as space:
            space.snapshot(engine, "weights.")
            space.snapshot(sharded_state_dict(engine), "run.")
            weights, later = gathered(engine.module), train(engine, 2)
            assert_same(read_all(space, "weights."), weights)
            fresh = make_engine(3 - stage if stage != 2 else 2, seed=1)
            spaces.load({"model": fresh.module, "optimizer": fresh.optimizer}, space, prefix="run.")
            fresh.global_steps, fresh.lr_scheduler.last_epoch = 2, 2
            assert train(fresh, 2) == pytest.approx(later, rel=1e-2)
            torch.distributed.barrier()

    group(2).run(run)


@STAGES
def test_an_overlapped_save_holds_the_step_back(group, tmp_path, stage):
    def run(me):
        engine = make_engine(stage)
        train(engine, 2)
        checkpoints = spaces.Checkpoints(tmp_path)
        checkpoints.save_async(engine, 2, overlap=True)
        expected = train(engine, 2)
        checkpoints.wait()
        checkpoints.restore(engine)
        assert train(engine, 2) == expected

    group(2).run(run)


def test_state_that_was_not_saved_is_cleared(group, tmp_path):
    """torch keeps no state for a parameter that has had no gradient."""

    def run(me):
        plain = jobs.Net(0)
        optimizer = jobs.adamw(plain)
        plain(jobs.tokens_of(0) * 0).backward()
        plain.layers[0].bias.grad = None
        optimizer.step()
        spaces.save({"model": plain, "optimizer": optimizer}, tmp_path / "plain")
        engine = make_engine(3, "fp32")
        train(engine, 2)
        spaces.load({"model": engine.module, "optimizer": engine.optimizer}, tmp_path / "plain")
        for name, moment in moments(engine, "exp_avg").items():
            state = optimizer.state.get(plain.get_parameter(name), {})
            assert_same(moment, state.get("exp_avg", torch.zeros_like(moment)))

    group(2).run(run)
