"""Past a limit comes a quick, typed refusal. Every process here has a cap on memory and time."""

import json
import os
import socket
import struct
import zlib
from contextlib import ExitStack
from pathlib import Path

import grpc
import msgpack
import pytest
import torch
import torch.distributed as dist

import spaces
from spaces import LimitError, ProtocolError
from spaces.cost.models.loading import load_model
from spaces.job import discovery
from spaces.space import rank_of
from spaces_core import limits
from spaces_core.documents import parse_msgpack
from spaces_core.faults import inject
from spaces_core.geometry.boxes import Box, cover
from spaces_core.host import values
from spaces_core.manifest import ADDRESS, GUARD
from spaces_protos import codec, mapped_messages, stream_frames
from spaces_protos import spaces_pb2 as pb
from spaces_protos.field_count import check_request_fields
from tests.caps import cap, capped
from tests.ports import RawClient, status

# Each of these lists claims 60,000 items. msgpack alone would allocate 480 MB for them.
CLAIMS = (b"\xdc" + struct.pack(">H", 60_000)) * 1000 + bytes(60_000)


def nested(depth, kind):
    value = torch.ones(1)
    for _ in range(depth):
        value = {"k": value} if kind is dict else kind([value])
    return value


def endless_states():
    mapping, items, wide = {}, [], {}
    mapping["self"] = mapping
    items.append(items)
    wide.update({key: [wide, wide] for key in "abc"})
    deep = [nested(5000, kind) for kind in (dict, list, tuple)]
    return [mapping, wide, *({"x": value} for value in (items, (mapping,), *deep))]


def test_a_state_that_contains_itself_or_is_too_deep_is_refused_by_every_call(tmp_path):
    def run():
        fine = nested(limits.MAX_DEPTH, dict)
        with spaces.Spaces() as space:
            calls = [
                space.register_state_dict,
                space.snapshot,
                space.pull,
                lambda state: spaces.save(state, tmp_path / "saved", space),
                lambda state: spaces.load(state, tmp_path / "saved"),
            ]
            for call in calls:
                call(fine)
                for state in endless_states():
                    with pytest.raises(LimitError, match="more than 100 levels"):
                        call(state)
            shared = [0, 0]
            for _ in range(60):
                shared = shared, shared
            with pytest.raises(LimitError, match="values"):
                values.encode(shared, "v")
            for shape in ([0, 10**30], [0, 2**62, 2**62], [1] * 100_000):
                with pytest.raises(LimitError):
                    space.register_linear("w", shape, 0, 0, torch.ones(0))
            space.register("empty", torch.ones(0))
            view, model = space.get_tensor("empty"), torch.nn.Linear(1, 1)
            model.itself = model
            for call in (
                lambda: view.reshape(0, 2**62, 2**62),
                lambda: view[(None,) * 100_000],
                lambda: space.register_module(model),
            ):
                with pytest.raises(LimitError):
                    call()

    capped(run, memory=512 << 20)


def test_msgpack_past_a_limit_is_refused():
    def run():
        with pytest.raises(ProtocolError, match="cannot be decoded"):
            parse_msgpack(CLAIMS, "It")
        with pytest.raises(LimitError, match="nested"):
            parse_msgpack(b"\x91" * 10**6, "It")
        with pytest.raises(LimitError, match="values"):
            parse_msgpack(msgpack.packb([[{}] * 1000] * 16_000), "It", most_values=1 << 20)
        packed = b"\x90"
        for _ in range(2000):
            packed = b"\x91" + msgpack.packb(msgpack.ExtType(1, packed))
        for data in (packed, b"\x91" * 1000 + b"\0"):
            with pytest.raises(LimitError, match="more than 100 levels"):
                values.unpack(data, "v")

    capped(run)


