"""Serving checkpoints, and what damaged ones do to `serve` and `diff`."""

import json
import os
import signal
import socket
import time
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from spaces import IncompleteTensorError, PeerUnavailableError, connect, save
from spaces.job import discovery
from tests.cli.conftest import Shell
from tests.data import arange, same_bits
from tests.events import eventually
from tests.ports import free_port

pytestmark = [
    pytest.mark.usefixtures("no_spaces"),
    pytest.mark.filterwarnings("ignore:torch.distributed is"),
]

STATE = {
    "w": arange(6, 4),
    "v": arange(20, dtype=torch.bfloat16),
    "step": torch.tensor(3),
    "none": torch.zeros(0, 2),
}
FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
INDEX = "model.safetensors.index.json"


def _sharded(folder):
    places = {name: FIRST if name == "w" else SECOND for name in STATE}
    for file in (FIRST, SECOND):
        save_file({n: t for n, t in STATE.items() if places[n] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))


def _single(folder):
    save_file(STATE, folder / "model.safetensors")


def _dcp(folder):
    dcp.save(STATE | {"lr": 0.1}, checkpoint_id=folder, no_dist=True)


def serve(lab, path, world_size=1, *options):
    """Gives each rank's shell, and rank 0's address once all ranks have published."""
    shells = [Shell(lab.process()) for _ in range(world_size)]
    job = {"WORLD_SIZE": str(world_size), "MASTER_ADDR": "127.0.0.1"}
    job["MASTER_PORT"] = str(free_port())
    for rank, shell in enumerate(shells):
        shell.start("serve", path, "--json", *options, RANK=str(rank), **job)
    while len(listings := discovery.listings()) < world_size:
        assert all(shell.process.busy(0.02) for shell in shells), [s.result() for s in shells]
    return shells, min(listings, key=lambda listing: listing.rank).address


def stop(shell):
    os.kill(shell.process.pid, signal.SIGTERM)
    return shell.result()


def test_tied_weights_that_were_saved_once_are_pulled_once(lab, tmp_path):
    save(dict.fromkeys(("embed", "head"), arange(8)), tmp_path)
    shells, address = serve(lab, tmp_path, 2)
    with connect(address, routes=["stream"]) as reader:
        target = dict.fromkeys(("embed", "head"), torch.zeros(8))
        reader.pull(target)
        assert reader.pull(target).bytes_by_route == {"stream": 32}
        assert torch.equal(target["head"], arange(8))
    assert [json.loads(stop(shell).out)["bytes"] for shell in shells] == [32, 0]


@pytest.mark.parametrize("write", [_single, _sharded, _dcp])
@pytest.mark.parametrize("world_size", [1, 3])
def test_a_checkpoint_is_served_exactly_until_sigterm(lab, tmp_path, write, world_size):
    write(tmp_path)
    shells, address = serve(lab, tmp_path, world_size, "--prefix", "m.")
    target = {name: torch.full_like(tensor, -1) for name, tensor in STATE.items()}
    with connect(address) as reader:
        reader.pull(target, prefix="m.")
        for file in tmp_path.iterdir():
            file.write_bytes(b"")
        assert reader.pull(target, prefix="m.").unused == []
        while len(reader.get_tensor("m.step").localities()) < world_size:
            time.sleep(0.02)
    assert all(same_bits(target[name], tensor) for name, tensor in STATE.items())
    # One after the other: no rank waits for its peers.
    outcomes = [stop(shell) for shell in shells]
    assert [outcome.err for outcome in outcomes] == [""] * world_size
    held = [outcome.json()["bytes"] for outcome in outcomes]
    assert held == ([144] if world_size == 1 else [104, 48, 8])
    assert not discovery.listings()


def test_a_rank_that_is_gone_leaves_holes_rather_than_fewer_names(spaces, lab, tmp_path):
    _single(tmp_path)
    shells, address = serve(lab, tmp_path, 2)
    assert spaces("diff", address, tmp_path, "--wait", 30).lines()[-1] == "Tensors: 4 identical."
    stop(shells[1])
    assert spaces("ls", "--json").json()["v"]["holes"] == ["[0:20]"]
    with connect(address) as reader, pytest.raises((IncompleteTensorError, PeerUnavailableError)):
        reader.get_tensor("v").local_copy(timeout=0.3)


def test_a_sharded_dcp_checkpoint_is_served_and_compared(spaces, lab, tmp_path):
    def save(me):
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

        mesh = init_device_mesh("cpu", (2,))
        state = {"w": distribute_tensor(STATE["w"], mesh, [Shard(1)])}
        dcp.save(state, checkpoint_id=tmp_path / "dcp")

    lab.group(2).run(save)
    save_file({"w": STATE["w"]}, tmp_path / "w.safetensors")
    _, address = serve(lab, tmp_path / "dcp", 2)
    for side in (address, tmp_path / "dcp"):
        assert spaces("diff", side, tmp_path / "w.safetensors", "--wait", 30).status == 0
    assert spaces("locality", "w", "--json").json() == {"w": {"0": 0.5, "1": 0.5}}


