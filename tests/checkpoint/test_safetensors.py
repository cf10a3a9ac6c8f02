import json
import threading

import pytest
import torch
from safetensors.torch import load_file

import spaces
from spaces.checkpoint.exporting import ModelExport
from spaces.checkpoint.save import batches
from spaces.checkpoint.writers import safetensors as safetensors_writer
from spaces.reader import source_of_reader
from spaces.sources.safetensors import header as safetensors_header
from spaces.storage.locations import locate
from tests.data import arange, same_bits


def load_folder(folder):
    return {k: t for path in folder.glob("*.safetensors") for k, t in load_file(path).items()}


def export(reader, folder, progress=lambda *_: None):
    catalog = (source := source_of_reader(reader)).catalog()
    views = {n: catalog.whole(n) for n in catalog.tensor_names() if not n.startswith("tick")}
    with source.pin(list(views.values())) as pin:
        ModelExport(pin, views, {}).write(locate(folder), progress)
    return pin.version


def small_gpt2(seed):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(seed)
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 16, "n_positions": 8, "vocab_size": 33}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()


def test_from_pretrained_opens_what_one_rank_or_several_saved(lab, tmp_path):
    model, tokens = small_gpt2(0), torch.tensor([[1, 5, 32]])

    def run(me, whole):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard, distribute_tensor

        mesh = init_device_mesh("cpu", (2,))
        state = {key: distribute_tensor(tensor, mesh, [Shard(0)]) for key, tensor in whole.items()}
        spaces.save(state, tmp_path / "two", policy="in_place", format="safetensors")

    for name in ("one", "two"):
        model.config.save_pretrained(tmp_path / name)
    spaces.save(model, tmp_path / "one", format="safetensors")
    lab.group(2).run(run, model.state_dict())
    assert {path.name for path in (tmp_path / "one").iterdir()} == {
        "config.json",
        "model.safetensors",
    }
    assert (tmp_path / "two" / "model-00002-of-00002.safetensors").exists()
    for name in ("one", "two"):
        loaded, notes = type(model).from_pretrained(tmp_path / name, output_loading_info=True)
        assert not any(notes.values())
        assert torch.equal(loaded(tokens).logits, model(tokens).logits)


def test_every_dtype_and_shape_survives_in_shards(space, tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors_writer, "SHARD_BYTES", 100)
    noise = torch.randint(2, (3, 16), dtype=torch.uint8)
    tensors = {name: noise.view(getattr(torch, name)) for name in safetensors_header.DTYPES}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.empty(0, 3), "größe": arange(4, 3).T}
    for name, tensor in tensors.items():
        space.register(name, tensor)
    calls = []
    assert export(space, tmp_path, lambda *call: calls.append(call)) == 0

    total = sum(tensor.nbytes for tensor in tensors.values())
    listing = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert calls[-1] == (total, total) and listing["metadata"] == {"total_size": total}
    assert listing["weight_map"].keys() == tensors.keys()
    assert len(set(listing["weight_map"].values())) > 5
    for name, file in listing["weight_map"].items():
        assert same_bits(load_file(tmp_path / file)[name], tensors[name])
    spaces.load(loaded := {}, tmp_path)
    assert all(same_bits(loaded[name], tensor) for name, tensor in tensors.items())


def test_it_refuses_to_overwrite(tmp_path):
    spaces.save({"x": arange(3)}, tmp_path, format="safetensors")
    with pytest.raises(spaces.SpacesError, match="already holds model.safetensors"):
        spaces.save({"x": arange(4)}, tmp_path, format="safetensors")
    assert torch.equal(load_folder(tmp_path)["x"], arange(3))


def test_what_the_format_cannot_hold_is_named(tmp_path):
    state = {"x": arange(3), "step": 3, "wide": arange(2, dtype=torch.complex128)}
    with pytest.raises(spaces.SpacesError, match=r"'step' \(not a tensor\), 'wide' \(complex128"):
        spaces.save(state, tmp_path / "out", format="safetensors")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_an_interrupted_export_leaves_nothing(space, tmp_path, monkeypatch, error):
    monkeypatch.setattr(safetensors_writer, "SHARD_BYTES", 1000)
    monkeypatch.setattr(batches, "BATCH_BYTES", 256)
    space.register_state_dict({str(index): row for index, row in enumerate(arange(8, 200))})

    def progress(done, total):
        if done > total / 2:
            raise error

    with pytest.raises(error):
        export(space, tmp_path / "new" / "folder", progress)
    assert not list(tmp_path.iterdir())
    with space.update():
        pass


def test_an_outside_export_of_a_running_job_has_one_version(lab, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "BATCH_BYTES", 4096)
    job = lab.job(2)

    def start(me):
        me.piece = torch.zeros(8, 1024)
        me.space.register_shard("x", (16, 1024), (8 * me.rank, 0), (8, 1024), me.piece)
        other = me.space.get_tensor(f"tick{1 - me.rank}")
        me.space.snapshot({f"tick{me.rank}": torch.zeros(())})

        def train():
            for step in range(1, 10**6):
                with me.space.update(step):
                    me.piece.fill_(step)
                me.space.snapshot({f"tick{me.rank}": torch.tensor(float(step))})
                while other.local_copy() < step:
                    pass

        threading.Thread(target=train, daemon=True).start()
        return me.space.address, me.space.token

    reader = lab.keep(spaces.connect(*job.run(start)[0]))
    for attempt in range(3):
        version = export(reader, tmp_path / str(attempt))
        assert load_folder(tmp_path / str(attempt))["x"].unique().tolist() == [version]
    assert version > 0
