"""An export can be served as it is: it has the tokenizer of the folder that the run began with."""

import copy
import json
import pickle
import shutil

import pytest
import torch

from spaces import Checkpoints, load, save, save_async
from tests.checkpoint.test_huggingface import assert_same_folder, build

transformers = pytest.importorskip("transformers")

CHAT = [{"role": "user", "content": "a b"}]


def tokenizer(words="a b <end> <other>", **options):
    from tokenizers import Tokenizer, models, pre_tokenizers

    inner = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words.split())}, "a"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    templates = {"default": "{{ messages[0].content }} <end>", "tool_use": "b"}
    options = {"eos_token": "<end>", "chat_template": templates} | options
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **options)


@pytest.fixture
def start(tmp_path):
    """A model's folder. `wanted` is a copy of all that an export of it should have."""
    folder, model = tmp_path / "start", build("mixtral")
    model.generation_config.eos_token_id = [2, 7]
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"size": 8}')
    (folder / "tokenizer.model").write_bytes(bytes(range(256)))
    shutil.copytree(folder, tmp_path / "wanted")
    for name in ("README.md", "tokenization_mine.py", "trainer_state.json", "quantize_config.json"):
        (folder / name).write_text("{}")
    return folder


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def assert_servable(folder):
    assert_same_folder(folder, folder.parent / "wanted")
    found, wanted = files_in(folder), files_in(folder.parent / "wanted")
    assert found.keys() == wanted.keys()
    rewritten = {"model.safetensors", "config.json", "generation_config.json"}
    assert all(found[name] == wanted[name] for name in wanted.keys() - rewritten)
    opened = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    assert opened.apply_chat_template(CHAT)["input_ids"] == [0, 1, 2]


def started(how, folder):
    if how == "from_pretrained":
        return transformers.AutoModelForCausalLM.from_pretrained(folder)
    load(model := build("mixtral", 1), folder)
    return model


@pytest.mark.parametrize("how", ["load", "from_pretrained"])
def test_every_export_has_the_tokenizer_even_once_the_folder_is_gone(
    spaces, space, tmp_path, start, how
):
    model = started(how, start)
    Checkpoints(tmp_path / "run").save({"model": model}, 1)
    shutil.rmtree(start)
    save(copy.deepcopy(model), tmp_path / "direct", format="hf")
    Checkpoints(tmp_path / "run").restore({"model": (resumed := build("mixtral", 2))})
    save_async(resumed, tmp_path / "resumed", format="hf").result()
    save({"model": resumed}, tmp_path / "second")
    space.register_module(model, "live.")
    space.snapshot(resumed, "frozen.")
    spaces("export", tmp_path / "second", tmp_path / "checkpoint").lines()
    for name in ("live", "frozen"):
        spaces("export", space.address, tmp_path / name, "--prefix", f"{name}.").lines()
    for name in ("direct", "resumed", "checkpoint", "live", "frozen"):
        assert_servable(tmp_path / name)
    assert len(space.names()) == 2 * len(model.state_dict())
    assert b"spaces." not in pickle.dumps(vars(model)["_spaces_companions"])


def test_a_space_follows_a_later_load_and_changed_settings(spaces, space, tmp_path, start):
    space.register_module(model := build("mixtral", 1))
    load(model, start)
    spaces("export", space.address, tmp_path / "loaded").lines()
    assert_servable(tmp_path / "loaded")
    with space.update():
        model.generation_config.eos_token_id.append(9)
    spaces("export", space.address, tmp_path / "changed").lines()
    settings = json.loads((tmp_path / "changed" / "generation_config.json").read_text())
    assert settings["eos_token_id"] == [2, 7, 9]


def test_the_command_takes_it_from_a_folder_or_from_beside_the_config(spaces, tmp_path, start):
    save(build("mixtral").state_dict(), tmp_path / "plain")
    spaces("export", start, tmp_path / "copy").lines()
    spaces("export", tmp_path / "plain", tmp_path / "folder", "--config", start).lines()
    config = start / "config.json"
    spaces("export", tmp_path / "plain", tmp_path / "file", "--config", config).lines()
    for name in ("copy", "folder", "file"):
        assert_servable(tmp_path / name)


@pytest.mark.slow
def test_a_model_that_only_a_later_rank_has_keeps_its_tokenizer(spaces, group, tmp_path, start):
    def run(me):
        save({"model": started("load", start)} if me.rank else {"step": 1}, tmp_path / "saved")

    group(2).run(run)
    spaces("export", tmp_path / "saved", tmp_path / "out").lines()
    assert_servable(tmp_path / "out")


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_tokenizer_that_the_user_saves_into_the_export_wins(tmp_path, start, when):
    """Most folders on the Hub have this older form, whose extra file can override the config."""
    config = json.loads((start / "tokenizer_config.json").read_text())
    (start / "tokenizer_config.json").write_text(json.dumps(config | {"added_tokens_decoder": {}}))
    (start / "special_tokens_map.json").write_text('{"eos_token": "<end>"}')
    own, out = tokenizer("b a <end> <other>", eos_token="<other>"), tmp_path / "out"
    if when == "before":
        own.save_pretrained(out)
    save(started("load", start), out, format="hf")
    if when == "after":
        own.save_pretrained(out)
    found = transformers.PreTrainedTokenizerFast.from_pretrained(out)
    assert (found.eos_token, found.get_vocab()) == ("<other>", own.get_vocab())
    assert (out / "preprocessor_config.json").exists()


def test_a_model_from_the_hub_has_the_tokenizer_in_its_cache(tmp_path, start, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    snapshots = tmp_path / "cache" / "models--team--tiny" / "snapshots"
    shutil.copytree(start, snapshots / ("a" * 40))
    model, other = (started("from_pretrained", start) for _ in range(2))
    model.name_or_path = other.name_or_path = "team/tiny"
    save(model, tmp_path / "out", format="hf")
    assert_servable(tmp_path / "out")
    tokenizer("b a <end>").save_pretrained(snapshots / ("b" * 40))
    with pytest.warns(UserWarning, match="several revisions of tokenizer.json"):
        save(other, tmp_path / "unsure", format="hf")
    assert not (tmp_path / "unsure" / "tokenizer.json").exists()


def test_a_path_in_a_config_is_not_followed(tmp_path, start):
    config = build("llama").config.to_dict() | {"_name_or_path": str(start)}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_dict(config))
    save(model, tmp_path / "out", format="hf")
    assert not (tmp_path / "out" / "tokenizer.json").exists()


def test_a_tokenizer_past_the_limit_does_not_stop_a_load(start):
    with open(start / "tokenizer.json", "wb") as file:
        file.truncate(8 << 30)
    with pytest.warns(UserWarning, match="exports will lack it.*the limit is"):
        model = started("load", start)
    assert torch.equal(model.lm_head.weight, build("mixtral").lm_head.weight)
