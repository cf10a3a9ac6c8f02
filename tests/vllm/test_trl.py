"""TRL's trainers against a real server. The oracle is TRL's own gap between log-probabilities."""

import os
from multiprocessing import forkserver
from unittest import mock

import pytest
import torch

import spaces
from tests.frameworks.sglang import engines as sglang_engines
from tests.vllm import engines, grpo, grpo_example

pytestmark = pytest.mark.timeout(600)

ROUNDING = 1e-4


@pytest.fixture(scope="module", autouse=True)
def _imported_once(_on_a_cpu):
    """Six ranks would each take ten seconds to import TRL, so a new fork server does it for all."""
    forkserver._forkserver._stop()
    forkserver.set_forkserver_preload(
        ["pytest", "tests.ranks", "spaces.integrations.transformers", "spaces.integrations.trl"]
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    grpo.save_model(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture(scope="module")
def url(folder):
    options = {"weight_transfer_config": {"backend": "tensor_spaces"}, "dtype": "float32"}
    options |= {"logprobs_mode": "processed_logprobs"}
    # The server's idle threads would otherwise spin.
    with (
        mock.patch.dict(os.environ, OMP_NUM_THREADS="1"),
        engines.serving(folder, folder / "vllm.log", **options) as url,
    ):
        yield url


@pytest.fixture(scope="module")
def job(module_lab):
    return grpo.start_ranks(module_lab)


def check(result, url):
    assert len(result.gaps) == grpo.STEPS and max(result.gaps) < ROUNDING
    check_final_weights(result, url)


def check_final_weights(result, url):
    request = {"prompt": grpo.PROMPT, "max_tokens": 1, "logprobs": 0, "return_token_ids": True}
    (final,) = engines.post(url, "v1/completions", **request)["choices"]
    expected = float(result.logprobs[final["token_ids"][0]])
    assert final["logprobs"]["token_logprobs"][0] == pytest.approx(expected, abs=ROUNDING)


@pytest.mark.parametrize(
    "options",
    [{"adapter": {}}, {"adapter": {}, "fsdp": True}],
    ids=str,
)
def test_a_peft_trainer_sends_only_its_adapter(job, folder, url, options):
    result, _ = job.run(grpo.train, folder, url, options)
    check(result, url)
    assert result.is_sharded == options.get("fsdp", False)
    assert all("lora_" in name for name in result.published[-1] if name.endswith("weight"))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fsdp": True},
        {"fsdp": True, "adapter": {}, "own": {"lora": "merge"}},
        {"adapter": {"init_lora_weights": "pissa"}},
        {"adapter": {}, "model_init_kwargs": {"revision": "another"}},
    ],
    ids=str,
)
def test_the_server_samples_from_the_trainers_weights(job, folder, url, options):
    result, _ = job.run(grpo.train, folder, url, options)
    check(result, url)
    assert result.is_sharded == options.get("fsdp", False)
    assert len(result.published) == grpo.STEPS + 1
    assert "model.norm.weight" in result.published[-1]


@pytest.mark.parametrize("options", [{"fsdp": True}, {"adapter": {}}], ids=str)
def test_the_asynchronous_trainers_samples_catch_up(job, folder, url, options):
    result, _ = job.run(grpo.train, folder, url, {"kind": "AsyncGRPO", **options})
    first, fetched_ahead, _, last = result.gaps
    assert max(first, last) < ROUNDING and fetched_ahead > 100 * ROUNDING
    check_final_weights(result, url)


def test_the_mixin_fits_another_trainer(job, folder, url):
    result, _ = job.run(grpo.train, folder, url, {"kind": "RLOO", "beta": 0.0})
    assert len(result.published) == grpo.STEPS + 1
    check_final_weights(result, url)


def test_the_gap_shows_stale_weights(job, folder, url):
    first, *later = job.run(grpo.train, folder, url, {}, False)[0].gaps
    assert first < ROUNDING and min(later) > 100 * ROUNDING


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"vllm_mode": "colocate"}, "vllm_mode='colocate'"),
        ({"use_vllm": False}, "use_vllm=False"),
        ({"own": {"lora": "both"}}, "`lora` is 'both'"),
        ({"adapter": {"use_dora": True}, "own": {"lora": "merge"}}, "DoRA"),
    ],
    ids=str,
)
def test_every_rank_names_what_cannot_work(job, folder, url, options, words):
    for error in job.run(grpo.failure, folder, url, options):
        assert isinstance(error, spaces.SpacesError) and words in str(error)


def test_every_rank_raises_if_the_server_cannot_read_the_space(job, folder, url):
    options = {"own": {"space_options": {"token": "not-the-token-of-the-server"}}}
    first, second = job.run(grpo.failure, folder, url, options)
    assert isinstance(first, spaces.SpacesError) and "token" in str(first)
    assert isinstance(second, spaces.SpacesError) and str(first) in str(second)


def test_a_refused_sync_leaves_the_server_serving(job, folder, url):
    job.run(grpo.refused_sync, folder, url)
    assert engines.post(url, "v1/completions", prompt=grpo.PROMPT, max_tokens=1)["choices"]


def test_one_process_needs_no_group(job, folder, url):
    job.run(grpo.leave_group)
    check(job[0].run(grpo.train, folder, url, {}), url)


def test_the_example_feeds_two_servers_through_a_kill(lab, folder, url, tmp_path):
    log = tmp_path / "sglang.log"
    with sglang_engines.serving(folder, log, grpo_example.SGLANG) as sglang_url:
        gaps, before, after = grpo_example.run(lab, folder, url, sglang_url, tmp_path)
    # The second run goes back to the checkpoint of step 2.
    assert [step for step, _ in gaps] == [1, 2, 3, 3, 4, 5, 6]
    assert max(gap for _, gap in gaps) < ROUNDING
    assert before and after[-1][0] == 6
    oracle, expected = lab.process(), {}
    for step in (0, 2, 4, 6):
        saved = tmp_path / "run" / f"step-{step}" if step else None
        expected[step] = oracle.run(grpo_example.log_probabilities, folder, saved)
    assert (expected[6] - expected[4]).abs().max() > 10 * ROUNDING
    for version, served in before + after:
        if version in expected:
            torch.testing.assert_close(served, expected[version], rtol=0, atol=ROUNDING)
