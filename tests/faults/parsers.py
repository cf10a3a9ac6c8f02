"""The parsers of bytes from a peer, each with samples that it takes.

A parser may return, or raise a `SpacesError`. Anything else is a fault. A coverage-guided fuzzer
can use these functions too, with the samples as its corpus.
"""

import json
import zlib
from contextlib import suppress
from types import SimpleNamespace

import msgpack
import numpy as np
import torch
from google.protobuf.message import DecodeError

from spaces.adapters.shards import LocalShards
from spaces.collectives import eager
from spaces.group import verdict_rules
from spaces.publish import messages
from spaces_client import handles
from spaces_client.directory.coverage import Coverage
from spaces_client.directory.index import ManifestIndex
from spaces_client.plan.views import View
from spaces_client.routes.network.grpc import _Replies
from spaces_core.documents import parse_json
from spaces_core.errors import ProtocolError
from spaces_core.geometry.boxes import Box
from spaces_core.host import libc, values
from spaces_core.manifest import Member, Roster, RouteInfo, TensorInfo
from spaces_protos import codec, deltas, mapped_messages
from spaces_protos import spaces_pb2 as pb
from spaces_server.services.stream.service import _parse_request
from spaces_server.store.pieces import Shard
from spaces_server.store.store import RankStore

ROSTER = Roster("a", "b", (Member(0, "127.0.0.1:9", 1, "h"), Member(1, "[::1]:9", 2, "h")), 1)
_INFO = TensorInfo("w", (6, 4), "float32")


def _rows(name, start):
    return Shard(_INFO._replace(name=name), Box((start, 0), (2, 4)), torch.ones(2, 4))


_store = RankStore(0)
_store.table.publish([_rows("w", 0), _rows("w", 2), _rows("v", 0)])
_FIRST = _store.table.manifest(0, RouteInfo())
_store.table.withdraw(["v"])
_store.table.publish([_rows("w", 2), _rows("u", 4)])


def _uncompressed(since):
    """A manifest without its zlib, which a change of a few bytes would never get through."""
    message = codec.encode_manifest(_store.table.manifest(since, RouteInfo()), guards=False)
    message.numbers, message.described = map(zlib.decompress, (message.numbers, message.described))
    return message.SerializeToString()


def _manifest(data):
    with suppress(DecodeError):
        message = pb.Manifest.FromString(data)
        message.ClearField("guards")
        message.numbers, message.described = map(
            zlib.compress, (message.numbers, message.described)
        )
        manifest, index = codec.decode_manifest(message), ManifestIndex()
        index.apply(0, _FIRST._replace(records=_FIRST.records[:4].copy()))
        index.check(0, manifest)
        index.apply(0, manifest)
        for holders in map(index.holders, index.names(0)):
            assert index.records(0, np.frombuffer(holders.layout_ids, np.int64)) is not None
            for info in holders.claims:
                Coverage.of(View.whole(info), index.holders, {0}).holes()


def _compressed_manifest(data):
    with suppress(DecodeError):
        codec.decode_manifest(pb.Manifest.FromString(data))


def _roster(data):
    with suppress(DecodeError):
        roster = codec.decode_roster(pb.Roster.FromString(data))
        assert roster.members[roster.rank].rank == roster.rank


def _stream_request(data):
    _store.check_request(*_parse_request(data))


def _read_replies(data):
    """Replies for 8 bytes, cut at each "|". They must not write past those bytes."""
    memory, attempt = bytearray(16), SimpleNamespace(check=int)
    replies = _Replies(iter(data.split(b"|")), int, attempt)
    replies.fill(libc.vectors_of(memory).before(8))
    assert not any(memory[8:])
    replies.finish()


def _on_a_socket(parse):
    """An empty message is the end of the connection, and not something to parse."""
    return lambda data: data and parse(data)


def _delta(data):
    """The elements lie between two others, which no delta may change."""
    data, memory = data.ljust(deltas.HEADER_BYTES), np.zeros(1002, np.uint16)
    header = deltas.Header.of(data, 1000)
    body = data[deltas.HEADER_BYTES :].ljust(header.body_bytes(2), b"\1")
    if header.changed >= 0:
        header.apply(body, memory[1:-1])
    assert memory[0] == memory[-1] == 0


def _handle(body):
    view = handles.decode(handles._checksum(body) + body, ROSTER).view
    for part in () if view is None else view.parts:
        for span, size in zip(part.spans, part.info.shape, strict=True):
            assert 0 <= span.start <= span.start + (span.length - 1) * span.step < size


def _verdict(data):
    verdict = verdict_rules.parse_verdict(data)
    failure = verdict_rules.VerdictRules(verdict.call, 2, 0).failure_in(verdict)
    assert failure is None or str(failure.as_error()).replace("\n", "").isprintable()


def _json(data):
    assert repr(parse_json(data, "It", ProtocolError)) == repr(json.loads(data))


def _pack(*items):
    return list(map(msgpack.packb, items))


_VALUE = {"a": [1, 2.5, None, b"x"], 3: (1, {2, frozenset("b")}, 1j, 1 << 70, torch.float16)}
_SHARDS = LocalShards((2,), torch.float32, [(Box((0,), (2,)), torch.ones(2))])
_REGIONS = [[1, [0, 1], [1, 2], [2, 2]], [1, [0, 1], [1, 2], [2, 2], [1]]]

PARSERS = {
    "manifest": (_manifest, [_uncompressed(0), _uncompressed(1)]),
    "compressed manifest": (
        _compressed_manifest,
        [codec.encode_manifest(_FIRST, guards=True).SerializeToString()],
    ),
    "roster": (_roster, [codec.encode_roster(ROSTER).SerializeToString()]),
    "stream request": (
        _stream_request,
        _pack({"regions": _REGIONS, "old": False, "dtype": "float16", "base": None}),
    ),
    "mapped request": (
        _on_a_socket(mapped_messages.parse_request),
        _pack(["hello", 0, b"k"], ["map", 1, [2]]),
    ),
    "mapped reply": (
        _on_a_socket(mapped_messages.parse_reply),
        _pack(["map", 1, [[1, "host", 8, 8, b"", None]]], ["error", 2, ["LimitError", "No."]]),
    ),
    "read replies": (_read_replies, [b"\x0a\x03abc|\x0a\x05defgh|\x12\x02\x08\x02"]),
    "delta": (_delta, [deltas.encode(np.array([1, 2, 700]), np.ones(3, np.uint16), 7)]),
    "plain value": (lambda data: values.unpack(data, "v"), [values.encode(_VALUE, "v")]),
    "handle": (
        _handle,
        [handles.encode(handles.Handle("w", View.whole(_INFO), True), ROSTER)[4:]],
    ),
    "mailbox": (messages.unpack, [messages.pack(({"version": 1}, [["w", [2, 3]], b"x"]))]),
    "contribution": (
        lambda data: eager._decode(bytearray(data), ("sum", 1)),
        [bytes(eager._encode(("sum", 1), _SHARDS, None))],
    ),
    "group post": (verdict_rules.parse_post, [b"[]", b'[1, 5, 2, [[3, "a"], "done"]]']),
    "group verdict": (_verdict, [b"[2, 2, null, []]", b'[3, 2, ["LimitError", "No.", 5], [1]]']),
    "json": (_json, [b'{"a\\"[": [1, 2.5e3, {"b": null}, "\\\\", "\\u00e9"]}']),
}
