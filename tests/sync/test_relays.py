"""`connect(relay=True)`: the trainer sends a model once, and no relay can pass on a wrong byte."""

import gc
import socket
import threading
import time
import weakref

import msgpack
import pytest
import torch

import spaces
from spaces.reader import client_of_reader
from spaces_client.directory import locator
from spaces_core import limits
from spaces_core.net.network import split_address
from spaces_core.net.own_certificates import context_of
from spaces_core.threads import operation
from spaces_protos import stream_frames
from spaces_server.store import relays as chains
from tests.events import after_each_step, eventually, slow_link
from tests.gpu import DEVICES
from tests.memory import refuse_kernel_copies
from tests.ports import status
from tests.ranks import Job, inject_for_good
from tests.sync.test_deltas import NBYTES, SHAPE, same, weights

ROUTES = ["stream", "grpc"]


def crossed(firsts, seconds):
    """All four pairs. Two of them have each value once, and the other two are slow tests."""
    return [
        pytest.param(first, second, marks=() if i == j else pytest.mark.slow)
        for i, first in enumerate(firsts)
        for j, second in enumerate(seconds)
    ]


def _publish(me, version, kind="snapshot"):
    if kind == "snapshot":
        me.space.snapshot({"w": weights(version)}, version=version, delta=True)
        return
    with me.space.update(version):
        vars(me).setdefault("w", weights(0)).view(torch.int16).copy_(
            weights(version).view(torch.int16)
        )
        me.space.register("w", me.w)


def trainer(lab, kind="snapshot", ranks=1, **options):
    job = lab.job(ranks, token="t", **options)
    job.run(_publish, 1, kind)
    job.address = job[0].run(lambda me: me.space.address)
    return job


def fleet(lab, job, hosts, routes=ROUTES, **options):
    """A relay for each letter, on the host of that name."""

    def connect(me, address):
        me.reader = spaces.connect(address, "t", routes=routes, relay=True, **options)
        me.target, me.report = {"w": torch.zeros(SHAPE, dtype=torch.bfloat16)}, None

    relays = Job(lab.process(SPACES_HOST_ID=host) for host in hosts)
    # All are on loopback, which a real relay on another host could not reach.
    job.run(lambda me: setattr(chains, "is_loopback", lambda _: False))
    relays.run(connect, job.address)
    return relays


def pull(me, newer=False):
    me.report = me.reader.pull(me.target, newer_than=me.report if newer else None)
    assert same(me.target["w"], weights(me.report.version))
    return me.report


def models_sent(job):
    return sum(job.run(lambda me: me.space.metrics()["bytes_served"])) / NBYTES


def has_begun(me):
    return any(buffer.checksum(0, 0) is not None for buffer in _buffers(me))


def _buffers(me):
    return list(client_of_reader(me.reader).relay._buffers.values())


def start_in_turn(relays):
    """Each starts its pull once the one before it has a part, so they form a chain in order."""

    def start(me):
        me.future = me.reader.pull_async(me.target)
        assert eventually(lambda: has_begun(me))

    for relay in relays:
        relay.run(start)


def finish(me):
    report = me.future.result()
    assert same(me.target["w"], weights(report.version))
    return report


@pytest.mark.parametrize(("route", "kind"), crossed(ROUTES, ["snapshot", "live"]))
def test_the_trainer_sends_each_version_once(lab, kind, route):
    job = trainer(lab, kind)
    relays = fleet(lab, job, "abcde", [route])
    for version in 1, 2:
        reports = relays.run(pull)
        assert {report.version for report in reports} == {version}
        routes = sorted(list(report.bytes_by_route.items()) for report in reports)
        assert routes == sorted([[(route, NBYTES)], *[[("relay", NBYTES)]] * 4])
        assert version <= models_sent(job) < version + 0.5
        job.run(_publish, version + 1, kind)


def test_parts_are_passed_on_as_they_arrive(lab):
    def stop_after_one_part(me):
        me.gate = threading.Event()
        me.fault = after_each_step(lambda _: has_begun(me) and me.gate.wait())
        me.fault.__enter__()

    first, second = relays = fleet(lab, trainer(lab), "ab")
    first.run(stop_after_one_part)
    start_in_turn(relays)
    assert not first.run(lambda me: me.future.done())
    first.run(lambda me: me.gate.set())
    assert second.run(finish).bytes_by_route == {"relay": NBYTES}


