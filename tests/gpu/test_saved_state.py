"""State on a device that differs by rank, has hooks, or is a random stream."""

import pytest
import torch

import spaces
from tests.checkpoint.test_differences import one_element, with_buffer
from tests.checkpoint.test_hooks import build, editing
from tests.gpu import needs_gpu

pytestmark = needs_gpu


def test_differences_between_ranks_are_found_on_the_device(lab, tmp_path):
    def run(me):
        spaces.save({"x": one_element(0).cuda()}, tmp_path)
        with pytest.raises(spaces.LayoutError, match="different values for 'x'"):
            spaces.save({"x": one_element(me.rank).cuda()}, tmp_path)
        spaces.save(with_buffer(me.rank).cuda(), tmp_path)
        spaces.load(model := with_buffer(9).cuda(), tmp_path)
        return model.counts[7].item()

    assert lab.group(2).run(run) == [1, 2]


def test_hooks_momentum_and_the_devices_generator_are_restored(lab, tmp_path):
    def run(me):
        def state_of(seed):
            model = build(editing, seed).cuda()
            optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
            optimizer.state[model[0].weight]["momentum_buffer"] = torch.rand(4, 4, device="cuda")
            return {"model": model, "optim": optimizer, "rng": spaces.RandomState()}

        def momentum(state):
            return state["optim"].state[state["model"][0].weight]["momentum_buffer"]

        spaces.save(old := state_of(0), tmp_path)
        expected = torch.rand(3, device="cuda")
        spaces.load(new := state_of(1), tmp_path)
        assert torch.equal(torch.rand(3, device="cuda"), expected)
        assert torch.equal(new["model"][0].weight, old["model"][0].weight * 2)
        spaces.save(new, tmp_path)
        spaces.load(again := state_of(2), tmp_path)
        assert torch.equal(momentum(again), momentum(old))

    lab.process().run(run)
