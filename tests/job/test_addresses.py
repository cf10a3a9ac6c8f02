"""Where a rank listens, and what it tells the others."""

import socket
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

import spaces
from spaces.job import addresses
from spaces.job.identity import find_job
from spaces.job.join import Listening
from spaces.job.rank import Rank
from spaces_core import settings
from tests.ports import free_port


@pytest.fixture
def resolve(monkeypatch):
    """Has the name "node" resolve to some addresses, and no other name to any."""
    real = socket.getaddrinfo

    def resolve(*found):
        def getaddrinfo(host, port, *args, **options):
            options["flags"] = socket.AI_NUMERICHOST
            hosts = found if host == "node" else [host]
            return [one for host in hosts for one in real(host, port, *args[:3], **options)]

        monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)

    return resolve


@pytest.mark.parametrize(
    ("host", "advertise", "expected"),
    [
        (None, None, ("127.0.0.1", "127.0.0.1", None)),
        ("[::1]", None, ("::1", "::1", None)),
        (None, "trainer-0", ("0.0.0.0", "trainer-0", None)),
        ("127.0.0.1", "trainer-0:9000", ("127.0.0.1", "trainer-0", 9000)),
        (None, "[::1]:9000", ("::", "::1", 9000)),
    ],
)
def test_where_a_rank_listens_and_what_it_advertises(host, advertise, expected):
    assert addresses.choose_binding(host, advertise, True, []) == expected


@pytest.mark.parametrize("usable", ["192.0.2.7", "2001:db8::7"])
def test_a_link_local_address_of_the_rendezvous_host_is_passed_over(resolve, monkeypatch, usable):
    """With a stand-in for the kernel's routing, which gives the source without its interface."""
    resolve("fe80::7", usable)
    targets = []
    probe = SimpleNamespace(connect=targets.append, getsockname=lambda: targets[-1])
    monkeypatch.setattr(socket, "socket", lambda *_: nullcontext(probe))
    assert addresses.choose_binding(None, None, False, ["node"]) == (usable, usable, None)


def test_a_host_with_a_link_local_address_listens_on_its_other_one(resolve, lab):
    resolve("fe80::7", "127.0.0.1")
    assert addresses.choose_binding("node", None, False, []) == ("127.0.0.1", "node", None)
    owner = lab.keep(spaces.Spaces(host="node", advertise="127.0.0.1"))
    owner.register("x", torch.ones(2))
    reader = lab.keep(spaces.connect(owner.address, routes=["stream"]))
    assert reader.get_tensor("x").local_copy().tolist() == [1, 1]


@pytest.mark.parametrize(
    ("advertise", "kept"),
    [(None, None), ("gateway", "gateway"), ("gateway:9000", None), ("node:9000", "node")],
)
def test_a_second_space_advertises_no_mapped_port(resolve, monkeypatch, advertise, kept):
    resolve("127.0.0.1")
    monkeypatch.setenv("SPACES_ADVERTISE", advertise or "")
    monkeypatch.setenv("SPACES_TOKEN", "secret")
    assert vars(Listening.for_second_space()) == vars(Listening()) | {"advertise": kept}


def test_a_second_space_is_reached_beside_the_one_whose_port_is_advertised(lab, monkeypatch):
    monkeypatch.setenv("SPACES_HOST", "127.0.0.1")
    monkeypatch.setenv("SPACES_ADVERTISE", f"127.0.0.1:{(port := free_port())}")
    first = lab.keep(spaces.Spaces(port=port))
    second = Rank("second", find_job(None, 0, 1, None, 20), Listening.for_second_space(), 20)
    try:
        assert first.address == f"127.0.0.1:{port}" != second.address
        assert lab.keep(spaces.connect(second.address, second.token)).names() == []
    finally:
        second.close(wait=False)


@pytest.mark.parametrize(("value", "read"), [("tcp://10.0.0.1:7400", None), (" 7400", "7400")])
def test_what_a_kubernetes_service_puts_in_a_port_variable_is_no_setting(monkeypatch, value, read):
    monkeypatch.setenv("SPACES_PORT", value)
    monkeypatch.setenv("SPACES_TOKEN", value)
    assert (settings.variable("PORT"), settings.token(None)) == (read, value.strip())
