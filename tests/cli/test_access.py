"""Getting into a space: addresses, tokens and TLS, and what doctor says about the routes."""

import resource
import shutil
import socket
import subprocess
import time

import pytest
import torch

from spaces import TLS
from spaces.space import rank_of
from tests.cli.conftest import Shell
from tests.client.routes import REMOTE_ROUTES
from tests.gpu import needs_gpu
from tests.ranks import Job

pytestmark = pytest.mark.usefixtures("no_spaces")


@pytest.fixture
def unused_address():
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{taken.getsockname()[1]}"


def _one_rank(lab, environment=None, **options):
    job = lab.open(Job([lab.process(**environment or {})]), host="127.0.0.1", **options)
    return job.run(lambda me: me.space.register("w", torch.ones(2)) or me.space.address)[0]


@pytest.mark.parametrize(
    "command",
    [
        ["ls"],
        ["locality", "w"],
        ["get", "w", "-o", "{}/w.pt"],
        ["doctor"],
        ["export", "{}/out"],
        ["diff", "{}"],
    ],
)
def test_a_wrong_address_or_token_is_one_line(spaces, lab, unused_address, tmp_path, command):
    name, *rest = [word.format(tmp_path) for word in command]
    line = spaces(name, unused_address, *rest, "--wait", 0.3).failure()
    assert unused_address in line and "nothing listens" in line
    line = spaces(name, _one_rank(lab), *rest, "--token", "wrong-secret").failure()
    assert "refused the token" in line and "wrong-secret" not in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["ls"], "no space running on this host"),
        (["ls", "localhost", "*"], "Write it as host:port"),
        (["ls", "localhost:99999"], "Write it as host:port"),
        (["ls", "--colour"], "No such option"),
        (["ls", "--timeout", "nan"], "above 0"),
        (["ls", "--tls-cert", "a.pem"], "--tls-key together"),
        (["ls", "--tls-ca", "missing.pem"], "missing.pem"),
        (["ls", "--tls-ca", __file__], "Pass unencrypted PEM files"),
        (["get"], "NAME is missing"),
        (["list"], "No such command"),
    ],
)
def test_a_mistake_is_one_line(spaces, arguments, cause):
    assert cause in spaces(*arguments).failure()


def test_two_spaces_need_an_address(spaces, lab):
    first, second = _one_rank(lab), _one_rank(lab, name="other")
    line = spaces("ls").failure()
    assert first in line and f"{second} ('other'" in line
    assert "'other'" in spaces("ls", SPACES_ADDRESS=second).lines()[-1]


def test_a_token_that_the_user_chose_must_be_given(spaces, lab):
    _one_rank(lab, token="chosen")
    assert "needs its token" in spaces("ls").failure()
    assert list(spaces("ls", "--json", SPACES_TOKEN="chosen").json()) == ["w"]
    assert spaces("get", "w", "--json", "--token", "chosen").json()["values"] == [1, 1]


