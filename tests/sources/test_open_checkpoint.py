"""`open_checkpoint`: a checkpoint of any format reads as a space does."""

import os
import secrets
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import spaces
from benchmarks import s3
from spaces.adapters.shards import BoxShard
from spaces_core.faults import inject
from spaces_core.geometry.boxes import Box
from tests.data import arange
from tests.gpu.kernels import slow_kernel

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def state(start=0):
    return {"model.w": arange(6, 4) + start, "model.b": arange(4) + start, "no": torch.empty(0)}


def save_in_place(tensors, folder):
    """As a copy over the old file does, where the library itself would replace it."""
    save_file(tensors, folder / "new")
    (folder / "model.safetensors").write_bytes((folder / "new").read_bytes())
    os.utime(folder / "model.safetensors", ns=(0, int(tensors["model.b"][0])))
    (folder / "new").unlink()


SAVERS = {
    "ours": spaces.save,
    "stock": lambda tensors, folder: dcp.save(tensors, checkpoint_id=folder),
    "safetensors": save_in_place,
}
in_every_format = pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)


def check_views(saved):
    whole, view = arange(6, 4), saved.get_tensor("model.w")
    assert (view.shape, view.dtype) == (whole.shape, whole.dtype)
    for take in (
        lambda t, _: t,
        lambda t, _: t[1:5, 2],
        lambda t, _: t[::2, 1::2].T,
        lambda t, _: t[3:3],
        lambda t, _: t.reshape(3, 8)[1:],
        lambda t, join: join.cat([t[::3], t[1:2], t[::3]]),
        lambda t, join: join.stack([t[0], t[5]], 1),
    ):
        assert torch.equal(take(view, spaces).local_copy(), take(whole, torch))
    out = torch.zeros(4, 6, dtype=torch.float64).T
    assert view.to_local_async(out, dtype=torch.float64).result() is out
    assert torch.equal(out, whole.double())
    assert np.asarray(view[2]).tolist() == whole[2].tolist()
    with saved.pin("model.") as pinned:
        assert (pinned.version, pinned.names()) == (0, ["b", "w"])
        assert torch.equal(dict(pinned.items())["w"], whole)
        assert torch.equal(pinned.read(view[4]), whole[4])
        assert pinned.pull(target := {"b": torch.zeros(4)}).version == 0
        assert torch.equal(target["b"], arange(4))
    target, told = {"b": torch.zeros(4, dtype=torch.float16), "t": torch.zeros(4, 3)}, []
    report = saved.pull(
        target, "model.", {"t": view[::2].T}, cast=True, progress=lambda *done: told.append(done)
    )
    assert (report.bytes_by_route, told[-1]) == ({"file": 64}, (64, 64))
    assert torch.equal(target["t"], whole[::2].T)
    assert torch.equal(target["b"], arange(4).half())
    saved.pull(everything := {}, "model.")
    assert everything.keys() == {"b", "w"}


@in_every_format
def test_views_slice_and_fetch(tmp_path, save):
    save(state(), tmp_path)
    with spaces.open_checkpoint(tmp_path) as saved:
        assert saved.names() == ["model.b", "model.w", "no"]
        check_views(saved)
        spaces.load(
            loaded := {"t": torch.zeros(4, 6)}, saved, mapping={"t": saved.get_tensor("model.w").T}
        )
        assert torch.equal(loaded["t"], arange(6, 4).T)
        assert spaces.compare(saved.get_tensor("model.w"), arange(6, 4)).identical
        with pytest.raises(spaces.TensorNotFoundError, match="does not hold 'w'"):
            saved.get_tensor("w")
        for call in saved.get_tensor("no").locality, saved.get_tensor("no").handle:
            with pytest.raises(spaces.ArgumentError, match="view of a running space"):
                call()


def test_a_view_spans_the_files_of_several_ranks(tmp_path, lab):
    def save(me):
        box = Box((3 * me.rank, 0), (3, 4))
        shard = BoxShard((6, 4), box, arange(6, 4)[3 * me.rank : 3 * me.rank + 3])
        spaces.save(state() | {"model.w": shard}, tmp_path)

    lab.group(2).run(save)
    with spaces.open_checkpoint(tmp_path) as saved:
        check_views(saved)


