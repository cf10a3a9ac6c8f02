"""The checkpoint manager under torchtitan's own Trainer, with its own manager as the oracle."""

import multiprocessing
import os
import pickle
import shutil
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import spaces
from benchmarks import s3
from spaces_core.faults import inject
from tests.frameworks.torchtitan import jobs

# isort: split
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.optimizer.optimizer import ParamGroupConfig
from torchtitan.config import ConfigManager

from spaces.integrations.torchtitan import SpacesCheckpointManager

TP = {"tensor_parallel_degree": 2}
# Two stages on each rank, and so two optimizers.
PIPELINE = {"pipeline_parallel_degree": 2, "pipeline_parallel_schedule": "Interleaved1F1B"}


class Failure(Exception):
    pass


def train(me, assets, dump, options):
    """As torchtitan's `main` does. Gives each step's loss, and a random number drawn after it."""
    options, steps = dict(options), {}
    after_step = options.pop("after_step", lambda trainer: None)
    me.trainer = trainer = jobs.make_trainer(assets, dump, **options)

    def log(step, loss, *args, **kwargs):
        steps[step] = loss, torch.rand(()).item()
        after_step(trainer)

    trainer.metrics_processor.log = log
    try:
        trainer.train()
    finally:
        trainer.close()
    return steps


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def weights(me):
    return {key: whole(value) for key, value in me.trainer.model_parts[0].state_dict().items()}


def contents(path, *tops):
    with spaces.open_checkpoint(path) as saved:
        names = [name for name in saved.names() if not tops or name.split(".")[0] in tops]
        return {name: saved.get_tensor(name).local_copy() for name in names}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(found[key], value, rtol=0, atol=0, msg=key)
        else:
            assert found[key] == value, key


def after(step, steps):
    return {later: result for later, result in steps.items() if later > step}


def losses(steps):
    return {step: loss for step, (loss, _) in steps.items()}


def folders(dump):
    return sorted(path.name for path in Path(dump, "checkpoint").iterdir())


def copy_step(source, step, dump):
    shutil.copytree(f"{source}/checkpoint/step-{step}", f"{dump}/checkpoint/step-{step}")


def fail_in(step):
    def fail(trainer):
        if trainer.step == step:
            trainer.checkpointer.maybe_wait_for_saving()
            raise Failure

    return fail


@pytest.fixture(scope="module")
def assets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assets")
    jobs.write_assets(folder)
    return folder


@pytest.fixture(scope="module")
def run(assets):
    """Gives the last rank's steps, since only the last stage of a pipeline has the losses."""

    def run(job, dump, **options):
        with ThreadPoolExecutor(len(job)) as pool:
            # Every rank is heard out, so that the job can be used again after an error.
            ranks = [pool.submit(process.run, train, assets, dump, options) for process in job]
        return [rank.result() for rank in ranks][-1]

    return run


@pytest.fixture(scope="module")
def one(module_lab):
    return module_lab.group(1)


@pytest.fixture(scope="module")
def two(module_lab):
    return module_lab.group(2)


@pytest.fixture(scope="module")
def stock(run, two, tmp_path_factory):
    """A run of torchtitan's own manager under FSDP2 that never stopped: its folder and steps."""
    dump = tmp_path_factory.mktemp("stock")
    return dump, run(two, dump, stock=True)


@pytest.fixture(scope="module")
def ours(run, two, stock, tmp_path_factory):
    dump = tmp_path_factory.mktemp("ours")
    assert run(two, dump) == stock[1]
    return dump


@pytest.fixture
def memory():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield folder


def test_steps_hold_what_torchtitan_saves(stock, ours):
    assert folders(ours) == folders(stock[0]) == ["step-2", "step-4", "step-6"]
    theirs = contents(stock[0] / "checkpoint/step-4")
    found = contents(ours / "checkpoint/step-4")
    tensors = {
        key if key.startswith("optimizer.") else f"model.{key}": value
        for key, value in theirs.items()
        if isinstance(value, torch.Tensor)
    }
    assert any(".wk." in key for key in tensors)
    assert_same(
        {k: v for k, v in found.items() if k.startswith(("model.", "optimizer.state."))}, tensors
    )


