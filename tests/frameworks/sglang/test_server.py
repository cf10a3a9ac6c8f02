"""One server with LoRA turned on, which the tests drive over HTTP."""

import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import spaces
from spaces.integrations._engines.worker import Worker
from spaces.integrations.sglang import follow, update, verify
from spaces.integrations.sglang.drivers import driver_for
from tests.frameworks.sglang import engines
from tests.frameworks.sglang.trainer import PROMPT, Trainer, asked_online, build, expected
from tests.ports import free_port


def fail_while_present(me, path):
    """The fault comes after the weights have been written."""
    fill = Worker._fill

    def failing(*arguments):
        result = fill(*arguments)
        if path.exists():
            raise spaces.PeerUnavailableError("The trainer has gone.")
        return result

    Worker._fill = failing


@pytest.fixture(scope="module")
def server(shared_lab, tmp_path_factory):
    folder, process = tmp_path_factory.mktemp("sglang"), shared_lab.process()
    build("qwen3").save_pretrained(folder)
    process.run(engines.count_bytes, folder)
    process.run(fail_while_present, folder / "fault")
    lora = {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": ["q_proj", "o_proj"]}
    return SimpleNamespace(url=engines.start_server(process, folder, **lora), folder=folder)


@pytest.fixture
def space(server):
    with spaces.Spaces() as space:
        yield space


def reported(url):
    with urllib.request.urlopen(f"{url}/model_info") as answer:
        return json.load(answer)["weight_version"]


def is_running(url):
    return driver_for(url, None).is_running()


def streaming(url, question):
    body, headers = json.dumps(question | {"stream": True}), {"Content-Type": "application/json"}
    return urllib.request.urlopen(urllib.request.Request(f"{url}/generate", body.encode(), headers))


def test_weights_from_files_are_verified_with_no_update(server, space):
    space.snapshot(model := build("qwen3"), version=1)
    assert verify(server.url, space.address) == 1
    model.model.layers[1].self_attn.k_proj.weight.data[3, 5] += 1
    space.snapshot(model, version=2)
    with pytest.raises(spaces.WeightsDifferError, match="layers.1.self_attn.k_proj.weight"):
        verify(server.url, space.address)
    assert asked_online(server.url) == expected(build("qwen3"))


def test_a_running_request_ends_with_the_weights_that_it_began_with(server, space):
    question = engines.question(PROMPT, 150)
    before = engines.post(server.url, "generate", **question)["output_ids"]
    space.snapshot(model := build("qwen3", seed=1), version=7)
    with streaming(server.url, question) as stream, ThreadPoolExecutor() as pool:
        first, updating = stream.readline(), pool.submit(update, server.url, space.address)
        events = [line[6:] for line in (first, *stream) if line.startswith(b"data: {")]
        assert updating.result() == 7
    assert json.loads(events[-1])["output_ids"] == before
    assert asked_online(server.url) == expected(model) and reported(server.url) == "7"


def test_a_pause_that_is_given_up_while_requests_end_does_not_come_later(server):
    driver = driver_for(server.url, None)
    with (
        streaming(server.url, engines.question(PROMPT, 150)) as stream,
        ThreadPoolExecutor() as pool,
    ):
        stream.readline()
        pausing = pool.submit(driver.pause)
        while driver.is_running():
            assert not pausing.done() or not driver.is_running()
        driver.resume()
        stream.read()
        pausing.result()
    assert driver.is_running()


def test_a_refused_update_leaves_the_server_serving(server, space):
    url, before = server.url, (asked_online(server.url), reported(server.url))
    state = build("qwen3", seed=2).state_dict()
    space.snapshot(build("qwen3", vocab_size=400), "narrow.")
    space.snapshot({name: one for name, one in state.items() if "1.mlp.up" not in name}, "short.")
    space.snapshot(state, "whole.")
    for options, message in (
        ({"prefix": "narrow."}, "embed_tokens"),
        ({"prefix": "short."}, "layers.1.mlp.up_proj"),
        ({"prefix": "nothing.", "timeout": 0.2}, "nothing"),
        ({"address": f"127.0.0.1:{free_port()}", "timeout": 0.2}, "127.0.0.1"),
    ):
        with pytest.raises(spaces.SpacesError, match=f"(?s)is as it was.*{message}"):
            update(url, **{"address": space.address} | options)
    engines.post(url, "release_memory_occupation", tags=["weights"])
    with pytest.raises(spaces.SettingError, match="asleep"):
        update(url, space.address, prefix="whole.")
    engines.post(url, "resume_memory_occupation", tags=["weights"])
    assert (asked_online(url), reported(url)) == (pytest.approx(before[0], abs=1e-5), before[1])


def test_a_caller_without_the_servers_key_is_told_so(server, space, monkeypatch):
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", "another-key")
    with pytest.raises(spaces.SpacesError, match="401"):
        update(server.url, space.address)
    monkeypatch.delenv("SGLANG_ADMIN_API_KEY")
    with pytest.raises(spaces.SettingError, match="SGLANG_ADMIN_API_KEY"):
        update(server.url, space.address)


def test_only_the_pause_of_an_update_is_ended_and_only_once_it_has_succeeded(server, space):
    url = server.url
    space.snapshot(model := build("qwen3", seed=3), version=1)
    engines.post(url, "pause_generation", mode="in_place")
    assert update(url, space.address, prefix="") == 1 and not is_running(url)
    engines.post(url, "continue_generation")
    (server.folder / "fault").touch()
    with pytest.raises(spaces.PeerUnavailableError, match="incomplete"):
        update(url)
    assert reported(url) == "incomplete" and not is_running(url)
    (server.folder / "fault").unlink()
    assert update(url) == 1 and asked_online(url) == expected(model)


def test_only_an_adapter_moves_and_plain_requests_get_it(server, space):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"])
    model = get_peft_model(build("qwen3"), config)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for version in 1, 2:
        for parameter in trained:
            parameter.data.normal_(std=0.1)
        space.snapshot(model, version=version, lora="adapter")
        assert update(server.url, space.address, prefix="") == version
        assert asked_online(server.url) == expected(model)
    (moved,) = engines.last_moved(server.folder)
    assert 1 <= moved / sum(parameter.nbytes for parameter in trained) <= 1.1
    assert verify(server.url) == 2


def test_a_server_follows_a_trainer_through_a_crash_to_its_end(server, lab):
    trainers, seen = [Trainer(lab, "qwen3", version=10)], []

    def go_on(version):
        trainer = trainers[-1]
        assert asked_online(server.url) == trainer.expected()
        seen.append(version)
        if len(seen) == 2:
            for rank in trainer.ranks:
                rank.kill()
            trainers.append(Trainer(lab, "qwen3", trainer.port, version=5))
        elif len(seen) == 4:
            for rank in trainer.ranks:
                rank.start(lambda me: me.space.close())
        else:
            trainer.step()

    assert follow(server.url, trainers[0].address, prefix="", on_update=go_on) == 6
    assert seen == [10, 11, 5, 6]
