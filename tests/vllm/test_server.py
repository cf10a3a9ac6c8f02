"""`vllm serve` in bfloat16, with an MoE model on two workers."""

import json
import subprocess
import sys
import urllib.error
import urllib.request

import pytest

import spaces
from spaces.integrations.vllm import follow, update, verify
from tests.ports import free_port
from tests.vllm import trainer
from tests.vllm.engines import offline, post, serving

pytestmark = pytest.mark.timeout(600)

COMMON = {"dtype": "bfloat16", "skip_tokenizer_init": True, "tensor_parallel_size": 2}


def state_of(url):
    greedy = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
    (answer,) = post(url, "v1/completions", prompt=trainer.PROMPT, **greedy)["choices"]
    checksums = post(url, "collective_rpc", method="compute_weight_checksums")["results"]
    return checksums, answer["token_ids"]


def get(url, route):
    with urllib.request.urlopen(f"{url}/{route}", timeout=60) as answer:
        return json.load(answer)


@pytest.fixture
def job(lab):
    (job := lab.group(2)).run(trainer.start, "mixtral", 0)
    return job


@pytest.fixture
def files(job, tmp_path):
    """The address of a `spaces serve` of version 0."""
    job.run(trainer.export, tmp_path / "first")
    port = free_port()
    command = [sys.executable, "-m", "spaces", "serve", tmp_path / "first", f"--port={port}"]
    with subprocess.Popen(command) as server:
        yield f"127.0.0.1:{port}"
        server.kill()


def test_a_server_starts_from_served_files_and_follows_a_trainer(job, files, tmp_path):
    job.run(trainer.export, tmp_path / "config", False)
    address = job.run(lambda me: me.space.address)[0]
    options = {"load_format": "tensor_spaces", "model_loader_extra_config": {"address": files}}
    options["weight_transfer_config"] = {"backend": "tensor_spaces"}
    with serving(tmp_path / "config", tmp_path / "log", **options, **COMMON) as url:
        started = state_of(url)
        assert update(url, address) == 0 and state_of(url) == started

        for _ in range(2):
            job.run(trainer.step)
        for mistake, cause in (
            ({"prefix": "other."}, "no whole model"),
            ({"min_version": 9}, "version 2, not 9"),
            ({"version": "2"}, "integer"),
            ({"version": 1}, "[Vv]ersion 1"),
        ):
            with pytest.raises(spaces.SpacesError, match=f"is as it was.*{cause}"):
                update(url, timeout=1, **mistake)
        assert state_of(url) == started
        # An update whose caller has died
        post(url, "start_weight_update")
        before = sum(job.run(trainer.served))
        assert update(url) == 2 and get(url, "weight_info") == {"weight_version": "2"}
        moved, updated = sum(job.run(trainer.served)) - before, state_of(url)
        assert verify(url) == 2
        with pytest.raises(urllib.error.HTTPError):
            post(url, "init_weight_transfer_engine", init_info={"token": trainer.TOKEN})
        job.run(trainer.export, tmp_path / "second")

        job.run(trainer.step)
        with pytest.raises(spaces.WeightsDifferError, match="not as in version 3"):
            verify(url)
        # This is how a data-parallel replica's failure reaches the caller.
        with pytest.raises(urllib.error.HTTPError):
            post(url, "collective_rpc", method="tensor_spaces_confirm")
        # A server that someone else has paused or put to sleep stays so.
        post(url, "sleep")
        with pytest.raises(spaces.SettingError, match="asleep"):
            update(url)
        post(url, "wake_up?tags=weights")
        assert update(url) == 3 and get(url, "is_paused")["is_paused"]
        post(url, "wake_up")

        def train(version):
            job.run(trainer.step if version == 3 else trainer.finish)

        assert follow(url, on_update=train) == 4 and state_of(url) != updated
    assert trainer.TOKEN not in (tmp_path / "log").read_text()

    whole = sum(path.stat().st_size for path in (tmp_path / "second").glob("*.safetensors"))
    # The two workers have equal shares, and the files are in float32.
    assert 0.45 * whole < moved / 2 < 0.6 * whole
    with offline(tmp_path / "second", **COMMON) as llm:
        assert updated == trainer.state_of(llm) != started