@pytest.mark.parametrize("where", ["storage", "memory"])
def test_a_killed_run_goes_on_as_if_it_had_never_stopped(lab, run, stock, memory, tmp_path, where):
    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def die_in_a_save(trainer):
        if trainer.step == 4:
            trainer.checkpointer.maybe_wait_for_saving()
            trainer.fault = inject("save.written", die)
            trainer.fault.__enter__()

    def die_in_a_step(trainer):
        if trainer.step == 4:
            trainer.checkpointer.maybe_wait_for_saving()
            dist.barrier()
            die()

    options = {"memory_interval": 1, "memory": memory} if where == "memory" else {}
    job = lab.group(2)
    with pytest.raises((EOFError, RuntimeError, spaces.SpacesError)):
        run(job, tmp_path, after_step=die_in_a_step if options else die_in_a_save, **options)
    for process in job:
        process.kill()
    assert spaces.Checkpoints(tmp_path / "checkpoint").steps() == [2]
    # With another seed, nothing can be right by having been made again.
    resumed = run(lab.group(2), tmp_path, seed=1, **options)
    assert resumed == after(3 if options else 2, stock[1])
    assert folders(tmp_path) == ["step-2", "step-4", "step-6"]
    assert not [path for path in Path(memory).rglob("*") if path.is_file() and path.stat().st_size]


def test_memory_outlives_an_exception_and_is_persisted_by_an_early_end(run, one, memory, tmp_path):
    def stop(trainer):
        trainer.should_continue_training = lambda: trainer.step < 5

    options = {"interval": 100, "memory_interval": 1, "memory": memory}
    with pytest.raises(Failure):
        run(one, tmp_path, after_step=fail_in(4), **options)
    assert list(run(one, tmp_path, after_step=stop, **options)) == [4, 5]
    assert folders(tmp_path) == ["step-5"]


def end_workers(me):
    """A loader's worker outlives a rank that is killed, as its parent is the rank's fork server."""
    for worker in multiprocessing.active_children():
        worker.kill()


def test_loaders_with_workers_and_several_optimizers_resume(lab, run, tmp_path, request):
    one = lab.group(1)
    request.addfinalizer(lambda: one.run(end_workers))

    def edit(config):
        config.dataloader.num_workers = 1
        first = ParamGroupConfig(
            pattern="norm", optimizer_name="Adam", optimizer_kwargs={"lr": 0.01}
        )
        config.optimizer.param_groups.insert(0, first)

    expected = run(one, tmp_path / "whole", edit=edit, async_mode="async")
    copy_step(tmp_path / "whole", 2, tmp_path)
    assert run(one, tmp_path, edit=edit, seed=1) == after(2, expected)


def test_it_resumes_a_stock_run_in_its_folder(run, two, stock, tmp_path):
    copy_step(stock[0], 2, tmp_path)
    assert losses(run(two, tmp_path, seed=1, keep_latest_k=2)) == losses(after(2, stock[1]))
    # What the library has not written, it never deletes.
    assert spaces.Checkpoints(tmp_path / "checkpoint").steps() == [2, 4, 6]


def test_fsdp2_resumes_with_tensor_parallelism_on_more_ranks(lab, run, stock, ours, tmp_path):
    copy_step(ours, 2, tmp_path)
    resumed = run(lab.group(4), tmp_path, seed=1, layout=TP)
    assert losses(resumed) == pytest.approx(losses(after(2, stock[1])), rel=1e-5)
    found, expected = (contents(d / "checkpoint/step-6", "model") for d in (tmp_path, ours))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def test_another_data_parallel_degree_needs_the_loader_left_out(run, two, stock, ours, tmp_path):
    results = []
    for source in (ours, stock[0]):
        dump = tmp_path / source.name
        copy_step(source, 4, dump)
        with pytest.raises(
            spaces.LayoutError, match="degree of 2.*exclude_from_loading dataloader"
        ):
            run(two, dump, layout=TP)
        options = {"layout": TP, "exclude_from_loading": ["dataloader"], "stock": source != ours}
        results.append(losses(run(two, dump, **options)))
    assert list(results[0]) == [5, 6] and results[0] == results[1]


def test_pipeline_stages_resume_under_any_split(run, one, two, tmp_path):
    model = {"layers": 4}
    expected = run(two, tmp_path / "whole", layout=PIPELINE, model=model)
    for name in ("same", "single"):
        copy_step(tmp_path / "whole", 2, tmp_path / name)
    assert run(two, tmp_path / "same", layout=PIPELINE, model=model, seed=1) == after(2, expected)
    single = run(one, tmp_path / "single", model=model, seed=1)
    assert losses(single) == pytest.approx(losses(after(2, expected)), rel=1e-5)
    copy_step(tmp_path / "single", 4, tmp_path)
    again = run(two, tmp_path, layout=PIPELINE, model=model, seed=2)
    assert losses(again) == pytest.approx(losses(after(4, expected)), rel=1e-5)


