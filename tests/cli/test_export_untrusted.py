"""`spaces export` of configs and checkpoints that someone else has made."""

import base64
import json
import zlib

import pytest
import torch

import spaces as library
from spaces.adapters import companions, huggingface
from tests.caps import cap
from tests.checkpoint.test_huggingface import build
from tests.cli.conftest import Shell

transformers = pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with a Llama's files in `hf`, and its bare state dict in `plain`."""
    folder = tmp_path_factory.mktemp("saved")
    (model := build("llama")).save_pretrained(folder / "hf")
    library.save(model.state_dict(), folder / "plain")
    return folder


@pytest.fixture(scope="module")
def capped(module_lab, saved):
    """The command, with 256 MiB and 20 s of CPU for all the tests here, beyond its imports."""
    shell = Shell(module_lab.process())
    shell("export", saved / "plain", saved / "warm", "--config", saved / "hf").lines()
    shell.process.run(cap, 256 << 20, 20)
    return shell


def config_with(saved, **changes):
    return json.dumps(json.loads((saved / "hf" / "config.json").read_text()) | changes)


def refusal(command, saved, tmp_path, text=None):
    if text is not None:
        (tmp_path / "config.json").write_text(text)
    line = command("export", saved / "plain", tmp_path / "out", "--config", tmp_path).failure()
    assert not (tmp_path / "out").exists()
    return line


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"vocab_size": "32"}, "'vocab_size' expected int, got str"),
        ({"hidden_act": "swishy"}, "'hidden_act' is 'swishy', which transformers does not know"),
        ({"num_attention_heads": 0}, "ZeroDivisionError"),
        ({"architectures": ["pipeline"]}, "'architectures' must name the class"),
        ({"architectures": None}, "'architectures' must name the class"),
        ({"num_hidden_layers": 10**9}, "'num_hidden_layers' to 1000000000, and the limit is 4,096"),
        ({"text_config": {"depths": [2, 10**9]}}, "'depths' to 1000000000"),
        ({"num_labels": 10**9}, "'num_labels' to 1000000000"),
        ({"num_hidden_layers": 4000}, "weights or more, and the limit is"),
        ({"backbone": "someone/model"}, "which would be downloaded"),
    ],
)
def test_a_bad_config_gets_one_line_with_its_cause(capped, saved, tmp_path, changes, cause):
    assert cause in refusal(capped, saved, tmp_path, config_with(saved, **changes))


def test_a_huge_or_nested_config_is_refused(capped, saved, tmp_path):
    assert "must hold a JSON object" in refusal(capped, saved, tmp_path, "[]")
    assert "not valid JSON" in refusal(capped, saved, tmp_path, "{")
    assert "levels deep" in refusal(capped, saved, tmp_path, '{"a":' * 10**5 + "1" + "}" * 10**5)
    with open(tmp_path / "config.json", "wb") as file:
        file.truncate(8 << 30)
    assert "8,589,934,592 bytes, and the limit is" in refusal(capped, saved, tmp_path)


def bomb():
    stream = zlib.compressobj(1)
    blocks = [stream.compress(bytes(1 << 20)) for _ in range(300)]
    return base64.b64encode(b"".join([*blocks, stream.flush()])).decode()


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (lambda: {"../notes.txt": "gone"}, "'../notes.txt', which is not a config"),
        (lambda: {"sitecustomize.py": "pass"}, "which is not a config"),
        (lambda: {"companions": companions.pack({"../vocab.txt": b""})}, "not a tokenizer's file"),
        (lambda: {"companions": companions.pack({"/tmp/vocab.txt": b""})}, "not a tokenizer's"),
        (lambda: {"companions": companions.pack({"tokenizer.py": b""})}, "not a tokenizer's"),
        (lambda: {"companions": companions.pack({"vocab.txt": b"a"})[:-8]}, "is damaged"),
        (lambda: {"companions": bomb()}, "bytes or more, and the limit is"),
    ],
)
def test_a_checkpoint_chooses_no_path(capped, tmp_path, monkeypatch, files, cause):
    honest = huggingface.config_files
    monkeypatch.setattr(huggingface, "config_files", lambda *given: honest(*given) | files())
    library.save(build("llama"), tmp_path / "saved")
    (tmp_path / "notes.txt").write_text("mine")
    assert cause in capped("export", tmp_path / "saved", tmp_path / "out").failure()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["notes.txt", "saved"]
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_no_config_loads_code(saved, tmp_path, monkeypatch):
    from transformers.integrations import hub_kernels
    from transformers.models.rwkv import modeling_rwkv

    fetched = []
    monkeypatch.setattr(hub_kernels, "get_kernel", lambda name, **_: fetched.append(name))
    # With these, the constructor asks the Hub for a kernel.
    monkeypatch.setattr(modeling_rwkv, "is_ninja_available", lambda: True)
    monkeypatch.setattr(modeling_rwkv, "is_torch_cuda_available", lambda: True)
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "vocab_size": 8}
    rwkv = transformers.RwkvConfig(architectures=["RwkvModel"], **sizes)
    remote = dict.fromkeys(["attn_implementation", "_attn_implementation"], "someone/kernel")
    remote |= {"auto_map": {"AutoConfig": "someone/model--code.Config"}, "trust_remote_code": True}
    for config in (rwkv.to_json_string(), config_with(saved, **remote)):
        assert huggingface.without_weights(config).config._attn_implementation == "eager"
    assert not fetched
    transformers.RwkvModel(rwkv)
    assert fetched


def test_plain_weights_are_not_exported_as_quantized(spaces, tmp_path):
    (model := build("mixtral")).save_pretrained(tmp_path / "wanted")
    model.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [4, 4]}
    model.config.transformers_weights = "other.safetensors"
    library.save(model, tmp_path / "direct", format="hf")
    library.save(model, tmp_path / "saved")
    spaces("export", tmp_path / "saved", tmp_path / "command").lines()
    for name in ("direct", "command"):
        assert "quantization" not in (tmp_path / name / "config.json").read_text()
        found = type(model).from_pretrained(tmp_path / name)
        assert torch.equal(found.lm_head.weight, model.lm_head.weight)
