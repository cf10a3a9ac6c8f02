"""Which ports are encrypted by default, and what a user is told if two sides do not match."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch
import torch.distributed as dist
import trustme
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from grpc_health.v1 import health_pb2, health_pb2_grpc

import spaces
from benchmarks.certificates import certify
from spaces import TLS, AuthenticationError, SettingError, Spaces
from spaces.job.addresses import ListenAddress
from spaces_client.lookup import BootstrapAddress
from spaces_core.net.credentials import Credentials
from spaces_core.net.network import is_loopback, split_address
from spaces_core.net.port_probe import probe_port
from spaces_core.net.token_certificates import HOST_NAME, certificates_for
from spaces_protos import spaces_pb2 as pb
from tests.data import arange
from tests.events import eventually
from tests.ports import RawClient, free_port


def read(lab, address, *arguments, **options):
    reader = lab.keep(spaces.connect(address, *arguments, **options))
    return reader.get_tensor("x").local_copy().tolist()


def serve(lab, **options):
    space = lab.keep(Spaces(**options))
    space.register("x", arange(3))
    return space


def start_together(store, *options):
    with ThreadPoolExecutor(len(options)) as pool:
        return [
            pool.submit(Spaces, store=store, rank=rank, world_size=len(options), **own)
            for rank, own in enumerate(options)
        ]


@pytest.mark.parametrize(
    ("listen", "advertise", "exposed"),
    [
        ("127.0.0.1", "localhost", False),
        ("::1", "::1", False),
        ("0.0.0.0", "127.0.0.1", True),
        ("127.0.0.1", "gateway", True),
        ("10.0.0.5", "10.0.0.5", True),
        ("127.example.org", "127.example.org", True),
    ],
)
def test_a_port_counts_as_private_only_on_loopback(listen, advertise, exposed):
    assert ListenAddress(listen, advertise).is_exposed == exposed


def test_no_roster_leads_to_clear_text_beyond_this_host():
    assert Credentials("t", None).for_port("10.0.0.5:1", encrypted=False).tls is True
    assert Credentials("t", None).for_port("127.0.0.1:1", encrypted=True).tls is True
    assert Credentials("t", None).for_port("127.0.0.1:1").tls is False
    assert not is_loopback("localhost.example.org:1")


def test_a_loopback_port_takes_a_plain_health_check(lab):
    channel = lab.keep(RawClient(serve(lab).address, "")).channel
    reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30)
    assert reply.status == reply.SERVING


@pytest.mark.parametrize("route", ["mapped", "stream", "grpc"])
def test_a_reader_on_the_same_host_needs_no_setting_for_an_encrypted_port(lab, route):
    (holder,) = lab.job(1, tls=True, token="t")
    holder.run(lambda me: me.space.snapshot({"x": arange(3)}))
    assert read(lab, holder.run(lambda me: me.space.address), "t", routes=[route]) == [0, 1, 2]


def test_every_mismatch_is_named_at_once(lab, tmp_path, monkeypatch):
    own = certify(tmp_path / "tls", trustme.CA())
    clear, derived, certified = (
        serve(lab, tls=tls, token="t").address for tls in (False, True, own)
    )
    for address, tls, words in [
        (clear, True, "answers in clear text.*tls=True"),
        (clear, TLS(ca=own.ca), "answers in clear text.*tls=TLS"),
        (derived, False, "encrypts with its token.*tls=False"),
        (derived, TLS(ca=own.ca), "encrypts with its token.*tls=TLS"),
        (certified, None, "a certificate of its own.*TLS.ca="),
        (certified, False, "a certificate of its own.*tls=False"),
    ]:
        with pytest.raises(SettingError, match=words):
            spaces.connect(address, "t", tls, timeout=600)
    for token in "stranger", None:
        with pytest.raises(AuthenticationError, match="missing or wrong"):
            spaces.connect(derived, token, timeout=600)
    monkeypatch.setenv("SPACES_TLS", "0")
    with pytest.raises(SettingError, match="SPACES_TLS=0"):
        spaces.connect(derived, "t", timeout=600)
    assert read(lab, derived, "t", True) == read(lab, clear, "t") == [0, 1, 2]


def test_the_grpc_port_takes_no_token_in_place_of_its_certificate(lab):
    address, ours = serve(lab, tls=True, token="t").address, certificates_for("t")

    def describe(key, cert):
        secrets = grpc.ssl_channel_credentials(ours.ca, key, cert)
        options = [("grpc.ssl_target_name_override", HOST_NAME), ("grpc.enable_http_proxy", 0)]
        client = lab.keep(RawClient(address, "t"))
        client.channel = lab.keep(grpc.secure_channel(address, secrets, options))
        return client.call("Describe", pb.DescribeRequest())

    assert describe(ours.key, ours.cert).members[0].encrypted
    for wrong in (None, None), certificates_for("stranger")[1:]:
        with pytest.raises(grpc.RpcError):
            describe(*wrong)


def test_the_authority_is_the_one_that_the_protocol_page_describes():
    salt = b"tensor-spaces authority 1"
    seed = hashlib.scrypt(b"t", salt=salt, n=2**15, r=8, p=3, dklen=40, maxmem=1 << 26)
    secret = int.from_bytes(seed, "big") % (ec.SECP256R1().group_order - 1) + 1
    expected = ec.derive_private_key(secret, ec.SECP256R1()).public_key()
    assert x509.load_pem_x509_certificate(certificates_for("t").ca).public_key() == expected


def test_ranks_that_do_not_match_fail_as_they_start():
    for start in start_together(dist.HashStore(), {}, {"tls": False}):
        with pytest.raises(SettingError, match="rank 1 uses clear text .tls=False"):
            start.result()
    tokens = ({"tls": True, "token": token} for token in ("t", "t", "stranger"))
    for start in start_together(dist.HashStore(), *tokens):
        with pytest.raises(AuthenticationError, match="Ranks 1 and 2 were given different tokens"):
            start.result()


def test_a_made_up_token_cannot_be_read_in_the_store(lab, tmp_path):
    """A FileStore only appends, so its file has everything that was ever posted."""
    store = dist.FileStore(str(tmp_path / "store"), -1)
    ranks = [lab.keep(start.result()) for start in start_together(store, {}, {}, {})]
    (token,) = {space.token for space in ranks}
    posted = (tmp_path / "store").read_bytes()
    assert ranks[2].address.encode() in posted and token[:12].encode() not in posted
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(Spaces.close, ranks))


def test_a_reader_follows_a_job_that_restarts_with_other_protection(lab):
    port, reader = free_port(), None

    def has(value):
        try:
            return reader.get_tensor("x").local_copy(timeout=1).item() == value
        except spaces.SpacesError:
            return False

    for run, tls in enumerate([True, True, None]):
        (holder,) = lab.job(1, port=port, tls=tls)
        holder.run(lambda me, run: me.space.register("x", torch.tensor(run)), run)
        reader = reader or lab.keep(spaces.connect(f"127.0.0.1:{port}", routes=["stream"]))
        assert eventually(lambda run=run: has(run))
        holder.kill()


@pytest.mark.parametrize("tls", [None, True])
def test_a_reader_waits_for_a_restarted_job_to_list_its_new_token(lab, tls):
    token, address = lab.job(1, tls=tls)[0].run(lambda me: (me.space.token, me.space.address))
    listed = iter(["old", None, None, None])
    bootstrap = lab.keep(BootstrapAddress(address, None, lambda: next(listed, token)))
    assert bootstrap.call("Describe", pb.DescribeRequest(), 30).members


def test_a_probe_tells_the_kinds_of_port_apart(lab):
    port = split_address(serve(lab).address)[1]
    assert probe_port(f"localhost:{port}", 30) == (f"127.0.0.1:{port}", None)
    assert probe_port(serve(lab, tls=True, token="t").address, 30).certificate
    assert probe_port(f"127.0.0.1:{free_port()}", 30) is None