def test_replicas_and_shards_of_the_trainer_still_send_one_model(lab):
    job = trainer(lab, ranks=3)
    relays = fleet(lab, job, "abcd")
    for relay in relays:
        relay.run(pull)
    assert models_sent(job) == 1


MODEL = [f"m.{name}" for name in "abcdef"]
MODEL_BYTES = len(MODEL) * 2 * 400 * 400


def _publish_model(me, version):
    me.space.snapshot({name: weights(1, (400, 400)) for name in MODEL}, version=version)


def _follow_model(me, pause=0, group=None):
    time.sleep(pause)
    target = vars(me).setdefault("model", {name: weights(0, (400, 400)) for name in MODEL})
    me.report = me.reader.pull(target, newer_than=me.report, group=group)


@pytest.mark.parametrize("grouped", [False, True])
def test_replicas_that_publish_out_of_step_still_send_one_model(lab, grouped):
    def follow(me, pause):
        _follow_model(me, pause, (torch.distributed.HashStore(), 0, 1) if grouped else None)

    def publish(me, version):
        time.sleep(0.2 * (3 - me.rank))
        _publish_model(me, version)

    (job := trainer(lab, ranks=3)).run(_publish_model, 2)
    (relays := fleet(lab, job, "abcd")).run(follow, 0)
    before = models_sent(job)
    for version in 3, 4:
        for turn, relay in enumerate(relays):
            relay.start(follow, 0.25 * turn)
        job.run(publish, version)
        assert [relay.result() for relay in relays] == [None] * 4
    assert (models_sent(job) - before) * NBYTES == pytest.approx(2 * MODEL_BYTES, abs=1000)


@pytest.mark.parametrize("restarted", [False, True])
def test_a_relay_that_came_before_some_replicas_ends_up_sharing(lab, restarted):
    early, late = relays = fleet(lab, job := trainer(lab, ranks=3), "ab")
    if restarted:
        early.run(lambda me: [me.reader.pull(me.target) for _ in range(8)])
        job.run(lambda me: me.space.close())
        lab.open(job, token="t", port=split_address(job.address)[1])
    job[2].run(_publish_model, 2)
    early.run(_follow_model)
    Job(job[:2]).run(_publish_model, 2)
    late.run(_follow_model)
    for version in 3, 4:
        before = models_sent(job)
        job.run(_publish_model, version)
        relays.run(_follow_model)
    assert (models_sent(job) - before) * NBYTES == pytest.approx(MODEL_BYTES, abs=1000)


def test_looking_for_replicas_leaves_a_relay_time_for_its_pull(lab):
    (relay,) = fleet(lab, job := trainer(lab, ranks=2), "a")
    job[0].run(_publish_model, 2)
    relay.run(_follow_model)
    job[1].freeze()
    relay.run(lambda me: setattr(locator, "_GRACE_SECONDS", 60))
    assert relay.run(lambda me: me.reader.pull(me.model, timeout=2)).version == 2


def test_a_replica_that_stays_behind_is_done_without(lab):
    job = trainer(lab, ranks=2)
    (relay,) = fleet(lab, job, "a")
    relay.run(pull)
    # A relay waits for its usual replica for two thirds of this.
    relay.run(lambda me: setattr(operation, "STALL_SECONDS", 0.6))
    for version, rank in enumerate(job, 2):
        rank.run(_publish, version)
        assert relay.run(pull, True).version == version


def test_deltas_are_relayed_and_a_wrong_base_concerns_only_its_reader(lab):
    job = trainer(lab)
    relays = fleet(lab, job, "abc")
    for relay in relays:
        relay.run(pull)
    job.run(_publish, 2)
    relays[1].run(lambda me: me.target["w"].zero_().numel())
    first, second, third = (relay.run(pull, True) for relay in relays)
    assert first.wire_bytes == third.wire_bytes < NBYTES / 20 and second.wire_bytes > NBYTES
    assert third.bytes_by_route == {"relay": NBYTES}
    assert models_sent(job) == 2 + first.wire_bytes / NBYTES


