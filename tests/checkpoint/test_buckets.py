"""Checkpoints in an S3 server and in Azurite on loopback, also behind a network that fails."""

import itertools
import json
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import spaces
from benchmarks import s3
from benchmarks.harness import reset_peak_mib, resident_mib
from spaces.storage.locations import locate
from spaces_core.faults import inject
from tests.checkpoint import azurite
from tests.checkpoint.proxy import Proxy
from tests.checkpoint.test_huggingface import TOKENS, build
from tests.checkpoint.test_line import gone_back, kill, overtake_restores, resumed
from tests.checkpoint.test_options import fresh, moment, trained
from tests.checkpoint.test_series import at as small
from tests.checkpoint.test_series import filled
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
    monkeypatch.setattr("spaces.storage.connection.LONGEST_PAUSE", 0.2)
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


only_s3 = pytest.mark.parametrize("scheme", ["s3"], indirect=True)


def is_deletion(method, path):
    return method == "DELETE" or (method == "POST" and ("delete" in path or "batch" in path))


@pytest.mark.parametrize("store_copies", [True, False])
def test_going_back_sets_the_later_steps_aside(url, monkeypatch, store_copies):
    if not store_copies:
        monkeypatch.setattr("spaces.storage.bucket.MOST_COPIED_BYTES", 0)
    filled(url, [100, 200, 300])
    (locate(url) / "step-200/samples/a.txt").replace(b"mine")
    with pytest.raises(spaces.CheckpointError, match="already has step"):
        filled(url, [200])
    (checkpoints := gone_back(url, 100)).save(small(7), 200)
    assert resumed(url) == (200, 7) and checkpoints.steps() == [100, 200]
    for old in (200, 300):
        spaces.load(state := small(0), f"{url}/abandoned-step-{old}")
        assert state["step"] == state["w"].min() == old
    assert (locate(url) / "abandoned-step-200/samples/a.txt").read_bytes() == b"mine"
    assert [len(dict((locate(url) / f"step-{n}").walk())) for n in (200, 300)] == [2, 0]


@only_s3
@pytest.mark.parametrize("copies", [1, 2, 3, 4])
def test_a_crash_while_a_step_is_set_aside_loses_nothing(lab, url, copies):
    def die(me):
        counts = itertools.count(1)
        with inject("storage.copied", lambda: next(counts) == copies and kill()):
            gone_back(url, 100).save(small(7), 150)

    filled(url, [100, 200, 300])
    with pytest.raises(EOFError):
        lab.process().run(die)
    assert resumed(url) == (300, 300)
    gone_back(url, 100).save(small(7), 150)
    assert resumed(url) == (150, 7)
    aside = [locate(url) / name for name in locate(url).names() if name.startswith("abandoned")]
    states = [(folder, small(0)) for folder in aside if ".metadata" in folder.names()]
    for folder, state in states:
        spaces.load(state, str(folder))
    assert {state["step"] for _, state in states} == {200, 300}


@pytest.mark.parametrize("point", ["restore.listed", "restore.chosen", "load.fill"])
def test_an_evaluator_gets_a_whole_step_beside_a_trainer_that_keeps_one(lab, url, point):
    assert overtake_restores(lab.process(), url, point) == (4, 4)


@only_s3
def test_a_key_that_obstore_cannot_address_is_ignored(url):
    import boto3

    # SeaweedFS would drop the second slash of `run//logs`, which obstore refuses in the same way.
    prefix = url.removeprefix(f"s3://{s3.BUCKET}/")
    for key in ("logs\tx", "step-1/a\tb", "step-3/a\tb"):
        boto3.Session().client("s3").put_object(Bucket=s3.BUCKET, Key=f"{prefix}/{key}", Body=b"x")
    assert filled(url, [1, 2, 3], keep=1).steps() == [3] and resumed(url) == (3, 3)


@pytest.mark.parametrize("scheme", ["az"], indirect=True)
def test_elsewhere_such_a_key_is_named(url):
    from azure.storage.blob import ContainerClient

    settings = os.environ["AZURE_STORAGE_CONNECTION_STRING"]
    key = url.removeprefix(f"az://{s3.BUCKET}/") + "//logs/x"
    ContainerClient.from_connection_string(settings, s3.BUCKET).upload_blob(key, b"x")
    with pytest.raises(spaces.CheckpointError, match="1//.*Rename or delete that object"):
        resumed(url)


@pytest.mark.parametrize("fault", ["reset", "hang", "409", "unanswered"])
@pytest.mark.parametrize("is_first", [False, True])
def test_a_commit_is_repeated(url, proxy, monkeypatch, fault, is_first):
    monkeypatch.setattr("spaces.storage.connection.SILENT_SECONDS", 1.0)
    if not is_first:
        spaces.save(at(0, 1), url)
    faults = [fault]

    def spoil_commit(method, path):
        return faults.pop() if faults and method == "PUT" and ".metadata" in path else None

    proxy.fault = spoil_commit
    spaces.save(at(1, 1), url)
    assert not faults and step_in(url) == 1 and len(locate(url).names()) == 2