def test_wait_outlasts_a_job_that_is_starting(lab):
    shell = Shell(lab.process())
    shell.start("ls", "--wait", 60)
    time.sleep(0.5)
    address = _one_rank(lab)
    assert address in shell.result().lines()[-1]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_mutual_tls(spaces, lab, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    extras = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run([*request.split(), *extras], check=True, capture_output=True)
    _one_rank(lab, tls=TLS(cert, key, cert, mutual=True))
    tls = ["--tls-ca", cert, "--tls-cert", cert, "--tls-key", key]
    assert spaces("get", "w", "--json", *tls).json()["values"] == [1, 1]
    routes = spaces("doctor", "--json", *tls).json()["ranks"]["0"]
    assert routes["grpc"]["open"] and routes["stream"]["open"]
    assert "TLS" in spaces("ls", "--wait", 0.5).failure()
    assert "TLS" in spaces("ls", "--wait", 0.5, "--tls-ca", cert).failure()


def test_doctor_without_a_space_checks_the_host(spaces):
    found = spaces("doctor", "--json").json()
    assert (found["spaces"], found["ranks"]) == ([], {})
    assert spaces("doctor").lines()[1].startswith("direct this host")


def test_doctor_finds_all_routes_open(spaces, lab):
    lab.open(Job(lab.process(SPACES_ALLOW_PTRACE="1") for _ in range(2)))
    assert spaces("doctor").lines()[1:] == [f"{route} 0-1 open" for route in REMOTE_ROUTES]


def test_doctor_says_why_some_memory_is_not_mapped(spaces, lab):
    def publish(me):
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        for index in range(20):
            me.space.snapshot({f"w{index}": torch.ones(1)})

    (job := lab.job(1)).run(publish)
    found = spaces("doctor", "--json").json()["ranks"]["0"]["mapped"]
    assert found["open"] and "ulimit" in found["reason"] and "Raise" in found["fix"]
    job.run(lambda me: [me.space.unregister(f"w{index}") for index in range(20)])
    assert spaces("doctor", "--json").json()["ranks"]["0"]["mapped"]["reason"] is None


@needs_gpu
@pytest.mark.parametrize(
    ("rank", "reader", "fix"),
    [
        ({"SPACES_CUDA_IPC": "1"}, "1", ""),
        ({"SPACES_CUDA_IPC": "1"}, "0", "SPACES_CUDA_IPC=1"),
        ({}, "1", "SPACES_CUDA_IPC=1"),
        (
            {"SPACES_CUDA_IPC": "1", "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
            "1",
            "snapshot",
        ),
    ],
)
def test_doctor_says_why_gpu_memory_is_not_mapped(lab, rank, reader, fix):
    job = lab.open(Job([lab.process(**rank)]))
    job.run(lambda me: me.space.register("w", torch.ones(2, device="cuda")))
    found = Shell(lab.process())("doctor", "--json", SPACES_CUDA_IPC=reader).json()["ranks"]["0"][
        "mapped"
    ]
    assert found["open"] and (fix in found["fix"] if fix else found["fix"] is None)


def test_doctor_gives_the_reason_and_the_fix(spaces, lab):
    address = _one_rank(lab, {"SPACES_HOST_ID": "far"}, routes=["direct", "grpc"], token="t")
    routes = spaces("doctor", address, "--json", "--token", "t").json()["ranks"]["0"]
    assert routes["direct"]["reason"] == "it is on another host"
    assert "stream is the fastest" in routes["direct"]["fix"]
    assert "routes=" in routes["stream"]["fix"]
    assert routes["grpc"] == {"open": True, "reason": None, "fix": None}
    lines = spaces("doctor", address, "--token", "t", SPACES_ROUTES="stream").lines(status=1)
    assert "grpc 0 closed SPACES_ROUTES leaves it out" in lines


def test_doctor_really_tries_the_stream_port(spaces, lab):
    job = lab.job(1)
    job.run(lambda me: rank_of(me.space).server._stream.close())
    routes = spaces("doctor", "--json").json()["ranks"]["0"]
    assert not routes["stream"]["open"] and "its stream port" in routes["stream"]["fix"]


def test_doctor_reports_a_kernel_that_refuses(lab):
    def refuse(me):
        from spaces_core.host import libc

        def read_process(*_):
            raise PermissionError(1, "Operation not permitted")

        libc.can_read_self()
        libc.read_process = read_process

    _one_rank(lab)
    shell = Shell(lab.process())
    shell.process.run(refuse)
    assert "SPACES_ALLOW_PTRACE" in shell("doctor", "--json").json()["ranks"]["0"]["direct"]["fix"]


def test_doctor_fails_for_a_dead_rank(spaces, lab):
    lab.job(2)[1].kill()
    ranks = spaces("doctor", "--json").json(status=1)["ranks"]
    assert ranks["0"]["grpc"]["open"] and not ranks["1"]["grpc"]["open"]
