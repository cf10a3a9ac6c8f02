"""Hugging Face's Trainer, with a reader that looks at every step."""

import importlib
import json
import sys
import threading
from contextlib import suppress
from importlib import metadata

import pytest
import torch

import spaces
from tests.checkpoint.test_huggingface import build


def train(me, folder, resume, steps, stop_after=None, **options):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    from spaces.integrations.transformers import PublishCallback

    model, copy, seen = build("llama"), build("llama", 1).bfloat16(), []
    data = [dict.fromkeys(("input_ids", "labels"), torch.arange(8) + n) for n in range(20)]
    arguments = TrainingArguments(
        folder,
        max_steps=steps,
        save_steps=3,
        learning_rate=0.1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
        **options,
    )

    class Look(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            version = reader.pull(copy, "policy.").version
            is_now = torch.equal(copy.lm_head.weight, model.lm_head.weight.bfloat16())
            assert is_now == (version == state.global_step)
            seen.append(version)

        def on_evaluate(self, args, state, control, **_):
            control.should_training_stop = state.global_step == stop_after

        def on_train_end(self, args, state, control, **_):
            seen.append(reader.pull(copy, "policy.").version)

    with spaces.Spaces() as space, spaces.connect(space.address) as reader:
        callbacks = [PublishCallback(space, "policy.", every=2, dtype=torch.bfloat16), Look()]
        Trainer(
            model, arguments, train_dataset=data, eval_dataset=data[:2], callbacks=callbacks
        ).train(resume)
    return seen


@pytest.mark.slow
def test_versions_are_global_steps_also_after_a_resume(lab, tmp_path):
    process = lab.process()
    assert process.run(train, tmp_path, None, 3) == [0, 0, 2, 3]
    assert process.run(train, tmp_path, True, 7) == [3, 4, 4, 6, 7]


@pytest.mark.slow
@pytest.mark.parametrize("best", [False, True])
def test_the_last_step_is_published_when_an_evaluation_ends_the_run(lab, tmp_path, best):
    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": best}
    assert lab.process().run(lambda me: train(me, tmp_path, None, 20, 5, **options))[-1] == 5


def test_bad_arguments_are_named(space):
    from spaces.integrations._publishing import Publishing

    with pytest.raises(spaces.ArgumentError, match="must be a Spaces"):
        Publishing("127.0.0.1:1")
    with pytest.raises(spaces.SettingError, match="`every` is 0"):
        Publishing(space, every=0)


@pytest.mark.parametrize(
    "name", ["transformers", "accelerate", "lightning", "torchft", "vllm.backend"]
)
@pytest.mark.parametrize("found", [None, "0.1.9"])
def test_a_missing_or_old_framework_says_what_to_install(monkeypatch, name, found):
    def version(package):
        if found is None:
            raise metadata.PackageNotFoundError(package)
        return found

    monkeypatch.setattr(metadata, "version", version)
    monkeypatch.delitem(sys.modules, f"spaces.integrations.{name}", raising=False)
    with pytest.raises(ImportError, match=rf"tensor-spaces\[{name.partition('.')[0]}\]"):
        importlib.import_module(f"spaces.integrations.{name}")


def test_a_published_model_has_the_views_of_its_files(space, tmp_path):
    from tests.checkpoint.test_safetensors import load_folder

    (model := build("mixtral")).save_pretrained(tmp_path)
    config, files = (tmp_path / "config.json").read_text(), load_folder(tmp_path)
    views = spaces.pretrained_views(own := space.register_module(model), config)
    assert views.keys() == files.keys()
    assert all(torch.equal(views[key].local_copy(), files[key]) for key in files)
    assert spaces.pretrained_views(views, config).keys() == views.keys()
    stray = {"model.layers.0.inv_freq": own["lm_head.weight"]}
    for form, left_out in ((own, "0.self_attn.v_proj"), (views, "1.block_sparse_moe.experts.3")):
        lacking = {key: view for key, view in form.items() if left_out not in key}
        with pytest.raises(spaces.TensorNotFoundError, match=f"also has .*{left_out}"):
            spaces.pretrained_views(lacking | stray, config)
    with pytest.raises(spaces.LayoutError, match=r"is \[11, 24, 16\], not"):
        spaces.pretrained_views(own, json.dumps(json.loads(config) | {"intermediate_size": 6}))


def fail_or_finish(me, folder, framework):
    """What a follower sees of a training that ends, and of one whose error the program catches."""
    model, outcomes = build("llama"), []

    def check(*_):
        if outcomes:
            raise MemoryError

    model.register_forward_pre_hook(check)
    for _ in range(2):
        space = spaces.Spaces()
        versions = spaces.connect(space.address).versions(every=10, timeout=0.2)
        with suppress(MemoryError):
            framework(model, space, folder)
        closing = threading.Thread(target=space.close)
        closing.start()
        try:
            outcomes.append(list(versions))
        except spaces.PeerUnavailableError:
            outcomes.append("crash")
        closing.join()
    return outcomes


def _with_transformers(model, space, folder):
    from transformers import Trainer, TrainingArguments

    from spaces.integrations.transformers import PublishCallback

    data = [dict.fromkeys(("input_ids", "labels"), torch.arange(8))]
    arguments = TrainingArguments(folder, max_steps=3, report_to=[], use_cpu=True)
    Trainer(
        model, arguments, train_dataset=data, callbacks=[PublishCallback(space, every=2)]
    ).train()


@pytest.mark.slow
def test_followers_tell_a_finished_training_from_one_that_has_raised(lab, tmp_path):
    assert lab.process().run(fail_or_finish, tmp_path, _with_transformers) == [[3], "crash"]
