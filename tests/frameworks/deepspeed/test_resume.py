"""A run that resumes has the losses of one that never stopped."""

import pytest
import torch

import spaces
from tests.frameworks.deepspeed import jobs, kernels

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
# The scale overflows at first, and then rises every other step.
FP16 = {"enabled": True, "initial_scale_power": 17, "loss_scale_window": 2, "hysteresis": 2}
WARMUP = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.02, "warmup_num_steps": 20}}
SETUPS = {
    **{
        f"stage {stage}, {precision}": {"stage": stage, "precision": precision}
        for stage in range(4)
        for precision in ("fp32", "bf16")
    },
    **{
        f"stage {stage}, fp16": {"stage": stage, "precision": "fp16", "fp16": FP16}
        for stage in range(4)
    },
    "fp32 gradients": {"stage": 1, "data_types": {"grad_accum_dtype": "fp32"}},
    "round robin": {"stage": 2, "zero": {"round_robin_gradients": True}},
    "aligned": {"stage": 2, "zero": {"parameter_alignment": True}},
    "stage 2, offload": {"stage": 2, "zero": OFFLOAD},
    "stage 3, offload": {"stage": 3, "zero": OFFLOAD | {"offload_param": {"device": "cpu"}}},
    "accumulation": {"stage": 3, "gradient_accumulation_steps": 2, "scheduler": WARMUP},
    "SGD": {"stage": 2, "optimizer": lambda m: torch.optim.SGD(m.parameters(), 0.1, momentum=0.9)},
}


def counters(engine):
    names = "global_steps", "global_samples", "skipped_steps", "micro_steps"
    return [getattr(engine, name) for name in names], jobs.loss_scale(engine)


def save_all(me, root, setups, persist=True):
    """Train on while each save is written. Gives what a run that never stops goes on to do."""
    results = {}
    for name, setup in setups.items():
        engine = jobs.make_engine(**setup)
        checkpoints = spaces.Checkpoints(root / name, memory=root / "memory")
        jobs.train(engine, 5)
        checkpoints.save_async(engine, 5, persist=persist)
        results[name] = jobs.train(engine, 5), counters(engine)
        checkpoints.wait()
    return results


def resume(me, root, setup):
    engine = jobs.make_engine(**setup, seed=1)
    checkpoints = spaces.Checkpoints(root, memory=root.parent / "memory")
    assert checkpoints.restore(engine) == 5
    me.restored_from = checkpoints.restored_from
    return jobs.train(engine, 5), counters(engine)


@pytest.fixture(scope="module")
def killed(module_lab, tmp_path_factory):
    """The checkpoints and the later losses of two ranks that have since been killed."""
    root, job = tmp_path_factory.mktemp("runs"), module_lab.group(2)
    results = job.run(save_all, root, SETUPS)[0]
    in_memory = {"in memory": SETUPS["stage 3, bf16"], "2 in memory": SETUPS["stage 2, fp32"]}
    results |= job.run(save_all, root, in_memory, False)[0]
    for process in job:
        process.kill()
    return root, results


@pytest.mark.parametrize("name", SETUPS)
def test_the_same_ranks_resume_exactly(killed, group, name):
    root, expected = killed
    assert group(2).run(resume, root / name, SETUPS[name]) == [expected[name]] * 2
    if "fp16" in name and SETUPS[name]["stage"]:
        skipped_steps = expected[name][1][0][2]
        assert skipped_steps > 0


def test_a_step_in_memory_resumes_on_the_same_and_on_other_ranks(killed, group):
    root, expected = killed
    found = group(2).run(resume, root / "in memory", SETUPS["stage 3, bf16"])
    assert found == [expected["in memory"]] * 2
    losses, _ = group(3).run(resume, root / "2 in memory", SETUPS["stage 3, fp32"])[0]
    assert losses == pytest.approx(expected["2 in memory"][0], rel=1e-5)
    for size in (2, 3):
        assert set(group(size).run(lambda me: me.restored_from)) == {"memory"}


@pytest.mark.parametrize(
    ("saved", "resumed", "size"),
    [
        ("stage 3, fp32", "stage 3, fp32", 3),
        ("stage 3, fp32", "stage 1, fp32", 3),
        ("stage 2, fp32", "stage 3, fp32", 1),
        ("stage 0, fp32", "stage 2, fp32", 3),
        ("stage 1, fp32", "stage 0, fp32", 3),
        ("round robin", "stage 3, offload", 3),
        ("stage 3, bf16", "round robin", 3),
        ("stage 0, bf16", "fp32 gradients", 3),
        ("stage 1, fp16", "stage 3, fp16", 2),
    ],
)
def test_another_stage_or_size_agrees_to_rounding(killed, group, saved, resumed, size):
    root, expected = killed
    losses, counts = group(size).run(resume, root / saved, SETUPS[resumed])[0]
    tolerance = 1e-5 if saved.endswith("fp32") else 1e-2
    assert losses == pytest.approx(expected[saved][0], rel=tolerance)
    assert counts[0] == expected[saved][1][0]


def test_zero_3_on_two_ranks_resumes_as_fsdp2_on_three(killed, group):
    root, expected = killed

    def run(me):
        state = jobs.make_fsdp2(seed=1)
        assert spaces.Checkpoints(root / "stage 3, fp32").restore(state) == 5
        return jobs.train_plain(state, range(5, 10))

    assert group(3).run(run)[0] == pytest.approx(expected["stage 3, fp32"][0], rel=1e-5)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 2e-2)])
def test_fsdp2_on_three_ranks_resumes_as_zero_3_on_two(group, tmp_path, precision, tolerance):
    def run(me):
        state = jobs.make_fsdp2()
        jobs.train_plain(state, range(5))
        spaces.Checkpoints(tmp_path / "run").save(state, 5)
        return jobs.train_plain(state, range(5, 10))

    expected = group(3).run(run)[0]
    losses, counts = group(2).run(resume, tmp_path / "run", SETUPS[f"stage 3, {precision}"])[0]
    assert losses == pytest.approx(expected, rel=tolerance)
    assert counts[0] == [10, 120, 0, 10]


@pytest.mark.parametrize("name", ["DeepSpeedCPUAdam", "FusedAdam"])
def test_deepspeeds_own_adams_trade_state_with_torchs(group, tmp_path, name):
    zero = OFFLOAD if name == "DeepSpeedCPUAdam" else {}
    optimizer = {"optimizer": lambda model: jobs.adamw(model, kernels.own_adam(name))}
    setups = {
        "torch": SETUPS["stage 0, fp32"],
        "own": SETUPS["stage 3, fp32"] | optimizer | {"zero": zero},
        "own in stage 0": SETUPS["stage 0, bf16"] | optimizer,
    }
    expected = group(2).run(save_all, tmp_path, setups)[0]
    for key in ("own", "own in stage 0"):
        assert group(2).run(resume, tmp_path / key, setups[key])[0] == expected[key]
    for saved, resumed in (("torch", "own"), ("own", "torch")):
        losses, _ = group(2).run(resume, tmp_path / saved, setups[resumed])[0]
        assert losses == pytest.approx(expected[saved][0], rel=1e-4)
