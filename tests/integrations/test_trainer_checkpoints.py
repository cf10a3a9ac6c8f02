"""`SpacesTrainer` and `CheckpointMixin`. The oracle is a stock Trainer that never stops."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import spaces
from benchmarks import s3
from tests.integrations import trainers
from tests.integrations.trainers import assert_same, finish, make_trainer, run, stop_at

pytestmark = pytest.mark.slow

RANDOM = {"dropout": 0.3}
ROUNDING = 2e-5


def steps_in(folder):
    return spaces.Checkpoints(folder).steps()


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("layout", ["plain", "ddp", "fsdp2"])
def test_a_resumed_run_is_the_run_that_never_stopped(one, two, tmp_path, layout, lora):
    job = one if layout == "plain" else two
    same = {"model": RANDOM | {"lora": lora}, "fsdp": layout == "fsdp2"}
    whole = run(job, tmp_path / "stock", stock=True, save_strategy="no", **same)
    same |= {"save_total_limit": 2}
    run(job, tmp_path, stop=2, **same)
    # Step 4 ends an epoch, and step 5 is inside the second.
    run(job, tmp_path, resume=True, stop=4, **same)
    run(job, tmp_path, resume="auto", stop=5, **same)
    assert_same(run(job, tmp_path, resume=True, **same), whole, first=5)
    assert steps_in(tmp_path) == [6, 7]
    with spaces.open_checkpoint(tmp_path / "step-7") as saved:
        assert any("mlp" in name for name in saved.names()) != lora


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_a_run_moves_between_layouts_and_world_sizes(one, two, tmp_path, lora):
    same = {"model": {"lora": lora}}
    whole = run(one, tmp_path / "stock", stock=True, save_strategy="no", **same)
    run(two, tmp_path, fsdp=True, stop=2, **same)
    run(one, tmp_path, resume=True, stop=5, **same)
    assert_same(run(two, tmp_path, resume=True, **same), whole, 5, ROUNDING)
    with pytest.raises(spaces.SettingError, match="4 samples in each step, and this job takes 3"):
        run(one, tmp_path, resume=True, gradient_accumulation_steps=3, **same)


def test_a_killed_job_resumes_from_memory(one, lab, tmp_path):
    own = {"persist_steps": 3, "checkpoint_options": {"memory": tmp_path / "memory"}}
    same = {"model": RANDOM, "own": own}
    whole = run(one, tmp_path / "stock", stock=True, save_strategy="no", model=RANDOM)
    with pytest.raises(EOFError):
        run(lab.process(), tmp_path / "out", stop=5, kill=True, **same)
    assert steps_in(tmp_path / "out") == [3]
    assert_same(run(one, tmp_path / "out", resume=True, **same), whole, first=5)
    assert steps_in(tmp_path / "out") == [3, 6, 7]
    assert not [path for path in (tmp_path / "memory").rglob("*") if path.is_file()]


def train_beside_saves(me, folder):
    """The first save can commit only after a later step has run, and the second fails."""
    import threading

    from transformers import TrainerCallback

    from spaces_core.faults import inject

    trainer, moved_on, commits = make_trainer(folder, save_steps=2), threading.Event(), []

    class Signal(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3:
                assert not steps_in(folder)
                moved_on.set()

    def commit():
        commits.append(moved_on.wait(60))
        if len(commits) == 2:
            raise OSError("The disk is full.")

    trainer.add_callback(Signal())
    with inject("save.commit", commit), pytest.raises(spaces.CheckpointError, match="disk is full"):
        trainer.train()
    return commits


def test_saves_run_in_the_background_and_a_failed_one_leaves_the_step_before(one, tmp_path):
    whole = run(one, tmp_path / "stock", stock=True, save_strategy="no")
    assert one.run(train_beside_saves, tmp_path) == [True, True]
    assert_same(run(one, tmp_path, resume=True, save_steps=2), whole, first=2)


def train_for_the_best(me, folder, options):
    """Step 2 has the best score. Gives its weights as they were then, and the run's result."""
    resume, stop, seen = options.pop("resume", None), options.pop("stop", None), {}
    options |= {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    trainer = make_trainer(folder, metric_for_best_model="score", **options)

    def score(_):
        seen[trainer.state.global_step] = trainers.weights_of(trainer.model)
        return {"score": -abs(trainer.state.global_step - 2)}

    trainer.compute_metrics = score
    stop_at(trainer, stop)
    return finish(trainer, resume), seen.get(2)


@pytest.fixture
def url(one, monkeypatch):
    if not s3.is_installed():
        pytest.skip(s3.MISSING)
    with s3.serve() as endpoint:
        variables = s3.client_environment(endpoint)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        one.run(lambda me: os.environ.update(variables))
        yield f"s3://{s3.BUCKET}/run"


@pytest.mark.parametrize("case", ["plain", "bucket", "memory", "fsdp2 lora"])
def test_the_best_step_outlasts_the_limit_and_a_resume(one, two, tmp_path, request, case):
    root, options, job = tmp_path, {"save_total_limit": 2}, one
    if case == "bucket":
        root = request.getfixturevalue("url")
        options["own"] = {"checkpoint_root": root}
    if case == "memory":
        options["own"] = {"persist_steps": 9, "checkpoint_options": {"memory": tmp_path / "shm"}}
    if case == "fsdp2 lora":
        options, job = options | {"fsdp": True, "model": {"lora": True}}, two
    results = [
        job.run(train_for_the_best, tmp_path, options | more)
        for more in ({"stop": 4}, {"resume": True})
    ]
    (_, best), (result, _) = (both[0] if job is two else both for both in results)
    assert (result.first, result.best) == (4, f"{root}/step-2")
    torch.testing.assert_close(result.weights, best, rtol=0, atol=0)
    assert steps_in(root) == [2, 7]


def test_a_best_step_that_had_only_reached_memory_is_still_loaded(one, tmp_path):
    def die_before_the_commit(me, options):
        from spaces_core.faults import inject

        def commit():
            if steps_in(tmp_path):
                raise OSError("The job was killed.")

        with inject("save.commit", commit), pytest.raises(spaces.CheckpointError, match="killed"):
            train_for_the_best(me, tmp_path, options | {"stop": 2})

    options = {"own": {"persist_steps": 9, "checkpoint_options": {"memory": tmp_path / "shm"}}}
    one.run(die_before_the_commit, options)
    assert steps_in(tmp_path) == [1]
    result, _ = one.run(train_for_the_best, tmp_path, options | {"resume": True})
    assert (result.first, result.best) == (2, f"{tmp_path}/step-2")
    assert steps_in(tmp_path) == [1, 2, 7]


def test_a_path_goes_back_or_starts_a_branch(one, tmp_path):
    whole = run(one, tmp_path / "a", model=RANDOM)
    assert steps_in(tmp_path / "a") == list(range(1, 8))
    shutil.copytree(tmp_path / "a/step-5", tmp_path / "kept")
    assert_same(run(one, tmp_path / "b", resume=tmp_path / "kept", model=RANDOM), whole, first=5)
    assert steps_in(tmp_path / "b") == [6, 7]
    assert_same(run(one, tmp_path / "a", resume=f"{tmp_path}/a/step-6/", model=RANDOM), whole, 6)
    assert (tmp_path / "a/abandoned-step-7").is_dir()
    for resume in (None, tmp_path / "kept"):
        with pytest.raises(spaces.CheckpointError, match="already has step 7"):
            run(one, tmp_path / "b", resume=resume, stop=0)
    with pytest.raises(ValueError, match="No valid checkpoint"):
        run(one, tmp_path / "c", resume=True)
    assert run(one, tmp_path / "c", resume="auto", max_steps=1).first == 0


def test_a_damaged_step_names_the_one_to_go_back_to(one, tmp_path):
    whole = run(one, tmp_path, max_steps=2)
    (data,) = (tmp_path / "step-2").glob("*.distcp")
    weight = whole.weights["model.norm.weight"].numpy().tobytes()
    data.write_bytes(data.read_bytes().replace(weight, bytes(len(weight))))
    with pytest.raises(spaces.CheckpointError, match=r"resume from \S*step-1\."):
        run(one, tmp_path, resume=True, max_steps=2)
    assert_same(run(one, tmp_path, resume=tmp_path / "step-1", max_steps=2), whole, first=1)


def test_save_only_model_saves_the_weights_and_cannot_be_resumed(one, tmp_path):
    result = run(one, tmp_path, save_only_model=True, max_steps=2)
    with spaces.open_checkpoint(tmp_path / "step-2") as saved:
        assert {name.partition(".")[0] for name in saved.names()} == {"model", "huggingface"}
        found = {name: saved.get_tensor(f"model.{name}").local_copy() for name in result.weights}
    torch.testing.assert_close(found, result.weights, rtol=0, atol=0)
    with pytest.raises(spaces.CheckpointError, match="save_only_model"):
        run(one, tmp_path, resume=True)


@pytest.mark.parametrize("case", ["llama", "mixtral", "lora", "fsdp2"])
def test_a_stock_checkpoint_resumes(one, two, tmp_path, case):
    model = RANDOM | {"kind": "mixtral" if case == "mixtral" else "llama", "lora": case == "lora"}
    job, same = two if case == "fsdp2" else one, {"model": model, "fsdp": case == "fsdp2"}
    whole = run(job, tmp_path, stock=True, save_steps=3, **same)
    # These two look like saves that were killed.
    for step in (6, 7):
        (tmp_path / f"checkpoint-{step}/trainer_state.json").unlink()
    run(job, tmp_path, resume=True, stop=6, save_steps=3, **same)
    assert_same(run(job, tmp_path, resume=True, save_steps=3, **same), whole, first=6)


def test_a_stock_checkpoint_that_would_lose_the_optimizer_is_refused(one, two, tmp_path):
    run(two, tmp_path / "fsdp", stock=True, fsdp=True, max_steps=1)
    with pytest.raises(spaces.CheckpointError, match="with FSDP, and this job trains with an uns"):
        run(one, tmp_path / "fsdp", resume=True)
    run(one, tmp_path / "weights", stock=True, save_only_model=True, max_steps=1)
    with pytest.raises(spaces.CheckpointError, match="has no optimizer"):
        run(one, tmp_path / "weights", resume=True)


def plain_fsdp2_loop(me, folder, last):
    """Trains as Trainer does, with none of its code. Gives the first step and the losses."""
    from torch.distributed.fsdp import fully_shard

    model = trainers.make_model(seed=2)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.0)
    state, checkpoints = {"model": model, "optimizer": optimizer}, spaces.Checkpoints(folder)
    first, losses = checkpoints.restore(state), []
    for step in range(first, last):
        rows = torch.stack(
            [row["labels"] for row in trainers.DATA[step % 4 * 4 :][me.rank : 4 : 2]]
        )
        loss = model(rows, labels=rows).loss
        loss.backward()
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / 7)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss := loss.detach() / 2)
        losses.append(loss.item())
    checkpoints.save(state, last)
    return first, losses


