"""The oracle is `get_per_tensor_param`, with which verl gathers the weights for its own engines."""

import pytest
import torch

from tests.frameworks.verl.cases import REFUSED, STEPS, WORKING
from tests.test_ray import run_on_loopback

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verl")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VERL_USE_EXTERNAL_MODULES", "tests.frameworks.verl.cpu")
        # Ray gives up on a busy machine after 30 seconds.
        patch.setenv("RAY_raylet_start_wait_time_s", "200")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        patch.setenv("USE_HUB_KERNELS", "0")
        run_on_loopback("-m", "tests.frameworks.verl.jobs", folder)
    return {path.stem: torch.load(path) for path in folder.glob("*.pt")}


@pytest.mark.parametrize("name", WORKING)
def test_the_rollout_gets_what_verl_would_gather(results, name):
    case, syncs = WORKING[name], results[name]
    assert [sync.get("error") for sync in syncs] == [None] * len(STEPS)
    # A merge of shards rounds its products differently.
    close = {} if case.merge and case.backend == "sharded" else {"rtol": 0, "atol": 0}
    for sync in syncs:
        expected = sync["expected"]
        if case.dtype:
            expected = {key: tensor.bfloat16() for key, tensor in expected.items()}
        assert list(sync["served"]) == list(expected)
        torch.testing.assert_close(sync["served"], expected, **close)
    first, last = (sync["served"]["model.layers.0.self_attn.q_proj.weight"] for sync in syncs[::3])
    assert not torch.equal(first, last)


@pytest.mark.parametrize("name", WORKING)
def test_only_the_gathered_backend_makes_collectives(results, name):
    counts = {sync["collectives"] > 0 for sync in results[name]}
    assert counts == {WORKING[name].backend == "gathered"}


@pytest.mark.parametrize("name", ["gathered", "sharded"])
def test_both_ranks_serve_a_share(results, name):
    routes = results[name][-1]["stats"].values()
    first, second = (sum(ranks.get(rank, 0) for ranks in routes) for rank in range(2))
    assert 0.3 < first / (first + second) < 0.7


@pytest.mark.parametrize("name", REFUSED)
def test_an_adapter_that_verl_would_leave_out_is_refused(results, name):
    assert "lora.merge=True" in results[name][0]["error"]