def _cut(name, size):
    return lambda folder: os.truncate(folder / name, size((folder / name).stat().st_size))


def _remove(*names):
    return lambda folder: [(folder / name).unlink() for name in names]


def _put(name, text):
    return lambda folder: (folder / name).write_text(text)


@pytest.mark.parametrize(
    ("write", "damage", "cause"),
    [
        (_single, _cut("model.safetensors", lambda n: n - 1), "model.safetensors is truncated"),
        (_single, _cut("model.safetensors", lambda n: 20), "model.safetensors is truncated"),
        (_single, _cut("model.safetensors", lambda n: 0), "model.safetensors is truncated"),
        (_single, _put("model.safetensors", "version https://git-lfs"), "Git LFS pointer"),
        (_single, _remove("model.safetensors"), "holds no .safetensors file"),
        (lambda folder: None, os.rmdir, "does not exist"),
        (_sharded, _remove(SECOND), f"{SECOND} cannot be read: No such file"),
        (_sharded, _remove(SECOND, INDEX), "1 of the 2 files"),
        (_sharded, _cut(INDEX, lambda n: n // 2), "is not valid JSON"),
        (_sharded, _put(INDEX, "[]"), "no weight_map"),
        (_sharded, _put(INDEX, json.dumps({"weight_map": {"v": FIRST}})), "it lacks v"),
        (_dcp, _cut("__0_0.distcp", lambda n: n - 1), "__0_0.distcp is damaged"),
        (_dcp, _cut(".metadata", lambda n: n // 2), ".metadata is damaged"),
        (_dcp, _remove("__0_0.distcp"), "__0_0.distcp cannot be read"),
        (_dcp, _remove(".metadata"), "finished DCP save"),
    ],
)
def test_a_missing_or_damaged_file_is_one_line(spaces, tmp_path, write, damage, cause):
    write(tmp_path)
    damage(tmp_path)
    assert cause in spaces("serve", tmp_path).failure()
    assert cause in spaces("diff", tmp_path, tmp_path).failure()
    assert not discovery.listings()


def test_a_port_that_is_taken_is_one_line(spaces, tmp_path):
    _single(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert (
            "cannot listen" in spaces("serve", tmp_path, "--port", taken.getsockname()[1]).failure()
        )


@pytest.mark.download
def test_distilgpt2_is_served_into_a_model_that_matches_from_pretrained(lab):
    transformers = pytest.importorskip("transformers")
    from huggingface_hub import hf_hub_download

    name = "distilbert/distilgpt2"
    try:
        path = hf_hub_download(name, "model.safetensors")
        expected = transformers.AutoModelForCausalLM.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"needs {name}: {error}")
    _, address = serve(lab, path, 2)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(expected.config)
    model.to_empty(device="cpu").eval().tie_weights()
    with connect(address) as reader:
        reader.pull(model)
    pulled, tokens = model.state_dict(), torch.arange(8)[None]
    assert all(same_bits(pulled[key], tensor) for key, tensor in expected.state_dict().items())
    assert torch.equal(model(tokens).logits, expected(tokens).logits)


def test_a_kubernetes_service_variable_is_no_port_and_a_path_may_start_at_home(lab, tmp_path):
    save_file({"w": arange(2)}, tmp_path / "model.safetensors")
    shell, settings = Shell(lab.process()), {"HOME": str(tmp_path), "SPACES_TOKEN": "secret"}
    assert "0 to 65535" in shell("serve", "~", SPACES_PORT="70000", **settings).failure()
    shell.start("serve", "~", SPACES_PORT="tcp://127.0.0.1:7400", **settings)
    while not (found := [one for one in discovery.listings() if one.pid == shell.process.pid]):
        assert shell.process.busy(0.02), shell.result()
    with connect(found[0].address, "secret") as reader:
        assert same_bits(reader.get_tensor("w").local_copy(), arange(2))
    os.kill(shell.process.pid, signal.SIGTERM)
    assert shell.result().status == 0


@pytest.mark.parametrize("environment", [{}, {"SPACES_TOKEN": "chosen"}])
def test_serve_says_what_readers_on_other_hosts_need(lab, tmp_path, environment):
    _single(tmp_path)
    shell = Shell(lab.process())
    shell.start("serve", tmp_path, **environment)
    while not discovery.listings():
        assert shell.process.busy(0.02), shell.result()
    assert eventually(lambda: "other hosts" in Path(f"/proc/{shell.process.pid}/fd/1").read_text())
    advice = stop(shell).lines()[-1]
    assert "--host" in advice and ("SPACES_TOKEN" in advice) == (not environment)
