"""Tokens, and the files that hold them."""

import logging
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
import torch.distributed as dist

import spaces
from spaces import AuthenticationError, PeerUnavailableError, Spaces
from spaces.job import discovery
from spaces_core.net.network import split_address
from spaces_protos import spaces_pb2 as pb
from tests.data import arange
from tests.ports import RawClient


@pytest.mark.parametrize("token", ["", "wrong", "righ", "rightt"])
def test_no_call_passes_without_the_token(lab, token):
    space = lab.keep(Spaces(token="right"))
    intruder = lab.keep(RawClient(space.address, token))
    for method in pb.DESCRIPTOR.services_by_name["Space"].methods:
        call = intruder.channel.unary_stream(f"/tensor_spaces.v1.Space/{method.name}")
        with pytest.raises(grpc.RpcError) as caught:
            next(call(b"", metadata=intruder.metadata if token else (), timeout=30))
        assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
    sock, error = lab.keep(RawClient(space.address, "right")).stream(token=token or None)
    assert error.startswith("AuthenticationError") and "right" not in error
    assert sock.recv(1) == b""


def test_connect_with_a_wrong_token_or_address(lab):
    space = lab.keep(Spaces(token="right"))
    for token in ("wrong", None):
        with pytest.raises(AuthenticationError, match="missing or wrong") as caught:
            spaces.connect(space.address, token, timeout=600)
        assert isinstance(caught.value, PermissionError)
    for address in ("localhost", f"http://{space.address}"):
        with pytest.raises(spaces.SettingError, match="host:port"):
            spaces.connect(address, "right")
    space.close()
    with pytest.raises(PeerUnavailableError, match="nothing listens"):
        spaces.connect(space.address, "right", timeout=0.3)


def test_a_made_up_token_is_in_a_private_file_for_as_long_as_the_space_lives(tmp_path, monkeypatch):
    monkeypatch.setenv("SPACES_RUNTIME_DIR", str(folder := tmp_path / "new"))
    with Spaces() as space, Spaces("chosen", token="my-own-secret"):
        assert len(space.token) >= 32
        assert [path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())] == [
            0o700,
            0o600,
            0o600,
        ]
        assert not any("my-own-secret" in path.read_text() for path in folder.iterdir())
        port = split_address(space.address)[1]
        assert discovery.token_for(f"localhost:{port}") == space.token
        assert discovery.token_for(f"another-host:{port}") is None
    assert not list(folder.iterdir())


def test_a_made_up_token_is_found_on_loopback_only_if_the_rank_listens_there():
    with Spaces(advertise="127.0.0.2") as space:
        space.register("w", arange(2))
        with spaces.connect(f"127.0.0.1:{split_address(space.address)[1]}") as reader:
            assert reader.names() == ["w"]
    with Spaces(host="127.0.0.2") as space:
        assert discovery.token_for(f"127.0.0.1:{split_address(space.address)[1]}") is None


def test_a_folder_that_others_can_write_to_gets_no_token(tmp_path, monkeypatch, caplog):
    tmp_path.chmod(0o777)
    monkeypatch.setenv("SPACES_RUNTIME_DIR", str(tmp_path))
    with Spaces():
        assert not list(tmp_path.iterdir())
    assert "only this user" in caplog.text


def test_the_file_of_a_killed_rank_is_cleared_away(lab):
    (holder,) = lab.job(1)
    address = holder.run(lambda me: me.space.address)
    holder.kill()
    assert discovery.token_for(address) is None
    folder = Path(os.environ["SPACES_RUNTIME_DIR"])
    assert not any(address in path.read_text() for path in folder.iterdir())


def test_a_chosen_token_is_neither_stored_nor_logged(tmp_path, caplog, capfd):
    caplog.set_level(logging.DEBUG)

    def rank(number):
        store = dist.FileStore(str(tmp_path / "store"), -1)
        with Spaces(
            store=store, rank=number, world_size=2, token="s3cr3t", routes=["stream"]
        ) as space:
            space.register(str(number), arange(2))
            space.get_tensor(str(1 - number)).local_copy()
            return (tmp_path / "store").read_bytes().decode(errors="ignore") + repr(
                vars(space._client)
            )

    with ThreadPoolExecutor(2) as pool:
        assert "s3cr3t" not in "".join(
            [*pool.map(rank, range(2)), caplog.text, *capfd.readouterr()]
        )


def test_ranks_with_different_tokens_are_told_so(lab):
    def join(tokens):
        store = dist.HashStore()
        with ThreadPoolExecutor(2) as pool:
            return [
                pool.submit(Spaces, store=store, rank=r, world_size=2, token=tokens[r])
                for r in range(2)
            ]

    assert all(isinstance(start.exception(), AuthenticationError) for start in join([None, "a"]))
    first, _ = (lab.keep(start.result()) for start in join(["a", "b"]))
    with pytest.raises(AuthenticationError, match="Rank 1 refused"):
        first.get_tensor("x").local_copy()


def test_a_one_host_job_listens_on_loopback_only(lab):
    def listening(me):
        inodes = {
            os.path.realpath(path).rpartition("[")[2][:-1]
            for path in Path("/proc/self/fd").iterdir()
        }
        tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]
        rows = [
            line.split()
            for table in tables
            if table.exists()
            for line in table.read_text().splitlines()
        ]
        return [row[1].partition(":")[0] for row in rows if row[3] == "0A" and row[9] in inodes]

    loopback = socket.inet_aton("127.0.0.1")[::-1].hex().upper()
    for addresses in lab.job(2).run(listening):
        assert [address[-8:] for address in addresses] == [loopback] * 2