@pytest.mark.parametrize("device", DEVICES)
def test_a_strided_or_narrower_target_is_served_as_it_lies(lab, device):
    job = lab.job(1, token="t")
    job.address = job[0].run(lambda me: me.space.address)
    expected = torch.rand(600, 500)
    job.run(lambda me: me.space.snapshot({"w": expected}))

    def pull_as(me, make):
        if device == "cpu":
            refuse_kernel_copies(me)
        with torch.device(device):
            me.target = {"w": make()}
        report = me.reader.pull(me.target, cast=True)
        assert torch.equal(me.target["w"].cpu(), expected.to(me.target["w"].dtype))
        return list(report.bytes_by_route)

    targets = [
        lambda: torch.empty(500, 600).bfloat16().T,
        lambda: torch.empty(600, 700).bfloat16()[:, 100:600],
        lambda: torch.empty(600, 500).bfloat16(),
        lambda: torch.empty(600, 500).double(),
    ]
    routes = [relay.run(pull_as, make) for relay, make in zip(fleet(lab, job, "abcd"), targets)]
    assert routes == [["stream"], ["relay"], ["relay"], ["stream"]]


def test_plain_values_are_relayed_with_the_tensors(lab):
    def pull_with_step(me):
        me.target["step"] = 0
        return list(pull(me).bytes_by_route), me.target["step"]

    job = trainer(lab)
    job.run(lambda me: me.space.snapshot({"step": 3, "w": weights(2)}, version=2))
    found = [relay.run(pull_with_step) for relay in fleet(lab, job, "abc")]
    assert found == [(["stream"], 3), (["relay"], 3), (["relay"], 3)]


def test_a_head_whose_target_is_written_during_its_pull_spoils_only_its_own(lab):
    def spoil(me):
        with after_each_step(lambda _: me.target["w"].zero_()):
            me.reader.pull(me.target)
        # Now all is right but the first parts, which are as they were just after they arrived.
        me.target["w"].copy_(weights(1)).view(-1)[: 1 << 20].zero_()

    first, second = fleet(lab, trainer(lab), "ab")
    first.run(spoil)
    assert second.run(pull).version == 1


def _change(me):
    me.target["w"].view(torch.int16)[700, 5] += 1


def _free(me):
    me.target["w"].untyped_storage().resize_(0)


def _drop(me):
    alive = weakref.ref(me.target.pop("w").untyped_storage())
    gc.collect()
    assert eventually(lambda: alive() is None)


@pytest.mark.parametrize("mishap", [_change, _free, _drop, lambda me: me.reader.close()])
def test_a_relay_that_no_longer_has_the_bytes_is_passed_over(lab, mishap):
    job = trainer(lab)
    first, second, third = fleet(lab, job, "abc")
    first.run(pull)
    second.run(pull)
    second.run(mishap)
    assert third.run(pull).bytes_by_route == {"relay": NBYTES} and models_sent(job) == 1


@pytest.mark.parametrize("kind", ["snapshot", "live"])
def test_a_late_reader_gets_the_newest_version_and_not_the_relays(lab, kind):
    job = trainer(lab, kind)
    first, second = relays = fleet(lab, job, "ab")
    relays.run(pull)
    job.run(_publish, 2, kind)
    assert second.run(pull).version == first.run(pull).version == 2


def test_a_relay_that_moves_on_under_its_follower_costs_a_retry(lab):
    job = trainer(lab)
    first, second = fleet(lab, job, "ab")
    first.run(pull)
    first.run(inject_for_good, "relay.part", lambda _: time.sleep(0.05))
    start_in_turn([second])
    assert eventually(lambda: job[0].run(lambda me: me.space.metrics()["readers"]) == 2)
    job.run(_publish, 2)
    assert first.run(pull, True).version == 2
    assert second.run(finish).version in (1, 2)


def test_an_update_under_relayed_live_tensors_never_mixes_versions(lab):
    def train(me):
        def loop():
            for version in range(2, 1 << 20):
                with me.space.update(version):
                    me.w.view(torch.int16).fill_(version)
                time.sleep(0.03)

        threading.Thread(target=loop, daemon=True).start()

    def read(me):
        for _ in range(15):
            version = me.reader.pull(me.target, min_version=2).version
            assert me.target["w"].view(torch.int16).eq(version).all()
        return me.reader.stats()

    job = trainer(lab, "live")
    relays = fleet(lab, job, "abc")
    job.run(train)
    assert any("relay" in stats for stats in relays.run(read))


@pytest.mark.parametrize(("fate", "victim"), crossed(["kill", "freeze"], [0, 1]))
def test_the_others_finish_when_a_relay_is_lost_midway(lab, fate, victim):
    job = trainer(lab)
    relays = fleet(lab, job, "abcd")
    relays[0].run(slow_link, NBYTES / 2)
    start_in_turn(relays)
    getattr(relays.pop(victim), fate)()
    assert [report.attempts for report in relays.run(finish)] == [1, 1, 1]
    assert models_sent(job) < 2.5