def test_a_rank_refuses_requests_past_the_limits_and_serves_on(lab):
    (holder,) = lab.job(1)
    holder.run(lambda me: me.space.snapshot({"w": torch.ones(4)}) and None)
    client = lab.keep(RawClient(*holder.run(lambda me: (me.space.address, me.space.token))))
    holder.run(cap, 512 << 20)
    many = limits.MAX_TENSORS + 1
    relay = pb.Relay(address="127.0.0.1:9", buffer_id=1)
    for method, data, message in [
        ("Read", b"\x0a\0" * 10**5, "100,000 regions"),
        ("Read", b"\x0a\0" * (limits.MAX_REQUEST_BYTES // 2), "more than 65,536 regions"),
        ("Read", b"\x0b" * (2 << 20), "not a valid message"),
        ("GetLocality", b"\x12\0" * 10**5, "100,000 slices"),
        ("FindRelay", pb.RelayRequest(reader=relay, pieces=[1] * many), "4,194,305 pieces"),
        ("FindRelay", pb.RelayRequest(reader={"address": "a..b:9"}), "is not host:port"),
    ]:
        call = client.channel.unary_stream(f"/tensor_spaces.v1.Space/{method}")
        request = data if isinstance(data, bytes) else data.SerializeToString()
        with pytest.raises(grpc.RpcError, match=message):
            list(call(request, metadata=client.metadata, timeout=60))
    region = pb.Region(piece=1, start=[0], step=[1 << 40], length=[1])
    largest = pb.ReadRequest(regions=[region] * limits.MAX_REGIONS, reader="r", base=1)
    assert largest.ByteSize() > 1 << 20
    check_request_fields(largest.SerializeToString())
    pin = pb.PinRequest(pin_id=1, ttl=60, layout_ids=range(10**6))
    client.call("Pin", pin)
    assert holder.run(lambda me: rank_of(me.space).store.table.pins[1].layout_ids) == {1}

    sock, _ = client.stream()
    deep = b"\x82\xa7regions\x90\xa5dtype" + b"\x91" * 1020 + b"\0"
    crowded = msgpack.packb({"regions": [[0] * 60_000] * 250})
    for body, kind in (CLAIMS, "Protocol"), (deep, "Protocol"), (crowded, "Limit"):
        sock.sendall(stream_frames.frame(body))
        assert status(sock).startswith(f"{kind}Error")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as stranger:
        stranger.connect(mapped_messages.address(client.manifest().access.export_socket))
        stranger.send(CLAIMS)
        assert stranger.recv(1) == b""
    with spaces.connect(client.address) as reader:
        assert reader.get_tensor("w").local_copy().tolist() == [1] * 4


def _bomb(nbytes):
    stream, zeros = zlib.compressobj(1), bytes(1 << 20)
    return b"".join(stream.compress(zeros) for _ in range(nbytes >> 20)) + stream.flush()


def _described(*lists):
    return {"described": zlib.compress(msgpack.packb(lists))}


def _geometry(**fields):
    usual = {"shape": [4], "dtype": "float32", "offset": [0], "length": [4], "strides": [1]}
    return {"geometries": [usual | fields]}


# The fields that replace those of a rank's manifest, with what the reader's error must say.
BAD_MANIFESTS = [
    (lambda: {"numbers": _bomb(160 << 20)}, LimitError, "the limit is 134,217,728"),
    (lambda: {"numbers": b"no zlib"}, ProtocolError, "malformed"),
    (lambda: {"guards": b"short"}, ProtocolError, "a table is not whole"),
    (lambda: {"described": zlib.compress(CLAIMS)}, ProtocolError, "cannot be decoded"),
    (lambda: _described([5], [0]), ProtocolError, "wrong type"),
    (lambda: _described(["w"], [-1]), ProtocolError, "do not match"),
    (lambda: _described(["w" * 5000], [0]), LimitError, "the limit is 4096"),
    (lambda: {"described": b"", "geometries": []}, ProtocolError, "does not follow"),
    (lambda: _geometry(shape=[1] * 100_000), LimitError, "dimensions"),
    (lambda: _geometry(shape=[2**64 - 1]), LimitError, "too large"),
    (lambda: _geometry(shape=[2**40], dtype="msgpack"), LimitError, "plain value"),
    (lambda: _geometry(offset=[1]), ProtocolError, "outside its tensor"),
    (lambda: _geometry(strides=[2**63]), ProtocolError, "strides"),
    (lambda: _geometry(dtype="\x1b[2J"), ProtocolError, "unknown dtype"),
    (lambda: {"removed": [2**64 - 1]}, ProtocolError, "out of range"),
    (lambda: {"access": {"export_socket": "spaces-test/x"}}, ProtocolError, "names a socket"),
    (lambda: {"access": {"stream_port": 70_000}}, ProtocolError, "out of range"),
]


def test_a_reader_refuses_a_bad_manifest_at_once(lab):
    (holder,), reader = lab.job(1), lab.process()
    holder.run(lambda me: me.space.register("w", torch.ones(4)) and None)
    address = holder.run(lambda me: me.space.address)

    def send(me, make):
        fields, store = make(), rank_of(me.space).store

        def replace(manifest):
            manifest.CopyFrom(codec.encode_manifest(store.manifest(0), guards=True))
            for name in fields:
                manifest.ClearField(name)
            manifest.MergeFrom(pb.Manifest(**fields))

        vars(me).setdefault("faults", ExitStack()).close()
        me.faults.enter_context(inject("server.manifest", replace))

    def read(me):
        # No test would outlast this timeout.
        with spaces.connect(address, timeout=3600) as space:
            return space.get_tensor("w").local_copy().tolist()

    reader.run(cap, 512 << 20)
    for make, error, message in BAD_MANIFESTS:
        holder.run(send, make)
        with pytest.raises(error, match=f"Rank 0 at .*{message}"):
            reader.run(read)
    holder.run(send, dict)
    assert reader.run(read) == [1] * 4


def test_a_piece_outside_its_shared_region_is_not_copied(lab):
    (holder,) = lab.job(1)

    def publish(me):
        def shift(manifest):
            if not vars(me).setdefault("shifted", []):
                table = bytearray(zlib.decompress(manifest.numbers))
                assert len(table) == 8 * GUARD
                (address,) = struct.unpack_from("<q", table, 8 * ADDRESS)
                struct.pack_into("<q", table, 8 * ADDRESS, address + (1 << 30))
                manifest.numbers = zlib.compress(table)
                me.shifted.append(True)

        me.space.snapshot({"w": torch.ones(1 << 18)})
        me.fault = inject("server.manifest", shift)
        me.fault.__enter__()
        return me.space.address

    def read(address):
        with spaces.connect(address, routes=["mapped"], timeout=3600) as reader:
            reader.get_tensor("w").local_copy()

    with pytest.raises(ProtocolError, match="outside its shared region"):
        capped(read, holder.run(publish), memory=512 << 20)


def test_bad_records_in_a_store_are_refused():
    def run():
        with spaces.Spaces() as space:
            space.register("w", torch.ones(1))
            for key, text, error in [
                ("1", "[" * 10**6, LimitError),
                ("1", "[1, 1, 7, []]", ProtocolError),
                ("verdict", "[9, 0, null, []]", ProtocolError),
            ]:
                store = dist.HashStore()
                store.set(f"spaces/pull/2/{key}", text)
                with pytest.raises(error, match="the group's store"):
                    space.pull({"w": torch.zeros(1)}, group=(store, 0, 2), timeout=3600)
        for data in (CLAIMS, msgpack.packb(5), b"\xc1"):
            store = dist.HashStore()
            store.set(f"tensor-spaces/{b'job'.hex()}/call", data)
            with pytest.raises(ProtocolError, match="the rendezvous store"):
                spaces.Spaces("job", store=store, rank=1, world_size=2, timeout=3600)

    capped(run, memory=512 << 20)


def test_a_spaces_id_chooses_no_path_and_strange_token_files_are_ignored(tmp_path, monkeypatch):
    monkeypatch.setenv("SPACES_RUNTIME_DIR", str(folder := tmp_path / "runtime"))

    def run():
        path = discovery.announce("job", "../escaped", 0, "127.0.0.1:9", "token")
        fields = json.loads(path.read_text())
        for name, value in ("pid", 10**30), ("rank", "first"), ("address", "nowhere"):
            (folder / f"{name}.json").write_text(json.dumps(fields | {name: value}))
        (folder / "deep.json").write_text("[" * 10_000)
        (folder / "endless.json").symlink_to("/dev/zero")
        os.mkfifo(folder / "pipe.json")
        return path.parent, [one.id for one in discovery.listings()]

    assert capped(run) == (folder, ["../escaped"])


def test_the_work_on_a_model_file_grows_no_faster_than_the_file(tmp_path):
    def load(content):
        (tmp_path / "model.json").write_text(json.dumps(content))
        return load_model(tmp_path / "model.json")

    def run():
        with pytest.raises(LimitError, match="bytes or more"):
            load_model(Path("/dev/zero"))
        for shape in ([1 << 40] * 100_000, [0, 1 << 40, 1 << 40]):
            with pytest.raises(LimitError, match="'w'"):
                load({"w": shape})
        assert load({f"stack{n}x.0.weight": [] for n in range(40_000)}).layers == 40_000
        fields = ("hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size")
        config = dict.fromkeys([*fields, "vocab_size"], 8) | {"model_type": "qwen3_moe"}
        config |= {"num_hidden_layers": 500, "mlp_only_layers": list(range(50_000))}
        assert load(config).layers == 500

    capped(run, memory=512 << 20)


@pytest.mark.parametrize("dim", [0, 1])
def test_scattered_pieces_are_covered_in_less_than_quadratic_time(dim):
    def run(count=5000):
        whole = Box.whole((2 * count, 2 * count))
        lines = [whole.with_range(dim, at, 1) for at in range(2 * count)]
        parts, holes = cover(whole, lines[::2])
        assert (parts, sorted(holes)) == (list(enumerate(lines[::2])), lines[1::2])
        parts, holes = cover(whole, [*lines[::2], whole])
        assert (sorted(box for _, box in parts), holes) == (lines, [])

    capped(run, seconds=3)
