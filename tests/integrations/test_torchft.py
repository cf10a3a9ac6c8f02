"""torchft, with a real lighthouse and a replica that is killed."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import spaces
from tests.data import arange
from tests.sources.pickles.values import Phase

pytestmark = pytest.mark.slow

WAIT = timedelta(seconds=30)


def test_any_state_dict_arrives_and_none_after_it_is_disallowed(lab):
    def run(me):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import DTensor, Shard

        from spaces.integrations.torchft import SpacesTransport

        sender, receiver, tied = SpacesTransport(), SpacesTransport(), arange(2, 3).T
        shard = DTensor.from_local(arange(2) + me.rank, init_device_mesh("cpu", (2,)), [Shard(0)])
        state = {0: {"a": tied, "b": tied, "step": torch.tensor(3.0)}, "empty": torch.empty(0)}
        state |= {"shard": shard, "param": nn.Parameter(arange(2)), "rest": ({1}, None)}
        sender.send_checkpoint([1], 7, state, WAIT)
        found = receiver.recv_checkpoint(0, sender.metadata(), 7, WAIT)
        assert repr(found) == repr(state) and found[0]["a"] is found[0]["b"]
        assert found[0]["a"].data_ptr() != tied.data_ptr()
        with pytest.raises(spaces.SpacesError, match="step 8"):
            receiver.recv_checkpoint(0, sender.metadata(), 8, timedelta(seconds=0.5))
        sender.disallow_checkpoint()
        with pytest.raises(spaces.SpacesError, match="step 7"):
            receiver.recv_checkpoint(0, sender.metadata(), 7, timedelta(seconds=0.5))
        sender.send_checkpoint([1], 8, Phase.DECAY, WAIT)
        with pytest.raises(spaces.CheckpointError, match="Phase'.*trust=True to SpacesTransport"):
            receiver.recv_checkpoint(0, sender.metadata(), 8, WAIT)
        trusting = SpacesTransport(trust=True)
        assert trusting.recv_checkpoint(0, sender.metadata(), 8, WAIT) is Phase.DECAY
        with pytest.raises(spaces.LayoutError, match="nested"):
            sender.send_checkpoint([1], 8, torch.nested.nested_tensor([arange(2)]), WAIT)
        for transport in (sender, receiver, trusting):
            transport.shutdown()

    lab.group(2).run(run)


@pytest.mark.parametrize("count", [0, 500])
def test_large_tensors_and_many_small_ones_arrive_exactly(lab, count):
    def run(me):
        from spaces.integrations.torchft import SpacesTransport

        sender, receiver, large = SpacesTransport(), SpacesTransport(), torch.randn(2048, 1500)
        state = [large, large.T, *(row.to(torch.bfloat16) for row in large[:count]), *large[:count]]
        sender.send_checkpoint([1], 1, state, WAIT)
        found = receiver.recv_checkpoint(0, sender.metadata(), 1, WAIT)
        torch.testing.assert_close(found, state, rtol=0, atol=0)

    lab.process().run(run)


def replica(me, lighthouse, seed, folder):
    """Trains until it has made three steps in which the replica with seed 2 took part."""
    from torchft import Manager, Optimizer, ProcessGroupGloo

    from spaces.integrations.torchft import SpacesTransport

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 1))
    inner, ending = torch.optim.AdamW(model.parameters()), torch.zeros(1)

    def load(state):
        model.load_state_dict(state["model"])
        inner.load_state_dict(state["optim"])

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = Manager(
        pg=ProcessGroupGloo(timeout=timedelta(seconds=5)),
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "optim": inner.state_dict()},
        min_replica_size=1,
        replica_id=f"replica{seed}",
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        hostname="127.0.0.1",
        lighthouse_addr=lighthouse,
        timeout=WAIT,
        checkpoint_transport=SpacesTransport(),
    )
    optimizer, together = Optimizer(manager, inner), 0
    while together < 3:
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().mean().backward()
        # torchft's own DDP raises if the peer dies during its all-reduce.
        for tensor in (*(param.grad for param in model.parameters()), ending.fill_(seed == 2)):
            manager.allreduce(tensor).wait()
        before = manager.current_step()
        optimizer.step()
        if manager.current_step() > before:
            together += bool(0 < ending.item() < 1)
            (folder / f"{manager.num_participants()} at {manager.current_step()}").touch()
        time.sleep(0.02)
    manager.shutdown(wait=False)
    moments = [inner.state[param]["exp_avg"] for param in model.parameters()]
    return manager.current_step(), [*(param.detach() for param in model.parameters()), *moments]


def steps_with(count, folder):
    return [int(name.split()[-1]) for name in os.listdir(folder) if name.startswith(f"{count} ")]


def wait_for(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.timeout(300)
def test_a_restarted_replica_recovers_from_its_peer(lab, tmp_path):
    def lighthouse(me):
        from torchft.coordination import LighthouseServer

        options = {"min_replicas": 1, "join_timeout_ms": 200, "heartbeat_timeout_ms": 1000}
        me.server = LighthouseServer("127.0.0.1:0", **options)
        return f"http://127.0.0.1:{me.server.address().rpartition(':')[2]}"

    address = lab.process().run(lighthouse)
    survivor, victim, successor = (lab.process() for _ in range(3))
    survivor.start(replica, address, 0, tmp_path)
    victim.start(replica, address, 1, tmp_path)
    wait_for(lambda: len(steps_with(2, tmp_path)) >= 3)
    victim.kill()
    wait_for(lambda: max(steps_with(1, tmp_path), default=0) > max(steps_with(2, tmp_path)) + 2)
    alone = max(steps_with(1, tmp_path))
    step, recovered = successor.run(replica, address, 2, tmp_path)
    own_step, tensors = survivor.result()
    assert step == own_step > alone and all(map(torch.equal, tensors, recovered))
