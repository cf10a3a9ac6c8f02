import torch

from tests.checkpoint.test_safetensors import load_folder
from tests.data import arange


def test_the_commands_read_a_file_of_torch_save(spaces, tmp_path):
    torch.save({"model": {"w": arange(3, 2).T}, "step": 7}, file := tmp_path / "last.pt")
    assert "model.w" in spaces("ls", file).out
    assert spaces("get", file, "step").out == "7\n"
    assert spaces("verify", file).status == spaces("diff", file, file).status == 0
    assert spaces("export", file, tmp_path / "out", "--prefix", "model.").status == 0
    assert torch.equal(load_folder(tmp_path / "out")["w"], arange(3, 2).T)