def test_nothing_can_be_read_after_the_block(tmp_path):
    spaces.save(state() | {"step": 3}, tmp_path)
    with spaces.open_checkpoint(tmp_path) as saved:
        view, value = saved.get_tensor("model.w"), saved.get_tensor("step")
        pinned = (pin := saved.pin()).__enter__()
    for call in (
        saved.names,
        partial(saved.get_tensor, "no"),
        view[0].local_copy,
        view.to_local_async,
        value.local_copy,
        partial(pinned.read, "model.w"),
        saved.pin,
    ):
        with pytest.raises(spaces.ClosedError, match="inside the `with` block"):
            call()
    pin.__exit__(None, None, None)


def test_a_read_that_a_close_overtakes_raises(tmp_path):
    spaces.save(state(), tmp_path)
    saved = spaces.open_checkpoint(tmp_path)
    with inject("load.span", saved.close), pytest.raises(spaces.ClosedError):
        saved.get_tensor("model.w").local_copy()


@in_every_format
def test_a_checkpoint_that_is_overwritten_gives_its_old_values_or_raises(tmp_path, lab, save):
    save(state(), tmp_path)
    with spaces.open_checkpoint(tmp_path) as saved, saved.pin() as pinned:
        lab.process().run(lambda _: save(state(100), tmp_path) and None)
        if save is spaces.save:
            assert torch.equal(dict(pinned.items())["model.w"], arange(6, 4))
        else:
            with pytest.raises(spaces.CheckpointError, match="replaced"):
                dict(pinned.items())


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("save", [SAVERS["ours"], SAVERS["stock"]])
def test_plain_values_are_read_but_no_code_runs(tmp_path, save):
    save({"w": arange(2), "step": 7, "object": Payload(tmp_path / "ran")}, tmp_path / "saved")
    with spaces.open_checkpoint(tmp_path / "saved") as saved, saved.pin() as pinned:
        assert saved.get_tensor("step").local_copy() == pinned.read("step") == 7
        assert list(dict(pinned.items())) == ["w"]
        with pytest.raises(spaces.CheckpointError, match="would run code"):
            pinned.read("object")
    assert not (tmp_path / "ran").exists()


def test_views_of_different_sources_do_not_mix(tmp_path, space):
    spaces.save(state(), tmp_path / "one")
    space.register("model.b", arange(4) + 1)
    with spaces.open_checkpoint(tmp_path / "one") as saved, saved.pin() as pinned:
        view, live = saved.get_tensor("model.b"), space.get_tensor("model.b")
        assert spaces.compare(live, view).max_error == 1
        for call in partial(spaces.cat, [view, live]), partial(pinned.read, live):
            with pytest.raises(spaces.LayoutError):
                call()
        with pytest.raises(spaces.ArgumentError, match="local_copy"):
            spaces.save({"b": view}, tmp_path / "other")


@pytest.mark.slow
@pytest.mark.skipif(not s3.is_installed(), reason=s3.MISSING)
def test_a_checkpoint_in_a_bucket(monkeypatch):
    with s3.serve() as endpoint:
        for name, value in s3.client_environment(endpoint).items():
            monkeypatch.setenv(name, value)
        url = f"s3://{s3.BUCKET}/{secrets.token_hex(4)}"
        spaces.save(state() | {"step": 7}, url)
        with spaces.open_checkpoint(url) as saved:
            check_views(saved)
            assert saved.get_tensor("step").local_copy() == 7
            spaces.save(state(100), url)
            with pytest.raises(spaces.CheckpointError):
                saved.get_tensor("model.w").local_copy()


@pytest.mark.gpu
def test_a_read_into_a_gpu_follows_the_kernels_that_are_queued(tmp_path):
    spaces.save(state(), tmp_path)
    with spaces.open_checkpoint(tmp_path) as saved, saved.pin() as pinned:
        view = saved.get_tensor("model.w")[::2]
        for read in view.local_copy, partial(pinned.read, view):
            out = torch.empty(3, 4, device="cuda")
            slow_kernel()
            out.fill_(-1)
            assert torch.equal(read(out=out).cpu(), arange(6, 4)[::2])
