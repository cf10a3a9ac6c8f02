"""Checkpoints in an S3 server and in Azurite on loopback, also behind a network that fails."""

import itertools
import json
import os
import secrets
import signal
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import spaces
from benchmarks import s3
from benchmarks.harness import reset_peak_mib, resident_mib
from spaces.checkpoint.storage.locations import locate
from spaces_core.faults import inject
from tests.checkpoint import azurite
from tests.checkpoint.proxy import Proxy
from tests.checkpoint.test_huggingface import TOKENS, build
from tests.checkpoint.test_options import fresh, moment, trained
from tests.data import arange

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is")]

STORES = {"s3": s3, "az": azurite}


@pytest.fixture(scope="module", params=STORES)
def scheme(request):
    if not (store := STORES[request.param]).is_installed():
        pytest.skip(store.MISSING)
    return request.param


@pytest.fixture(scope="module")
def endpoint(scheme):
    with STORES[scheme].serve() as endpoint:
        yield endpoint


def point_at(endpoint, scheme, monkeypatch):
    for name, value in STORES[scheme].client_environment(endpoint).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def url(scheme, endpoint, monkeypatch):
    point_at(endpoint, scheme, monkeypatch)
    return f"{scheme}://{s3.BUCKET}/{secrets.token_hex(4)}/größe 1"


@pytest.fixture
def proxy(scheme, endpoint, url, monkeypatch):
    monkeypatch.setattr("spaces.checkpoint.storage.bucket.LONGEST_PAUSE", 0.2)
    with closing(Proxy(endpoint)) as proxy:
        point_at(proxy.endpoint, scheme, monkeypatch)
        yield proxy


def at(step, mebibytes=20):
    return {"w": arange(mebibytes << 18) + step, "step": step}


def step_in(url):
    spaces.load(state := {}, url)
    assert torch.equal(state["w"], arange(len(state["w"])) + state["step"])
    return state["step"]


def test_ranks_save_and_others_and_stock_dcp_load(lab, url):
    def run(me):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard, distribute_tensor

        torch.manual_seed(0)
        x = distribute_tensor(arange(3000, 2000), init_device_mesh("cpu", (2,)), [Shard(0)])
        for policy in ("majority", "in_place"):
            spaces.save((state := trained("a")) | {"x": x}, url, policy=policy)
        return moment(state, "a")

    expected = lab.group(2).run(run)[0]
    assert len(locate(url).names()) == 3
    spaces.load(state := fresh("a") | {"x": torch.zeros(3000, 2000)}, url + "/")
    assert torch.equal(state["x"], arange(3000, 2000)) and torch.equal(moment(state, "a"), expected)

    def stock(me):
        dcp.load(state := {"x": torch.zeros(3000, 2000)}, checkpoint_id=url, no_dist=True)
        dcp.save(at(3), checkpoint_id=url + "-stock", no_dist=True)
        return torch.equal(state["x"], arange(3000, 2000))

    assert lab.process().run(stock) and step_in(url + "-stock") == 3


def test_a_model_goes_to_a_bucket_and_comes_back(url, tmp_path):
    spaces.save(model := build("mixtral"), url, format="hf")
    with pytest.raises(spaces.CheckpointError, match="already holds"):
        spaces.save(model, url, format="hf")
    spaces.load(new := build("mixtral", 1), url)
    for name in locate(url).names():
        (tmp_path / name).write_bytes((locate(url) / name).read_bytes())
    downloaded = type(model).from_pretrained(tmp_path, experts_implementation="eager")
    assert all(torch.equal(one(TOKENS).logits, model(TOKENS).logits) for one in (new, downloaded))


def test_a_series_is_pruned_and_falls_back(url):
    checkpoints = spaces.Checkpoints(url, keep=2)
    assert checkpoints.restore({}) is None
    (locate(url) / "step-1/notes.txt").replace(b"mine")
    for step in (1, 2, 3):
        checkpoints.save_async(at(step, 1), step)
    checkpoints.wait()
    assert checkpoints.steps() == [2, 3] and (locate(url) / "step-1").names() == ["notes.txt"]
    file = (newest := locate(url) / "step-3") / max(newest.names())
    file.replace(file.read_bytes()[:5000] + b"\xff" + file.read_bytes()[5001:])
    with pytest.warns(UserWarning, match="Step 3 is passed over"):
        assert checkpoints.restore(state := {}) == state["step"] == 2


@pytest.mark.parametrize("format", ["dcp", "safetensors"])
@pytest.mark.parametrize("point", ["storage.wrote", "storage.renaming", "storage.renamed"])
def test_a_killed_save_leaves_the_old_or_the_new_and_the_next_tidies(lab, url, point, format):
    def state(step):
        return at(step) | {"step": torch.tensor(step)}

    def die(me):
        with inject(point, lambda *_: os.kill(os.getpid(), signal.SIGKILL)):
            spaces.save(state(2), url, format=format)

    if format == "dcp":
        spaces.save(state(1), url)
    with pytest.raises(EOFError):
        lab.process().run(die)
    if point == "storage.renamed":
        assert step_in(url) == 2
    elif format == "dcp":
        assert step_in(url) == 1
    else:
        with pytest.raises(spaces.CheckpointError, match="holds no checkpoint"):
            step_in(url)
    if format == "dcp" or point != "storage.renamed":
        spaces.save(state(3), url, format=format)
        assert step_in(url) == 3 and len(locate(url).names()) == 2


