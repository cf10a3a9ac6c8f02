"""Predictions against real pulls, by eight ranks on four simulated hosts."""

import itertools
from collections import Counter

import pytest
import torch

import spaces
from benchmarks import placed
from spaces.cost import Cluster, calibrate, estimate
from spaces.cost.layout import as_layout
from spaces.cost.models.loading import load_model
from spaces.cost.traffic.flows import Side
from tests.cost.models import GPT2, LLAMA
from tests.ranks import Job

_prefixes = (f"m{number}." for number in itertools.count())

TIED_QWEN = LLAMA | {"model_type": "qwen2", "tie_word_embeddings": True, "dtype": "bfloat16"}
TABLE = {
    "embed_tokens.weight": [9, 4],
    "layers.0.experts.gate_up_proj": {"shape": [3, 8, 4], "dtype": "F16"},
    "layers.0.scale": [],
    "layers.1.experts.down_proj": [3, 4, 8],
    "layers.1.unused": [0, 4],
    "norm.weight": [4],
}


@pytest.fixture(scope="module")
def job(module_lab):
    job = Job(module_lab.process(SPACES_HOST_ID=f"host{rank // 2}") for rank in range(8))
    return module_lab.open(job, host="127.0.0.1")


def _by_peer(space):
    return sum(map(Counter, space.stats().values()), Counter())


def _undisturbed(space, pull):
    """On an overloaded machine a rank can seem dead, and is rightly avoided. Then pull again."""
    directory = space._client.directory
    while True:
        generation, before = directory.route_generation, _by_peer(space)
        space.names()
        report = pull()
        if directory.route_generation == generation and not any(
            peer.last_error for peer in directory.peers
        ):
            return _by_peer(space) - before, report.bytes_by_route


def _pull(me, model, side, prefix):
    target = placed.Target(me.space, model, side, prefix)
    moved = _undisturbed(me.space, target.pull)
    target.check()
    return moved


@pytest.mark.parametrize(
    ("config", "source", "source_rank", "target", "target_rank"),
    [
        (LLAMA, "pp=2,tp=2,dp=2", 0, "tp=4,dp=2", 0),
        (LLAMA, "tp=2,dp=4", 0, "tp=2,dp=4", 0),
        (LLAMA, "tp=4,dp=2", 0, "pp=4,dp=2", 0),
        (LLAMA, "dp=5", 0, "dp=3", 5),
        (LLAMA, "tp=2,dp=3", 1, "pp=2,tp=4", 0),
        (TIED_QWEN, "pp=2,dp=3", 0, "pp=2,tp=2,dp=2", 0),
        (GPT2, "pp=2,tp=2,dp=2", 0, "tp=4", 4),
        (GPT2, "tp=4", 4, "pp=4,tp=2", 0),
        (TABLE, "pp=2,tp=4", 0, "tp=2,dp=3", 0),
    ],
    ids=lambda value: value.get("model_type", "table") if isinstance(value, dict) else None,
)
def test_every_rank_sends_and_receives_the_predicted_bytes(
    job, config, source, source_rank, target, target_rank
):
    model, prefix = load_model(config), next(_prefixes)
    held, wanted = Side(as_layout(source), source_rank), Side(as_layout(target), target_rank)
    job.run(lambda me: placed.publish(me.space, model, held, prefix))
    peers, routes = zip(*job.run(_pull, model, wanted, prefix))

    predicted = estimate(
        config, source, target, Cluster(2), source_rank=source_rank, target_rank=target_rank
    )
    total, sent = sum(map(Counter, routes), Counter()), sum(peers, Counter())
    assert predicted.bytes_moved == total["direct"] + total["stream"]
    assert predicted.bytes_between_hosts == total["stream"]
    assert [(r.rank, r.bytes_sent, r.bytes_received, r.bytes_local) for r in predicted.ranks] == [
        (rank, sent[rank] - own, peers[rank].total() - own, own)
        for rank in sorted({*held.ranks(), *wanted.ranks()})
        for own in [routes[rank].get("local", 0)]
    ]


def test_readers_of_one_tensor_spread_over_its_replicas(job):
    model, prefix = load_model({"weight": [4, 4]}), next(_prefixes)
    job.run(lambda me: placed.publish(me.space, model, Side(as_layout("dp=2"), 0), prefix))
    peers, _ = zip(*job.run(_pull, model, Side(as_layout("dp=6"), 2), prefix))
    readers = Counter(rank for sources in peers for rank in sources)
    assert readers.total() == 6 and min(readers[0], readers[1]) >= 2


def test_outside_readers_of_a_model_load_its_replicas_equally(job, lab):
    names, prefix = [f"w{number}" for number in range(12)], next(_prefixes)
    model = load_model({name: [4, 4] for name in names})
    job.run(lambda me: placed.publish(me.space, model, Side(as_layout("dp=3"), 0), prefix))
    address, token = job[0].run(lambda me: (me.space.address, me.space.token))

    def read(me):
        with spaces.connect(address, token) as reader:
            target = {name: torch.empty(4, 4) for name in names}
            return _undisturbed(reader, lambda: reader.pull(target, prefix))[0]

    readers = Job(lab.process() for _ in range(4))
    assert sum(readers.run(read), Counter()) == dict.fromkeys(range(3), 4 * model.nbytes // 3)


def _calibrate(me):
    names, before = me.space.names(), _by_peer(me.space)
    cluster = calibrate(me.space, nbytes=1 << 20, rounds=1)
    assert me.space.names() == names
    return cluster, {rank for rank, n in (_by_peer(me.space) - before).items() if n >= 2 << 20}


def test_calibrate_measures_each_kind_of_link_and_all_ranks_agree(lab):
    job = Job(lab.process(SPACES_HOST_ID=host) for host in "aab")
    clusters, partners = zip(*lab.open(job, host="127.0.0.1").run(_calibrate))
    assert partners == ({0, 1, 2}, {0, 1}, {0, 2})
    (cluster,) = set(clusters)
    assert cluster.ranks_per_host == 2
    assert all(value != getattr(Cluster(), field) for field, value in vars(cluster).items())


def test_a_link_that_the_space_lacks_keeps_its_default(space):
    cluster = calibrate(space, nbytes=1 << 20, rounds=1)
    assert (cluster.intra_host_gbits, cluster.inter_host_gbits) == (1800, 200)
    assert cluster.local_gbits > 0
