"""Estimates with deltas and relays, beside the bytes of real pulls."""

import pytest
import torch

import spaces
from spaces.cost import Cluster, estimate
from tests.cost.models import LLAMA
from tests.sync.test_deltas import SHAPE, publish, weights

MODEL = {"w": {"shape": list(SHAPE), "dtype": "bfloat16", "tp_dim": 0}}


def price(target, per_host=1, source="dp=1", **options):
    cluster = Cluster(per_host, inter_host_gbits=1, transfer_seconds=0)
    return estimate(MODEL, source, target, cluster, target_rank="after", **options)


@pytest.mark.parametrize("share", [0.002, 0.02, 0.2, 0.9])
def test_a_deltas_bytes_are_those_of_a_real_pull(lab, space, share):
    reader = lab.keep(spaces.connect(space.address, routes=["stream"]))
    target, report = {"w": weights(0)}, None
    for version in 0, 1:
        publish(space, version, share=share)
        report = reader.pull(target, newer_than=report)
    changed = (target["w"].view(torch.int16) != weights(0).view(torch.int16)).float().mean().item()
    assert price("dp=1", delta=changed).bytes_moved == pytest.approx(report.wire_bytes, rel=0.02)


@pytest.mark.parametrize("source", ["dp=1", "dp=2", "tp=2"])
def test_with_relays_the_source_sends_one_model_and_each_host_gets_one(source):
    one, cost = price("dp=1"), price("tp=2,dp=16", 4, source, relay=True)
    assert sum(rank.bytes_sent for rank in cost.ranks if rank.rank < 4) == one.bytes_moved
    assert (cost.bytes_between_hosts, cost.bytes_moved) == (
        8 * one.bytes_moved,
        16 * one.bytes_moved,
    )
    assert cost.broadcast == price("tp=2,dp=16", 4, source).broadcast


def test_a_chain_adds_a_part_for_each_host():
    one, sixteen = price("dp=1").seconds, price("dp=16", relay=True).seconds
    assert price("dp=16").seconds == pytest.approx(16 * one)
    assert sixteen == pytest.approx(one + 15 * (256 << 10) / 125e6)


def test_a_delta_is_no_use_within_a_host_and_is_bound_by_the_cpu_on_a_fast_link():
    assert estimate(LLAMA, "tp=2", "dp=2", delta=0.02) == estimate(LLAMA, "tp=2", "dp=2")
    fast = {"cluster": Cluster(1, transfer_seconds=0), "target_rank": 1}
    seconds = [estimate(MODEL, "dp=1", "dp=1", delta=d, **fast).seconds for d in (None, 0.02)]
    assert seconds[1] > seconds[0]


@pytest.mark.parametrize("delta", [2, -0.1, float("nan"), True, "2%"])
def test_a_delta_is_a_share(delta):
    with pytest.raises(spaces.LayoutError, match="pass 0.02"):
        price("dp=1", delta=delta)