def test_a_step_moves_to_a_plain_fsdp2_loop_and_back(lab, run, two, stock, ours, tmp_path):
    def through_a_loop(me):
        model = jobs.model_config().build()
        for module in (*model.layers.values(), model):
            fully_shard(module)
        state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
        assert spaces.Checkpoints(ours / "checkpoint").restore(state, 4) == 4
        for group in state["optimizer"].param_groups:
            # Such a loop has its own rate, no scheduler, and keys that mean something else.
            group["lr"] = 1.0
            del group["initial_lr"]
        others = {"dataloader": {"position": 7}, "rng": 3}
        spaces.Checkpoints(tmp_path / "checkpoint").save(state | others, 4)

    lab.group(3).run(through_a_loop)
    found, expected = (
        {
            key: value
            for key, value in contents(dump / "checkpoint/step-4", "model", "optimizer").items()
            if "param_groups" not in key
        }
        for dump in (tmp_path, ours)
    )
    assert_same(found, expected)
    copy_step(stock[0], 4, tmp_path / "stock")
    oracle = run(two, tmp_path / "stock", stock=True, exclude_from_loading=["dataloader"])
    with pytest.raises(spaces.CheckpointError, match="first 4 steps.*exclude_from_loading data"):
        run(two, tmp_path, seed=1)
    resumed = run(two, tmp_path, seed=1, exclude_from_loading=["dataloader"])
    assert losses(resumed) == losses(oracle)


def test_the_schedule_of_saves_and_going_back(run, one, tmp_path):
    options = {"interval": 3, "enable_first_step_checkpoint": True, "steps": 7}
    first = run(one, tmp_path, async_mode="disabled", keep_latest_k=0, **options)
    assert folders(tmp_path) == ["step-1", "step-3", "step-6", "step-7"]
    assert run(one, tmp_path, load_step=1, load_only=True, **options) == after(1, first)
    assert len(folders(tmp_path)) == 4
    with pytest.raises(spaces.CheckpointError, match="has no step 2"):
        run(one, tmp_path, load_step=2, **options)
    assert run(one, tmp_path, load_step=3, keep_latest_k=2, **options) == after(3, first)
    assert folders(tmp_path) == ["abandoned-step-6", "abandoned-step-7", "step-6", "step-7"]


def test_a_damaged_step_is_passed_over(run, two, stock, ours, tmp_path):
    for step in (2, 4):
        copy_step(ours, step, tmp_path)
    largest = max((tmp_path / "checkpoint/step-4").glob("*.distcp"), key=os.path.getsize)
    data = bytearray(largest.read_bytes())
    data[len(data) // 4 : len(data) // 2] = bytes(len(data) // 2 - len(data) // 4)
    largest.write_bytes(data)
    assert run(two, tmp_path) == after(2, stock[1])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"initial_load_model_only": False},
        {"initial_load_model_only": False, "exclude_from_loading": ["optimizer", "train_state"]},
        {"initial_load_model_only": False, "exclude_from_loading": ["lr_scheduler"]},
    ],
    ids=["model", "all", "no optimizer", "no scheduler"],
)
def test_an_initial_load_does_what_torchtitans_does(run, two, stock, ours, tmp_path, options):
    def start_from(source, **more):
        path = f"{source}/checkpoint/step-2"
        steps = run(
            two, tmp_path, initial_load_path=path, load_only=True, steps=4, **options, **more
        )
        return losses(steps)

    expected = start_from(stock[0], stock=True)
    assert start_from(ours, seed=1) == start_from(stock[0], seed=1) == expected


def test_the_last_save_of_the_model_alone_is_torchtitans(run, two, tmp_path):
    options = {"steps": 2, "last_save_model_only": True, "export_dtype": "bfloat16"}
    paths = {}
    for name in ("ours", "stock"):
        run(two, tmp_path / name, stock=name == "stock", **options)
        paths[name] = f"{tmp_path}/{name}/checkpoint/step-2"
    assert_same(contents(paths["ours"]), contents(paths["stock"]))
    options = {"steps": 1, "load_only": True, "initial_load_path": paths["ours"]}
    assert run(two, tmp_path, **options) == run(two, tmp_path, stock=True, **options)
    with pytest.raises(spaces.CheckpointError, match="last_save_model_only"):
        run(two, tmp_path / "ours")


def test_a_seed_checkpoint_gives_only_its_weights(assets, run, one, two, tmp_path):
    def make_seed(me):
        options = {"create_seed_checkpoint": True, "last_save_model_only": True}
        me.trainer = jobs.make_trainer(assets, tmp_path, seed=5, **options)
        me.trainer.checkpointer.save(curr_step=0, last_step=True)
        me.trainer.close()
        return weights(me)

    (expected,) = one.run(make_seed)
    run(two, tmp_path, steps=0)
    assert_same(two.run(weights)[0], expected)