def test_a_run_moves_to_a_plain_fsdp2_loop_and_back(one, two, tmp_path):
    same = {"train_sampling_strategy": "sequential", "max_grad_norm": 0}
    whole = run(one, tmp_path / "stock", stock=True, save_strategy="no", **same)
    run(one, tmp_path, stop=2, **same)
    first, losses = two.run(plain_fsdp2_loop, tmp_path, 5)[0]
    assert (first, losses) == (2, pytest.approx(whole.losses[2:5], abs=ROUNDING))
    assert_same(run(one, tmp_path, resume=True, **same), whole, 5, ROUNDING)
    assert steps_in(tmp_path)[-2:] == [6, 7]


def train_with_trl(me, kind, folder, ours, resume, stop):
    import trl
    from datasets import Dataset

    from spaces.integrations.transformers import CheckpointMixin
    from tests.integrations.test_trl import OPTIONS, count_ones, tokenizer

    trainers.reset_accelerate()
    base, more = getattr(trl, f"{kind}Trainer"), dict(OPTIONS.get(kind, {}))
    if kind == "GRPO":
        # GRPOTrainer keeps this controller's state in a file of its own.
        more |= {"use_adaptive_entropy": True, "entropy_target": 9.0}
    arguments = getattr(trl, f"{kind}Config")(
        str(folder),
        max_steps=4,
        save_steps=2,
        logging_steps=1,
        learning_rate=0.01,
        per_device_train_batch_size=4,
        bf16=False,
        use_cpu=True,
        report_to=[],
        **more,
    )
    column = "text" if kind == "SFT" else "prompt"
    trainer = (type("Ours", (CheckpointMixin, base), {}) if ours else base)(
        trainers.make_model(seed=int(resume), **RANDOM),
        args=arguments,
        train_dataset=Dataset.from_list([{column: f"{n} 2 {n + 3}"} for n in range(16)]),
        processing_class=tokenizer(),
        **({"reward_funcs": count_ones} if kind == "GRPO" else {}),
    )
    stop_at(trainer, stop)
    return finish(trainer, resume), getattr(trainer, "entropy_coef", None)