@pytest.mark.parametrize(("side", "victim"), crossed(["receives", "sends"], [1, 0]))
@pytest.mark.slow
def test_a_slow_relay_is_left_behind(lab, side, victim):
    job = trainer(lab)
    relays = fleet(lab, job, "abcd")
    if side == "receives":
        relays[victim].run(slow_link, NBYTES / 600)
    else:
        relays[victim].run(inject_for_good, "relay.part", lambda index: time.sleep(12 * index))
    # At that pace, the others would not end within the test's timeout.
    for relay in relays:
        relay.run(lambda me: setattr(me, "future", me.reader.pull_async(me.target)))
        assert eventually(lambda: relay.run(_has_asked))  # noqa: B023
    del relays[victim]
    assert [report.attempts for report in relays.run(finish)] == [1, 1, 1]


def _has_asked(me):
    time.sleep(0.1)
    return bool(_buffers(me))


def test_relays_finish_a_snapshot_whose_trainer_has_died(lab):
    job = trainer(lab)
    first, second = fleet(lab, job, "ab")
    first.run(pull)
    first.run(inject_for_good, "relay.part", lambda _: time.sleep(0.01))
    start_in_turn([second])
    job[0].kill()
    assert second.run(finish).version == 1


def test_a_relay_that_closes_lets_its_follower_finish(lab):
    job = trainer(lab)
    first, second = fleet(lab, job, "ab")
    first.run(pull)
    first.run(inject_for_good, "relay.part", lambda _: time.sleep(0.005))
    start_in_turn([second])
    first.run(lambda me: me.reader.close())
    assert second.run(finish).bytes_by_route == {"relay": NBYTES}


def test_relays_go_on_after_a_restart_with_a_new_token(lab):
    def connect(me, address):
        me.reader = spaces.connect(address, routes=ROUTES, relay=True)
        me.target, me.report = {"w": weights(0)}, None

    (first := lab.job(1)).run(_publish, 3)
    address = first[0].run(lambda me: me.space.address)
    (relays := Job([lab.process(), lab.process()])).run(connect, address)
    relays.run(pull)
    first[0].kill()
    lab.job(1, port=split_address(address)[1]).run(_publish, 1)
    reports = [relay.run(pull, True) for relay in relays]
    assert reports[1].version == 1 and reports[1].bytes_by_route == {"relay": NBYTES}


def test_a_relay_admits_only_holders_of_the_token(lab):
    job = trainer(lab)
    reader = lab.keep(spaces.connect(job.address, "t", relay=True))
    address = split_address(client_of_reader(reader).relay.relay.address)
    assert address[0] == "127.0.0.1"

    def answers(*frames):
        with socket.create_connection(address, 20) as sock:
            sock.sendall(b"".join(stream_frames.frame(msgpack.packb(frame)) for frame in frames))
            return [status(sock) for _ in frames][-1]

    for token in None, "", "wrong":
        assert answers({"protocol": limits.PROTOCOL, "token": token}).startswith(
            "AuthenticationError"
        )
    hello = {"protocol": limits.PROTOCOL, "token": "t"}
    assert "moved on" in answers(hello, {"buffer_id": 5, "first": 0})
    for request in [], {"buffer_id": 5}, {"buffer_id": 5, "first": -1}:
        assert answers(hello, request).startswith("ProtocolError")
    reader.close()
    with pytest.raises(ConnectionRefusedError):
        answers(hello)


def test_relays_use_tls(lab, tmp_path):
    # Every process of every test imports this file, and these take longer than a pull.
    import trustme

    from benchmarks.certificates import certify

    tls = certify(tmp_path / "tls", trustme.CA(), mutual=True)
    job = trainer(lab, tls=tls)
    with pytest.raises(spaces.SettingError, match="needs cert and key"):
        spaces.connect(job.address, "t", spaces.TLS(ca=tls.ca), relay=True)
    first, second = fleet(lab, job, "ab", tls=spaces.TLS(tls.cert, tls.key, tls.ca))
    first.run(pull)
    assert second.run(pull).bytes_by_route == {"relay": NBYTES}
    # The trainer demands a certificate, and so its relays do.
    address = split_address(first.run(lambda me: client_of_reader(me.reader).relay.relay.address))
    context = context_of(spaces.TLS(ca=tls.ca), server=False)
    sock = context.wrap_socket(socket.create_connection(address, 20), server_hostname=address[0])
    with sock, pytest.raises(OSError, match="(?i)certificate.required"):
        sock.recv(1)
