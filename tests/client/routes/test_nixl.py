"""What is particular to the nixl route. The other suites take it in under `make test-nixl`."""

import gc
import subprocess
import sys
import time
import weakref

import pytest
import torch

import spaces
from spaces.space import rank_of
from spaces_core import limits, settings
from tests.data import arange
from tests.events import after_each_step, eventually
from tests.gpu import DEVICES, needs_gpu

SIZE = 10_000_000


def test_it_is_closed_unless_it_is_asked_for_and_says_what_it_needs(lab, monkeypatch):
    monkeypatch.delenv("SPACES_ROUTES", raising=False)
    assert "nixl" not in settings.routes(None)
    with pytest.raises(spaces.SettingError, match="cannot be encrypted"):
        spaces.connect("127.0.0.1:9", tls=spaces.TLS(), routes=["nixl"])
    process = lab.process()
    process.run(lambda me: sys.modules.update(nixl=None))
    with pytest.raises(spaces.SettingError, match=r"Install 'tensor-spaces\[nixl\]'"):
        process.run(lambda me: spaces.Spaces(routes=["nixl"]))


def pair(lab, routes=("nixl",), owner_routes=("nixl", "grpc"), device="cpu"):
    (owner,) = lab.job(1, routes=owner_routes, token="t")
    owner.run(lambda me: me.space.register("x", arange(SIZE).to(device)))
    address = owner.run(lambda me: me.space.address)
    return owner, lab.keep(spaces.connect(address, "t", routes=routes))


def registered(me):
    service = rank_of(me.space).server._nixl
    return len(service._reads), len(service._registered_at)


@pytest.mark.nixl
@pytest.mark.parametrize("device", DEVICES)
def test_memory_is_registered_only_while_it_is_read(lab, device):
    owner, reader = pair(lab, device=device)
    target, seen = {"x": torch.empty(SIZE, device=device)}, []
    with after_each_step(lambda _: seen.append(owner.run(registered))):
        assert reader.pull(target).bytes_by_route == {"nixl": 4 * SIZE}
    assert set(seen) == {(1, 1)} and owner.run(registered) == (0, 0)
    assert torch.equal(target["x"].cpu(), arange(SIZE))


@pytest.mark.nixl
def test_a_rank_that_does_not_offer_it_is_read_another_way(lab):
    _, reader = pair(lab, ["nixl", "stream"], ["stream"])
    assert list(reader.pull({"x": torch.empty(SIZE)}).bytes_by_route) == ["stream"]


@pytest.mark.nixl
def test_a_read_that_was_given_up_on_never_writes_into_the_target(lab):
    owner, reader = pair(lab)
    target = {"x": torch.empty(SIZE)}
    with after_each_step(lambda _: owner.freeze()), pytest.raises(spaces.PeerUnavailableError):
        reader.pull(target, timeout=1)
    values, alive = target["x"].detach().fill_(-1), weakref.ref(target.pop("x"))
    assert eventually(lambda: gc.collect() is not None and alive() is None)
    owner.thaw()
    assert torch.equal(reader.get_tensor("x").local_copy(), arange(SIZE))
    assert values.eq(-1).all()
    assert eventually(lambda: owner.run(registered) == (0, 0))


@pytest.mark.nixl
def test_a_reader_that_pauses_loses_its_lease_and_reads_again(lab):
    owner, reader = pair(lab)
    owner.run(lambda me: setattr(limits, "PIN_TTL", 1.5))
    pauses = [2.5]
    with after_each_step(lambda _: time.sleep(pauses.pop() if pauses else 0)):
        report = reader.pull(target := {"x": torch.empty(SIZE)})
    assert report.attempts == 2 and torch.equal(target["x"], arange(SIZE))


@pytest.mark.nixl
@needs_gpu
def test_buffers_are_not_reused_under_a_copy_thread(lab):
    def read(me, address):
        with spaces.connect(address, "t", routes=["nixl"]) as reader:
            copy = reader.get_tensor("x")[::2].local_copy(device="cuda")
        return torch.equal(copy.cpu(), arange(SIZE)[::2])

    owner, _ = pair(lab)
    assert lab.process().run(read, owner.run(lambda me: me.space.address))


@pytest.mark.nixl
def test_a_program_that_has_used_it_ends_cleanly():
    program = """
import spaces, torch
space = spaces.Spaces(routes=["nixl"])
space.snapshot({"x": torch.ones(1 << 20)})
reader = spaces.connect(space.address, routes=["nixl"])
print(reader.pull({"x": torch.empty(1 << 20)}).bytes_by_route)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "{'nixl': 4194304}\n"), done.stderr