def test_a_store_that_refuses_deletes_is_reported(url, proxy, caplog):
    checkpoints = filled(url, [1], keep=1)
    proxy.fault = lambda method, path: "403" if is_deletion(method, path) else None
    for step in (2, 3):
        checkpoints.save(small(step), step)
    told = [record.getMessage() for record in caplog.records if record.name == "spaces"]
    assert len(told) == 2 and "step-1 cannot be deleted" in told[0] and "403" in told[0]
    with pytest.raises(spaces.CheckpointError, match="step-3 cannot be moved"):
        gone_back(url, 2).save(small(7), 3)
    assert resumed(url) == (3, 3)


@pytest.mark.parametrize("condition", ["If-None-Match", "If-Match"])
def test_a_store_without_conditional_puts_fails_before_the_upload(url, proxy, condition):
    if condition == "If-Match":
        spaces.save(at(0, 1), url)
    puts = []

    def refuse_conditions(request):
        if request.command == "PUT":
            puts.append(request.path)
            return "501" if condition in request.headers else None
        return None

    proxy.watch = refuse_conditions
    with pytest.raises(spaces.CheckpointError, match="has no conditional puts"):
        spaces.save(at(1, 1), url)
    assert len(puts) == 1 and "distcp" not in puts[0]


@only_s3
def test_the_files_of_a_user_in_each_step_cost_no_requests(url, proxy):
    checkpoints, counts, requests = spaces.Checkpoints(url, keep=2), [], []
    proxy.fault = lambda *request: requests.append(request)
    for step in range(12):
        requests.clear()
        checkpoints.save(small(step), step)
        counts.append(len(requests))
        (locate(url) / f"step-{step}/metrics.json").replace(b"{}")
    assert len(set(counts[2:])) == 1 and checkpoints.steps() == [10, 11]


@pytest.fixture
def profile(url, monkeypatch, tmp_path):
    """Writes the profile in use. A request to any other host ends at a closed port of this one."""
    for name in ("HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"):
        monkeypatch.setenv(name, "http://127.0.0.1:9")
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.setenv(name, "127.0.0.1")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config := tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
    monkeypatch.setenv("AWS_PROFILE", "team")
    return lambda *lines: config.write_text("\n".join(["[profile team]", *lines]))


@only_s3
@pytest.mark.parametrize("in_services", [False, True])
@pytest.mark.parametrize("variable", [None, "AWS_REGION", "AWS_DEFAULT_REGION"])
def test_a_profile_gives_the_endpoint_and_yields_its_region(
    url, proxy, profile, monkeypatch, in_services, variable
):
    import boto3

    services = ["services = own", "[services own]", "s3 ="] if in_services else []
    profile("region = eu-west-1", *services, "  " * in_services + f"endpoint_url={proxy.endpoint}")
    for name in ("AWS_ENDPOINT_URL", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name)
    if variable:
        monkeypatch.setenv(variable, "us-west-2")
    # No request is made unless it is sure to stay on this host.
    endpoint = locate(url).store.config["endpoint"]
    assert endpoint == proxy.endpoint == boto3.Session().client("s3").meta.endpoint_url
    regions = set()
    proxy.watch = lambda request: regions.add(request.headers["Authorization"].split("/")[2])
    spaces.save(at(1, 1), url)
    assert regions == {"us-west-2" if variable else "eu-west-1"}


@only_s3
def test_credentials_are_renewed_before_they_expire(url, proxy, profile, monkeypatch, tmp_path):
    def issue(key, minutes):
        expiry = datetime.now(timezone.utc) + timedelta(minutes=minutes)
        fields = {"AccessKeyId": key, "SecretAccessKey": "dummy", "Expiration": expiry.isoformat()}
        (tmp_path / "issued").write_text(json.dumps({"Version": 1, **fields}))

    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    profile(f"credential_process = cat {tmp_path / 'issued'}")
    issue("expiring", minutes=2)
    with pytest.raises(spaces.CheckpointError, match="403"):
        spaces.Checkpoints(url).steps()
    issue("dummy", minutes=60)
    # obstore asks at most ten times in a second.
    time.sleep(0.2)
    assert filled(url, [1]).steps() == [1]


@only_s3
def test_federated_credentials_of_google_are_refused_by_name(scheme, monkeypatch, tmp_path):
    (tmp_path / "key.json").write_text('{"type": "external_account"}')
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
    with pytest.raises(spaces.SettingError, match="federated.*service account's key"):
        spaces.Checkpoints("gs://runs/first")


def test_an_index_past_the_limit_is_refused_before_it_is_fetched(url, monkeypatch):
    spaces.save({"step": 1}, url)
    size = (locate(url) / ".metadata").size()
    monkeypatch.setattr("spaces.sources.dcp.metadata.MAX_BYTES", size)
    spaces.load({}, url)
    monkeypatch.setattr("spaces.sources.dcp.metadata.MAX_BYTES", size - 1)
    with pytest.raises(spaces.LimitError, match=f"has {size:,} bytes"):
        spaces.load({}, url)


def test_steps_in_memory_belong_to_a_bucket_as_to_a_folder(url, tmp_path):
    def resume():
        state, checkpoints = {"x": torch.zeros(2)}, spaces.Checkpoints(url, memory=tmp_path)
        return checkpoints.restore(state), checkpoints.restored_from, state["x"][0]

    with spaces.Checkpoints(url, memory=tmp_path) as checkpoints:
        for step in 1, 2:
            checkpoints.save_async({"x": torch.full((2,), float(step))}, step, persist=False)
        assert checkpoints.persist() == 2 and resume() == (2, "memory", 2)
    assert resume() == (2, "storage", 2)
