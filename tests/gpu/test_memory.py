"""State on a device, saved to memory and restored from other hosts' memory."""

import pytest
import torch

import spaces
from tests.checkpoint.memory import jobs
from tests.gpu import needs_gpu
from tests.gpu.kernels import slow_kernel

pytestmark = needs_gpu


def on_device(step, me, dim=0):
    state = jobs.state_of(step, me.rank, me.world_size, dim)
    shard = state["sharded"]
    return state | {"sharded": shard._replace(tensor=shard.tensor.cuda())}


def test_shards_on_devices_come_back_under_another_layout_after_a_host_is_lost(lab, tmp_path):
    def save(me):
        for step in 1, 2, 3:
            state = on_device(step, me)
            state["sharded"].tensor.sub_(1e7)
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                slow_kernel()
                state["sharded"].tensor.add_(1e7)
            me.checkpoints.save_async(state, step, persist=False)
            state["sharded"].tensor.zero_()
        me.checkpoints.wait()

    def restore(me):
        state = on_device(-1, me, 1)
        step = me.checkpoints.restore(state)
        state["sharded"] = state["sharded"]._replace(tensor=state["sharded"].tensor.cpu())
        jobs.check(state, step, me.rank, me.world_size, 1)
        return step

    hosts = [tmp_path / name for name in "abc"]
    job = jobs.start(lab, tmp_path / "run", hosts)
    job.run(save)
    jobs.kill(job)
    assert jobs.start(lab, tmp_path / "run", hosts[1:]).run(restore) == [3, 3]


@pytest.mark.parametrize("persist", [False, True])
def test_a_graph_that_steps_waits_for_an_overlapped_copy(tmp_path, persist):
    from tests.checkpoint.memory.test_overlap import slow_background

    model, graph = torch.nn.Linear(4, 4).cuda(), torch.cuda.CUDAGraph()
    weight = model.weight.data
    with torch.cuda.graph(graph):
        weight.add_(1)
    expected = weight.cpu()
    checkpoints = spaces.Checkpoints(tmp_path / "run", memory=tmp_path / "memory")
    with slow_background():
        checkpoints.save_async(model, 1, persist=persist, overlap=True)
        graph.replay()
        assert not torch.equal(weight.cpu(), expected)
    assert checkpoints.restore(model) == 1 and torch.equal(weight.cpu(), expected)
