"""A rank's table: what fits into it, and the manifests that keep a reader's index equal to it."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from spaces_client.directory.index import ManifestIndex
from spaces_core.errors import LayoutError
from spaces_core.geometry.arrays import ints
from spaces_core.geometry.boxes import Box
from spaces_core.manifest import ADDRESS, PIECE_ID, TensorInfo
from spaces_protos.codec import decode_manifest, encode_manifest
from spaces_server.store import table as table_module
from spaces_server.store.pieces import Shard
from spaces_server.store.store import RankStore


def shard(name, box, tensor=None, shape=(64, 64)):
    tensor = torch.ones(box.length) if tensor is None else tensor
    return Shard(TensorInfo(name, shape, "float32"), box, tensor)


def indexed(index):
    found = set()
    for name in index.public_names(""):
        _, sharding, layout_ids = index.cached.get(name) or index.holders(name)
        for replica, layout_id in zip(sharding.replicas, np.frombuffer(layout_ids, np.int64)):
            (record,) = index.records(0, ints([layout_id])).T
            found.add((name, replica.geometry, record[PIECE_ID], record[ADDRESS]))
    return found


@pytest.mark.parametrize("guards", [True, False])
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["add", "turn", "freeze", "remove", "ask", "answer", "sync"]),
            st.sampled_from("abc"),
            st.integers(0, 1),
        )
    )
)
def test_changes_add_up_even_out_of_order_and_past_the_end_of_the_log(monkeypatch, guards, actions):
    monkeypatch.setattr(table_module, "_REMOVALS_KEPT", 2)
    store, index, known, asked = RankStore(0), ManifestIndex(), 0, [0]
    table = store.table
    for action, name, row in [*actions, ("sync", "", 0)]:
        before, box = store.state(), Box((2 * row, 0), (2, 2))
        if action in ("add", "turn", "freeze"):
            replaces = (name, box) in table.places([name])
            tensor = torch.ones(2, 2).T if action == "turn" else None
            table.publish([shard(name, box, tensor)], [], 3 if action == "freeze" else None)
            assert store.state().free_count - before.free_count == replaces
        elif action == "remove":
            table.withdraw([name])
        elif action == "ask":
            asked.append(known)
        else:
            since = known if action == "sync" else asked[-1]
            sent = table.manifest(since, store.memory_access())
            manifest = decode_manifest(encode_manifest(sent, guards=guards))
            if manifest.state.manifest_version > known:
                index.apply(0, manifest)
                known = manifest.state.manifest_version
            pieces = [piece for name in "abc" for piece in table.pieces(name)]
            assert indexed(index) == {(p.info.name, p.geometry, p.id, p.address) for p in pieces}
            assert sorted(index.names(0)) == sorted(piece.info.name for piece in pieces)


def test_new_memory_of_the_same_geometry_travels_as_numbers_alone():
    store, index, box = RankStore(0), ManifestIndex(), Box((0, 0), (2, 2))
    store.table.publish([shard(f"layers.{n}.weight", box) for n in range(100)], [], 1)
    first = store.manifest(0)
    assert index.apply(0, first)
    assert len(first.geometries) == 1
    holders = index.holders("layers.7.weight")
    store.table.publish([shard(f"layers.{n}.weight", box) for n in range(100)], [], 2)
    change = store.manifest(first.state.manifest_version)
    assert (change.records.shape[1], change.names, change.removed) == (100, [], [])
    assert not index.apply(0, change)
    assert index.cached["layers.7.weight"] is holders


corners = st.tuples(st.integers(0, 47), st.integers(0, 47))
lengths = st.tuples(*[st.sampled_from([1, 1, 2, 3, 4, 5, 16])] * 2)


@settings(max_examples=30)
@given(st.lists(st.tuples(st.builds(Box, corners, lengths), st.booleans()), min_size=30))
def test_a_box_is_refused_exactly_if_it_partly_overlaps_another(attempts):
    table, held = RankStore(0).table, []
    for box, drop_one in attempts:
        dropped = held[:1] if drop_one and len(held) > 12 else []
        rest = [other for other in held if other != box and other not in dropped]
        drop = [("w", other) for other in dropped]
        if any(map(box.intersect, rest)):
            with pytest.raises(LayoutError, match="partly overlaps"):
                table.publish([shard("w", box)], drop)
        else:
            table.publish([shard("w", box)], drop)
            held = [*rest, box]
        assert {box for _, box in table.places(["w"])} == set(held)


@pytest.mark.parametrize("together", [False, True])
def test_each_piece_of_a_name_is_compared_with_only_a_few_others(monkeypatch, together):
    compared, intersect = [], Box.intersect
    monkeypatch.setattr(Box, "intersect", lambda a, b: compared.append(1) or intersect(a, b))
    corners = np.random.default_rng(0).permutation(list(np.ndindex(40, 50))).tolist()
    shards = [shard("w", Box((3 * r, 5 * c), (3, 5)), shape=(120, 250)) for r, c in corners]
    table = RankStore(0).table
    for batch in [shards] if together else ([one] for one in shards):
        table.publish(batch)
    assert len(table.pieces("w")) == 2000
    assert len(compared) < 20 * 2000