def test_hugging_face_folders_are_torchtitans(run, two, tmp_path):
    options = {"steps": 2, "last_save_model_only": True, "last_save_in_hf": True}
    files = {}
    for name in ("stock", "ours"):
        run(two, tmp_path / name, stock=name == "stock", **options)
        found = (tmp_path / name / "checkpoint/step-2").glob("*.safetensors")
        files[name] = {key: value for file in found for key, value in load_file(file).items()}
    assert "model.layers.0.self_attn.k_proj.weight" in files["ours"]
    assert_same(files["ours"], files["stock"])
    expected = two.run(weights)[0]
    path = f"{tmp_path}/stock/checkpoint/step-2"
    for layout, is_quantized in ({}, False), (TP, False), ({}, True):
        options = {"initial_load_in_hf": True, "initial_load_in_hf_quantized": is_quantized}
        run(two, tmp_path, steps=0, seed=1, layout=layout, initial_load_path=path, **options)
        assert_same(two.run(weights)[0], expected)


def test_a_run_in_a_bucket(lab, run, stock, tmp_path, monkeypatch):
    if not s3.is_installed():
        pytest.skip(s3.MISSING)
    with s3.serve() as endpoint:
        for name, value in s3.client_environment(endpoint).items():
            monkeypatch.setenv(name, value)
        job, folder = lab.group(2), f"s3://{s3.BUCKET}/run"
        with pytest.raises(Failure):
            run(job, tmp_path, folder=folder, after_step=fail_in(3))
        assert run(job, tmp_path, folder=folder, seed=1, keep_latest_k=2) == after(2, stock[1])
        assert spaces.Checkpoints(folder).steps() == [4, 6]


def test_a_failed_background_save_stops_the_run(run, one, tmp_path):
    def fail(*_):
        raise OSError(28, "No space left on device")

    def fill_the_disk(trainer):
        if trainer.step == 1:
            trainer.fault = inject("save.write", fail)
            trainer.fault.__enter__()

    try:
        with pytest.raises(OSError, match="No space left"):
            run(one, tmp_path, after_step=fill_the_disk)
    finally:
        one.run(lambda me: me.trainer.fault.__exit__(None, None, None))
    assert one.run(lambda me: me.trainer.step) == [4]


def test_a_loaders_pickle_runs_no_code_without_trust(run, one, tmp_path):
    class Marks:
        def __reduce__(self):
            return os.mkdir, (f"{tmp_path}/ran",)

    run(one, tmp_path / "source", steps=2, stock=True)
    state = contents(tmp_path / "source/checkpoint/step-2")
    own = pickle.loads(state["dataloader.dp_rank_0"])
    state["dataloader.dp_rank_0"] = pickle.dumps(own | {"extra": Marks()})
    dcp.save(state, checkpoint_id=tmp_path / "checkpoint/step-2", no_dist=True)
    with pytest.raises(spaces.CheckpointError, match="checkpoint.trust"):
        run(one, tmp_path, steps=3)
    assert not (tmp_path / "ran").exists()
    assert list(run(one, tmp_path, steps=3, trust=True)) == [3]
    assert (tmp_path / "ran").exists()


def test_options_that_cannot_work_are_refused_by_name(run, one, ours, tmp_path):
    with pytest.raises(spaces.SettingError, match=r"exclude_from_loading has \['loader'\]"):
        run(one, tmp_path, exclude_from_loading=["loader"])
    with pytest.raises(spaces.SettingError, match="'train_state'.*initial_load_path"):
        run(one, ours, exclude_from_loading=["train_state"])
    with pytest.raises(spaces.SpacesError, match="nowhere"):
        run(one, tmp_path, initial_load_path=f"{tmp_path}/nowhere")
    with pytest.raises(spaces.LayoutError, match="layers.1"):
        run(one, ours, model={"layers": 1}, exclude_from_loading=["dataloader"])

    @dataclass(kw_only=True, slots=True)
    class Other(CheckpointManager.Config):
        quorum: int = 1

    with pytest.raises(spaces.SettingError, match="quorum"):
        SpacesCheckpointManager.Config.like(Other())


def small_llama():
    """An entry of a config registry, as in the manual."""
    config = jobs.llama3_debugmodel()
    config.checkpoint = SpacesCheckpointManager.Config.like(config.checkpoint, enable=True)
    return config


def test_the_command_line_chooses_the_manager_and_sets_its_options():
    flags = f"--module {__name__} --config small_llama --checkpoint.memory_interval 5"
    parsed = ConfigManager().parse_args([*flags.split(), "--checkpoint.trust"]).checkpoint
    assert (parsed.memory_interval, parsed.trust, parsed.interval) == (5, True, 10)
    assert parsed._owner is SpacesCheckpointManager
