"""The estimate's sums and seconds, and its shortcuts against planning every rank in full."""

import subprocess
import sys
from collections import Counter, defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.cost import LLAMA_70B
from spaces import SpacesError
from spaces.cost import Cluster, Layout, RankCost, estimate
from spaces.cost.layout import as_layout
from spaces.cost.models.loading import load_model
from spaces.cost.traffic.flows import Side
from spaces_client.plan.sharding import Replica, Sharding
from spaces_client.plan.tiling import ReplicaSelector, tile_part
from spaces_client.plan.views import View
from spaces_core.dtypes import ITEMSIZE
from spaces_core.manifest import Geometry
from tests.cost.models import GPT2, LLAMA

GIGABYTE = {"weight": {"shape": [1000, 10**6], "dtype": "uint8"}}
# One and ten gigabytes a second.
SLOW = Cluster(2, intra_host_gbits=80, inter_host_gbits=8, transfer_seconds=0.001)

factors = st.sampled_from([1, 2, 4])
layouts = st.builds(Layout, factors, factors, st.integers(1, 5))


def plan_in_full(model, source, target, per_host):
    """Bytes and copies by (sender, receiver), found as each rank of a real job would."""
    found = defaultdict(list)
    for info, box, group in model.pieces(source.layout):
        geometry = Geometry(info.shape, info.dtype, box)
        found[info] += (Replica(rank, geometry) for rank in source.ranks(group))
    shardings = {info: Sharding(replicas) for info, replicas in found.items()}
    choosers = {
        rank: ReplicaSelector(
            lambda h, rank=rank: (h.rank != rank) + (h.rank // per_host != rank // per_host), rank
        )
        for rank in target.ranks()
    }
    nbytes, copies = Counter(), Counter()
    for info, box, group in model.pieces(target.layout):
        (part,) = View.whole(info).crop(box).parts
        for rank in target.ranks(group):
            for tile in tile_part(part, shardings[info], choosers[rank]).tiles:
                size = tile.box.volume * ITEMSIZE[info.dtype]
                sender = tile.nearest[choosers[rank].assign(tile.nearest, size)].rank
                nbytes[sender, rank] += size
                copies[sender, rank] += 1
    return nbytes, copies


@settings(max_examples=40)
@given(
    st.sampled_from([LLAMA, GPT2]),
    st.builds(Side, layouts, st.integers(0, 9)),
    st.builds(Side, layouts, st.integers(0, 40)),
    st.integers(1, 8),
)
def test_the_estimate_equals_planning_every_rank_in_full(config, source, target, per_host):
    nbytes, copies = plan_in_full(load_model(config), source, target, per_host)
    found = estimate(
        *(config, source.layout, target.layout, Cluster(per_host)),
        source_rank=source.first,
        target_rank=target.first,
    )
    moved = [pair for pair in nbytes if pair[0] != pair[1]]
    for rank, broadcast in zip(found.ranks, found.broadcast.ranks, strict=True):
        assert rank.bytes_sent == sum(nbytes[a, b] for a, b in moved if a == rank.rank)
        assert rank.bytes_received == sum(nbytes[a, b] for a, b in moved if b == rank.rank)
        assert rank.bytes_local == nbytes[rank.rank, rank.rank]
        assert rank.transfers == sum(copies[pair] for pair in moved if rank.rank in pair)
        assert broadcast.bytes_received == rank.bytes_received
    assert found.bytes_moved == sum(nbytes[pair] for pair in moved)
    assert found.broadcast.bytes_between_hosts <= found.bytes_between_hosts


def test_seconds_follow_the_links_and_the_sender_can_be_the_slowest():
    found = estimate(GIGABYTE, "dp=1", "dp=4", SLOW)
    assert found.ranks == (
        RankCost(0, 3 * 10**9, 0, 10**9, 3, pytest.approx(0.1 + 1 + 1 + 0.003)),
        RankCost(1, 0, 10**9, 0, 1, pytest.approx(0.101)),
        RankCost(2, 0, 10**9, 0, 1, pytest.approx(1.001)),
        RankCost(3, 0, 10**9, 0, 1, pytest.approx(1.001)),
    )
    assert (found.bytes_moved, found.bytes_between_hosts) == (3 * 10**9, 2 * 10**9)
    assert (found.transfers, found.slowest_rank, found.seconds) == (3, 0, pytest.approx(2.103))


def test_a_broadcast_enters_each_host_once_and_is_passed_on_there():
    broadcast = estimate(GIGABYTE, "dp=1", "dp=4", SLOW).broadcast
    assert [rank.bytes_sent // 10**9 for rank in broadcast.ranks] == [2, 0, 1, 0]
    assert (broadcast.bytes_moved, broadcast.bytes_between_hosts) == (3 * 10**9, 10**9)
    assert (broadcast.slowest_rank, broadcast.seconds) == (0, pytest.approx(1.102))


def test_replicas_share_the_receiving_hosts_of_a_broadcast():
    broadcast = estimate(GIGABYTE, "dp=2", "dp=8", SLOW, target_rank="after").broadcast
    assert [rank.bytes_sent // 10**9 for rank in broadcast.ranks] == [2, 2] + [1, 0] * 4


def test_a_rank_sends_while_it_receives():
    assert estimate(GIGABYTE, "tp=2", "dp=2", SLOW).seconds == pytest.approx(0.051)


def test_staying_in_place_is_free_unless_own_memory_has_a_speed():
    found = estimate(GIGABYTE, "tp=2", "tp=2")
    assert (found.bytes_moved, found.transfers, found.seconds) == (0, 0, 0)
    priced = estimate(GIGABYTE, "tp=2", "tp=2", Cluster(transfer_seconds=0.25, local_gbits=8))
    assert (priced.bytes_moved, priced.seconds) == (0, pytest.approx(0.75))


def test_after_begins_on_a_host_of_its_own():
    found = estimate(GIGABYTE, "dp=3", "tp=2", SLOW, target_rank="after")
    assert [rank.rank for rank in found.ranks] == [0, 1, 2, 4, 5]
    assert found.bytes_between_hosts == found.bytes_moved == 10**9


def test_a_thousand_readers_of_llama_70b_load_the_replicas_evenly():
    found = estimate(LLAMA_70B, "tp=8,dp=128", "tp=4,dp=256", target_rank="after")
    norms = 161 * 8192 * 2
    assert found.bytes_moved == 256 * (70_553_706_496 * 2 - norms) + 1024 * norms
    sent = [rank.bytes_sent for rank in found.ranks[:1024]]
    assert max(sent) < 1.1 * found.bytes_moved / 1024


@pytest.mark.parametrize(
    "spelling",
    [
        "pp=4,tp=8",
        "TP=8, PP=4",
        " tp = 8 ; dp = 1 ; pp = 4, ",
        "tp8 pp4",
        "(pp: 4, tp: 8)",
        "pp=4,\N{NO-BREAK SPACE}tp=8\r\n",
        {"TP": 8, "pp": 4},
        (4, 8, 1),
    ],
)
def test_ordinary_spellings_of_a_layout(spelling):
    assert as_layout(spelling) == Layout(pp=4, tp=8, dp=1)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("", "is empty"),
        ("tp=0", "tp is 0, and must be at least 1"),
        ("dp=-2", "dp is -2"),
        ("tp=1.5", "tp is '1.5'"),
        ("tp=", "tp is ''"),
        ("dp=1,024", "'024' in the layout"),
        ("ep=2", "has 'ep'"),
        ("tp=2,TP=4", "gives tp twice"),
        ("dp=100000000", "pp \\* tp \\* dp is 100000000"),
        ((2, 2), "not a layout"),
        ((2, True, 1), "tp is True"),
        ("pp=3", r"target layout, pp=3 does not divide num_hidden_layers \(4\)"),
        ("tp=8", r"tp=8 does not divide num_key_value_heads \(4\)\."),
        ("tp=3", r"tp=3 does not divide num_attention_heads \(8\)"),
    ],
)
def test_a_bad_layout_is_named(layout, message):
    with pytest.raises(SpacesError, match=message):
        estimate(LLAMA, "tp=2", layout)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("ranks_per_host", 0),
        ("intra_host_gbits", 0),
        ("inter_host_gbits", float("nan")),
        ("local_gbits", "fast"),
        ("transfer_seconds", -1),
    ],
)
def test_a_bad_cluster_is_named(field, value):
    with pytest.raises(SpacesError, match=f"{field} is"):
        Cluster(**{field: value})


def test_estimating_does_not_import_torch():
    script = (
        "import sys, spaces; spaces.cost.estimate({'w': [4, 4]}, 'tp=2', 'dp=2'); "
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
