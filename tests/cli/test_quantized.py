import json

import pytest
import torch

from spaces import connect
from tests.checkpoint.test_safetensors import load_folder
from tests.cli.test_serve import serve, stop
from tests.sources.quantized_folders import from_pretrained, write
from tests.sources.test_quantized import assert_same, make, small

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fused experts", "mxfp4"])
def test_an_export_dequantizes_only_if_it_is_given_a_dtype(spaces, tmp_path, name):
    folder = make(name, tmp_path / "folder")
    assert spaces("export", folder, tmp_path / "wide", "--dtype", "bfloat16").status == 0
    assert "quantization_config" not in json.loads((tmp_path / "wide/config.json").read_text())
    wanted = from_pretrained(folder).state_dict()
    assert_same(from_pretrained(tmp_path / "wide").state_dict(), wanted)
    assert spaces("export", folder, tmp_path / "same").status == 0
    assert_same(load_folder(tmp_path / "same"), load_folder(folder))
    assert_same(from_pretrained(tmp_path / "same").state_dict(), wanted)


def test_an_export_with_a_dtype_refuses_another_scheme(spaces, tmp_path):
    folder = write(
        tmp_path / "folder", {"a.qweight": torch.ones(2, 2).int()}, {"quant_method": "awq"}
    )
    assert "'awq'" in spaces("export", folder, tmp_path / "out", "--dtype", "float16").failure()
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("no_spaces")
def test_serve_can_dequantize(lab, tmp_path):
    _, weight = small(tmp_path)
    shells, address = serve(lab, tmp_path, 2, "--dequantize")
    with connect(address) as reader:
        reader.pull(found := {})
    assert found.keys() == {"a.weight", "a.bias"}
    assert torch.equal(found["a.weight"], weight.bfloat16())
    for shell in shells:
        stop(shell)
