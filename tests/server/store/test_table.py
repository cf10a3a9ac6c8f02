"""A reader that applies manifest changes, however late, ends with the owner's pieces."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from spaces_core.boxes import Box
from spaces_core.manifest import TensorInfo
from spaces_protos.codec import decode_manifest, encode_manifest
from spaces_server.store.pieces import Shard
from spaces_server.store.store import RankStore
from spaces_server.store.table import Table


@given(st.lists(st.tuples(st.sampled_from(["add", "remove", "sync"]), st.sampled_from("abc"))))
def test_changes_add_up_even_past_the_end_of_the_log(actions):
    store, known, manifest_version = RankStore(0), {}, 0
    store.table = Table(0, store.seqlock, removals_kept=2)
    for action, name in [*actions, ("sync", "")]:
        before = store.state()
        if action == "add":
            replaces = bool(store.table.pieces(name))
            shard = Shard(TensorInfo(name, (2,), "float32"), Box.whole((2,)), torch.ones(2))
            store.table.publish([shard])
            assert store.state().free_count - before.free_count == replaces
        elif action == "remove":
            store.table.withdraw([name])
        else:
            manifest = decode_manifest(encode_manifest(store.manifest(manifest_version)))
            kept = {} if manifest.complete else known
            known = {i: piece for i, piece in kept.items() if i not in manifest.removed}
            known |= {piece.id: piece for piece in manifest.pieces}
            manifest_version = manifest.state.manifest_version
            assert known == {p.id: p for n in "abc" for p in store.table.pieces(n)}