@pytest.mark.parametrize("is_first", [False, True])
def test_of_two_jobs_at_once_one_wins_whole(lab, url, is_first):
    other = lab.process()
    if not is_first:
        spaces.save(at(0, 1), url)
    overtake = inject("storage.renaming", lambda: other.run(lambda me: spaces.save(at(2, 1), url)))
    with overtake, pytest.raises(spaces.CheckpointError, match="Another job has saved"):
        spaces.save(at(1, 1), url)
    assert step_in(url) == 2 and len(locate(url).names()) == 2


def test_a_load_that_a_save_overtakes_gives_the_new_one(url):
    spaces.save(at(1, 1), url)
    saves = [lambda: spaces.save(at(2, 1), url)]
    with inject("load.fill", lambda: saves and saves.pop()()):
        assert step_in(url) == 2


@pytest.mark.parametrize("fault", ["503", "drop", "cut", "unanswered"])
def test_passing_faults_are_outlasted(url, proxy, fault):
    spaces.save(at(0, 1), url)
    seen = set()

    def once_each(method, path):
        kind = method, path.partition("uploadId")[0]
        return None if kind in seen else seen.add(kind) or fault

    proxy.fault = once_each
    spaces.save(at(1), url)
    seen.clear()
    assert step_in(url) == 1 and len(proxy.spoiled) > 8


def test_a_store_that_stays_down_is_an_error_and_no_reason_to_go_back(url, proxy):
    checkpoints = spaces.Checkpoints(url)
    for step in (1, 2):
        checkpoints.save(at(step, 1), step)
    proxy.fault = lambda method, path: "503" if "distcp" in path and method != "DELETE" else None
    for call in (lambda: checkpoints.save(at(3), 3), lambda: checkpoints.restore({})):
        with pytest.raises(spaces.CheckpointError, match="503") as caught:
            call()
        assert "damaged" not in str(caught.value)
    proxy.fault = lambda method, path: None
    assert checkpoints.restore({}) == 2


def test_ctrl_c_ends_a_load_from_a_silent_store(url, proxy):
    spaces.save(at(1, 1), url)
    main, count = threading.main_thread().ident, itertools.count()
    proxy.fault = lambda *_: (next(count) or signal.pthread_kill(main, signal.SIGINT), "hang")[1]
    with pytest.raises(KeyboardInterrupt):
        spaces.load({}, url)
    assert not proxy.ended.is_set()


def test_a_large_save_and_load_take_little_memory(lab, url):
    def run(me):
        spaces.save(at(0), url)
        spaces.load(at(0), url)
        state, extra = {"w": torch.ones(100 << 20)}, []
        for call in (spaces.save, spaces.load):
            before = reset_peak_mib()
            call(state, url)
            extra.append(resident_mib("VmHWM") - before)
        return extra

    saving, loading = lab.process().run(run)
    assert saving < 128 and loading < 64


def test_wrong_settings_are_named(scheme, url, monkeypatch):
    with pytest.raises(spaces.CheckpointError, match="does not exist"):
        spaces.load({}, url)
    with pytest.raises(spaces.SettingError, match="lost a slash"):
        spaces.save({}, Path(url))
    with pytest.raises(spaces.CheckpointError, match="nobucket"):
        spaces.Checkpoints(f"{scheme}://nobucket/run").restore({})
    for name in ("AWS_SECRET_ACCESS_KEY", "AZURE_STORAGE_ACCOUNT_KEY"):
        monkeypatch.setenv(name, "wrongkey")
    with pytest.raises(spaces.CheckpointError, match="403"):
        spaces.Checkpoints(url).restore({})


@pytest.mark.parametrize("scheme", ["s3"], indirect=True)
def test_an_aws_profile_takes_the_place_of_keys(url, monkeypatch, tmp_path):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(profiles := tmp_path / "credentials"))
    with pytest.raises(spaces.SettingError, match="Check the store's credentials"):
        spaces.save({}, url)
    profiles.write_text("[team]\naws_access_key_id = dummy\naws_secret_access_key = dummy\n")
    monkeypatch.setenv("AWS_PROFILE", "team")
    spaces.save(at(1, 1), url)
    assert step_in(url) == 1


def test_the_command_line_takes_urls(url):
    spaces.save(at(1, 1), url)

    def run(*words):
        command = [sys.executable, "-m", "spaces", *words, "--json"]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    assert run("export", url, f"{url}-out", "--dtype", "float64")["bytes"] == 2 << 20
    assert run("get", f"{url}-out", "w[2:4]")["values"] == [3, 4]
    assert run("verify", url)[url]["checksums"]