@pytest.mark.parametrize("kind", ["SFT", "GRPO"])
def test_the_mixin_resumes_trls_trainers(one, tmp_path, kind):
    whole, coefficient = one.run(train_with_trl, kind, tmp_path / "stock", False, False, None)
    one.run(train_with_trl, kind, tmp_path, True, False, 2)
    resumed, found = one.run(train_with_trl, kind, tmp_path, True, True, None)
    assert_same(resumed, whole, first=2)
    assert found == coefficient and (kind == "SFT" or coefficient > 0)
    assert not list(tmp_path.glob("checkpoint-*"))


def keep_a_file(me, folder, resume, stop):
    from spaces.integrations.transformers import SpacesTrainer

    class Own(SpacesTrainer):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            step = self.state.global_step
            path = Path(self._get_output_dir(trial), f"checkpoint-{step}", f"{me.rank}.json")
            path.write_text(json.dumps([me.rank, step]))

        def _load_optimizer_and_scheduler(self, checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)
            self.found = [json.loads(Path(checkpoint, f"{n}.json").read_text()) for n in (0, 1)]

    trainer = make_trainer(folder, cls=Own, max_steps=3)
    stop_at(trainer, stop)
    finish(trainer, resume)
    return getattr(trainer, "found", None)


def test_the_files_of_a_subclass_are_part_of_the_step(two, tmp_path):
    two.run(keep_a_file, tmp_path, None, 2)
    assert two.run(keep_a_file, tmp_path, True, None) == [[[0, 2], [1, 2]]] * 2


