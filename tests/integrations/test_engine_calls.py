"""`update`, `follow` and `verify`, whatever the engine."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

import spaces
from spaces.integrations._engines import command
from spaces.integrations._engines.messages import request
from tests.integrations.test_engine_feeds import assert_refused, files_of, moved
from tests.integrations.toy_engine import calls, follow, toy, update, verify
from tests.lora import models
from tests.ports import free_port

NORM, DOWN = "model.layers.0.input_layernorm.weight", "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return models.save_pretrained(models.base("llama"), tmp_path_factory.mktemp("base"))


def test_what_the_loader_would_trip_over_is_refused_first(space, folder):
    weights = models.base("llama", 1).state_dict()
    space.snapshot(
        {"good": weights, "stray": weights | {"v_head.weight": torch.ones(1)}}, version=2
    )
    with toy(folder) as engine:
        for error, message, options in [
            (spaces.LayoutError, "has no v_head.weight", {"prefix": "stray."}),
            (spaces.TensorNotFoundError, "layers.1", {"exclude": ["*.1.*"]}),
            (spaces.TensorNotFoundError, NORM, {"exclude": [NORM]}),
            (spaces.VersionConflictError, "ersion 1", {"version": 1}),
        ]:
            assert_refused(engine, error, message, space.address, **{"prefix": "good."} | options)
        engine.is_asleep = True
        assert_refused(engine, spaces.SettingError, "asleep", space.address, prefix="good.")
        engine.is_asleep, engine.kept = False, [NORM]
        engine.weights[NORM].fill_(7)
        assert update(engine, space.address, prefix="good.", exclude=[NORM]) == verify(engine) == 2
        models.assert_same(engine.weights, weights | {NORM: torch.full_like(weights[NORM], 7)})


def test_a_part_of_a_fused_parameter_is_missed_in_a_model_that_transformers_lacks(space, folder):
    weights, key = models.base("llama", 1).state_dict(), "model.layers.1.self_attn.k_proj.weight"
    space.snapshot(weights)
    with toy(folder, config='{"model_type": "unheard_of"}') as engine:
        fused = {key.replace("k_proj", "qkv_proj"): torch.zeros(1)}
        parts = [key.replace("k_proj", part) for part in ("q_proj", "k_proj", "v_proj")]
        engine.parameters = lambda: (
            {n: t for n, t in engine.weights.items() if n not in parts} | fused
        )
        assert_refused(engine, spaces.TensorNotFoundError, key, space.address, exclude=[key])


@pytest.mark.parametrize("was_paused", [False, True])
def test_only_our_own_pause_is_resumed(space, folder, monkeypatch, was_paused):
    def fail(error):
        def raising(*_):
            raise error

        return raising

    space.snapshot(models.base("llama", 1))
    with toy(folder, is_paused=was_paused) as engine:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(engine, "write", fail(KeyboardInterrupt))
            update(engine, space.address)
        assert (engine.version, engine.is_paused) == ("default", was_paused)
        with monkeypatch.context() as patch, pytest.raises(spaces.SpacesError, match="incomplete"):
            patch.setattr(engine, "finish", fail(MemoryError))
            update(engine)
        assert (engine.version, engine.is_paused) == ("incomplete", True)
        with pytest.raises(spaces.WeightsDifferError, match="has failed"):
            verify(engine)
        update(engine)
        assert (engine.version, engine.is_paused) == ("0", was_paused)


def test_an_engine_serves_on_if_the_version_goes_while_its_requests_end(space, folder):
    model = models.base("llama", 1)

    def pause():
        engine.is_paused = True
        space.snapshot(model, version=2, keep=1)

    space.snapshot(model, version=1, keep=1)
    with toy(folder, pause=pause) as engine:
        assert_refused(engine, spaces.VersionConflictError, "ersion 1", space.address, version=1)


@pytest.mark.parametrize("step", ["pause", "report_version"])
def test_a_ctrl_c_beside_the_write_leaves_replicas_serving(space, folder, step):
    def interrupt(version=None):
        engine.is_paused = True
        if version != "incomplete":
            raise KeyboardInterrupt

    space.snapshot(models.base("llama", 1))
    with toy(folder, has_replicas=lambda: True, **{step: interrupt}) as engine:
        with pytest.raises(KeyboardInterrupt):
            update(engine, space.address)
        assert not engine.is_paused


@pytest.mark.parametrize("how", [{}, {"has_plan": False}, {"repacked": [DOWN]}])
def test_verify_names_what_differs_and_moves_nothing(space, folder, how):
    model = models.base("llama")
    space.snapshot(model, version=1, keep=3)
    with toy(folder, **how) as engine:
        if how:
            with pytest.raises(spaces.SettingError, match="only after an update"):
                verify(engine, space.address)
        else:
            assert verify(engine, space.address) == 1
        update(engine, space.address)
        before = moved(engine)
        # Of a weight that it has reworked, an engine can compare only the first elements.
        model.state_dict()[DOWN][(0, 0) if how else (-1, -1)] += 1
        model.state_dict()["model.norm.weight"][0] += 1
        space.snapshot(model, version=2, keep=3)
        with pytest.raises(spaces.WeightsDifferError, match=f"'{DOWN}' is not as in version 2"):
            verify(engine)
        assert verify(engine, version=1) == 1
        if how:
            space.snapshot(models.base("llama"), version=3, keep=3)
            with pytest.raises(spaces.WeightsDifferError, match="made from version 1"):
                verify(engine)
        engine.weights[DOWN][-1, -1] += 1
        with pytest.raises(spaces.WeightsDifferError, match=DOWN):
            verify(engine, version=1)
        assert moved(engine) - before < before / 10
        update(engine)
        engine.weights["unknown"] = torch.ones(1)
        with pytest.raises(spaces.SettingError, match="does not hold unknown"):
            verify(engine)


def test_follow_takes_every_nth_version_and_the_last(folder, tmp_path):
    model, taken, has_taken = models.base("llama"), [], threading.Semaphore(0)

    def note(version):
        taken.append(version)
        has_taken.release()

    with toy(folder) as engine, ThreadPoolExecutor(1) as pool:
        with spaces.Spaces() as space:
            last = pool.submit(follow, engine, space.address, every=2, on_update=note)
            for version in range(6):
                space.snapshot(models.perturb(model, version), version=version)
                assert version % 2 or has_taken.acquire(timeout=30)
        assert last.result() == 5 and taken == [0, 2, 4, 5] and engine.version == "5"
        models.assert_same(engine.weights, files_of(model, tmp_path))


def publish(me, port, version, folder):
    weights = load_file(folder / "model.safetensors")
    me.space = spaces.Spaces(port=port, token="token")
    me.space.snapshot({name: one + version for name, one in weights.items()}, version=version)


@pytest.mark.slow
def test_the_command_follows_a_restart_and_tells_a_crash(lab, folder, monkeypatch, capsys):
    monkeypatch.setenv("SPACES_TOKEN", "token")
    monkeypatch.setattr("signal.signal", lambda *_: None)
    port, jobs, taken = free_port(), [lab.group(1)], []
    jobs[0].run(publish, port, 9, folder)

    def crash(version):
        taken.append(version)
        jobs[-1][0].kill()
        if len(taken) == 1:
            jobs.append(lab.group(1))
            jobs[-1].run(publish, port, 4, folder)

    with toy(folder) as engine:
        monkeypatch.setattr(calls, "_driver_for", lambda *_: engine)
        for name, status in ("verify", 1), ("update", 0), ("verify", 0):
            with pytest.raises(SystemExit, match=str(status)):
                command.main(calls, [name, "url", f"127.0.0.1:{port}"])
        assert capsys.readouterr().out == "Serving 9.\nThe weights are those of version 9.\n"
        with pytest.raises(spaces.PeerUnavailableError, match="crashed"):
            follow(engine, on_update=crash, timeout=2)
        assert taken == [9, 4] and engine.version == "4" and not engine.is_paused
        assert torch.equal(engine.weights[DOWN], models.base("llama").state_dict()[DOWN] + 4)


def test_engines_relay_deltas_to_each_other(space, tmp_path, monkeypatch):
    monkeypatch.setenv("SPACES_ROUTES", "stream")
    weights = {"weight": torch.randn(512, 256).bfloat16()}
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "unknown to transformers"}')
    with toy(tmp_path) as first, toy(tmp_path) as second:
        for version, most in (1, 1), (2, 1.05):
            weights["weight"].view(-1)[::50] += 1
            space.snapshot(weights, version=version, delta=True)
            for engine in first, second:
                assert update(engine, space.address, delta=True, relay=True) == version
                models.assert_same(engine.weights, weights)
            assert space.metrics()["bytes_served"] <= most * weights["weight"].nbytes


def write_twice(me, folder, address):
    import torch.distributed as dist

    def fail(*_):
        raise spaces.PeerUnavailableError("It is cut off.")

    outcomes, asked = [], request("write", {"address": address, "timeout": 20})
    with toy(folder, group=dist.group.WORLD) as engine:
        if dist.get_rank():
            engine.worker.trainer.delta_base = fail
        for _ in range(2):
            engine.worker.write(engine, asked)
            outcomes.append((str(engine.worker.failure), engine.worker.version))
            vars(engine.worker.trainer).pop("delta_base", None)
    return outcomes


@pytest.mark.slow
def test_no_worker_waits_for_one_that_has_failed_before_its_read(lab, tmp_path, monkeypatch):
    monkeypatch.setenv("SPACES_TOKEN", "token")
    save_file({"weight": torch.zeros(2)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "unknown to transformers"}')
    workers = lab.group(2)
    with spaces.Spaces() as space:
        space.snapshot({"weight": torch.ones(2)}, version=4)
        found = workers.run(write_twice, tmp_path, space.address)
    assert found == [[("On worker 1: It is cut off.", None), ("None", 4)]] * 2