def refuse(me, folder):
    from transformers import Trainer, TrainerCallback
    from transformers.integrations import MLflowCallback

    from spaces.integrations.transformers import CheckpointMixin, SpacesTrainer

    class Upload(TrainerCallback):
        def on_save(self, args, state, control, **_):
            saves.append(state.global_step)

    class Stray(SpacesTrainer):
        def _save_checkpoint(self, model, trial):
            Path(self.args.output_dir, "checkpoint-1").mkdir()

    class Flow(MLflowCallback):
        def __init__(self, uploads):
            self._log_artifacts, self._initialized, self._auto_end_run = uploads, False, False

        def setup(self, *_, **__):
            pass

        on_log = setup

    def refused(match, trainer):
        with pytest.raises(spaces.SettingError, match=match):
            trainer.train()
        return trainer.state.global_step

    def with_callback(name, callback):
        return make_trainer(folder / name, own={"callbacks": [callback]}, max_steps=2)

    saves, upload, pushing = [], Upload(), make_trainer(folder)
    pushing.args.push_to_hub = True
    assert refused('hub_strategy="end"', pushing) == 0
    assert refused("Upload.on_save", with_callback("a", upload)) == 0
    assert refused("Flow.on_save", with_callback("a", Flow(uploads=True))) == 0
    assert refused("no resume would read", make_trainer(folder, cls=Stray)) == 1
    upload.needs_checkpoint_folder = False
    with_callback("a", upload).train()
    with_callback("b", Flow(uploads=False)).train()
    assert saves == [1, 2]
    with pytest.raises(spaces.SettingError, match="List CheckpointMixin first"):
        type("Late", (Trainer, CheckpointMixin), {})
    with pytest.raises(spaces.SettingError, match="replaces Two._save_optimizer_and_scheduler"):
        base = type("Two", (Trainer,), {"_save_optimizer_and_scheduler": print})
        type("Ours", (CheckpointMixin, base), {})
    with pytest.raises(spaces.SettingError, match="`persist_steps` is 0"):
        make_trainer(folder, own={"persist_steps": 0})


def test_what_would_go_wrong_is_refused_before_the_first_step(one, tmp_path):
    one.run(refuse, tmp_path)


def export(me, folder):
    from spaces.cli import main

    trainer = make_trainer(folder, max_steps=1)
    result = finish(trainer)
    trainer.save_model(folder / "saved")
    with pytest.raises(SystemExit, match="0"):
        main(["export", f"{folder}/step-1", f"{folder}/exported", "--prefix", "model."])
    for name in ("saved", "exported"):
        found = trainers.weights_of(type(trainer.model).from_pretrained(folder / name))
        torch.testing.assert_close(found, result.weights, rtol=0, atol=0)


def test_the_model_and_a_step_become_folders_for_from_pretrained(one, tmp_path):
    one.run(export, tmp_path)
