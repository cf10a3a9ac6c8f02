"""A trainer whose every element holds its version, and readers that check that."""

import threading
import time

import torch
import torch.distributed as dist

import spaces
from spaces.adapters.shards import BoxShard
from spaces_core.geometry.boxes import Box
from tests.client.routes import REMOTE_ROUTES, live
from tests.events import slow_link
from tests.ranks import Job

MIB = 1 << 20
KINDS = ["live", "snapshot"]
# Cases of (route, device, kind).
EVERY_WAY = [*live(REMOTE_ROUTES, "live"), *((route, "cpu", "snapshot") for route in REMOTE_ROUTES)]


def _publish(me, kind, mib, device, options):
    me.kind, me.options, me.steps = kind, options, me.space.version
    me.part = torch.full((int(mib * MIB) // 4 // me.world_size,), float(me.steps), device=device)
    if kind == "live":
        length = len(me.part)
        me.space.register_shard("w", length * me.world_size, length * me.rank, length, me.part)
    else:
        _snapshot(me)


def _snapshot(me):
    length = len(me.part)
    shard = BoxShard((length * me.world_size,), Box((length * me.rank,), (length,)), me.part)
    me.space.snapshot({"w": shard}, version=me.steps, **me.options)


def step(me, to=None):
    me.steps = to or me.steps + 1
    if me.kind == "live":
        with me.space.update(me.steps):
            me.part.fill_(me.steps)
    else:
        me.part.fill_(me.steps)
        _snapshot(me)


def train(me, seconds):
    """Until the process ends. The ranks meet after each step, as in a collective."""

    def loop():
        while True:
            step(me)
            if dist.is_initialized():
                dist.barrier()
            time.sleep(seconds)

    threading.Thread(target=loop, daemon=True).start()


def trainer(lab, kind, mib=0.25, ranks=1, device="cpu", keep=1, **options):
    job = lab.group(ranks) if ranks > 1 else Job([lab.process()])
    lab.open(job, token="t", **options)
    job.run(_publish, kind, mib, device, {"keep": keep})
    job.size, job.address = int(mib * MIB) // 4, job[0].run(lambda me: me.space.address)
    job.device = device
    return job


def readers(lab, job, count=1, route=None, speed=None, **options):
    def connect(me, address, size, device):
        me.reader = spaces.connect(address, "t", routes=route and [route], **options)
        me.target = {"w": torch.empty(size, device=device)}
        if speed:
            slow_link(me, speed)

    found = Job(lab.process() for _ in range(count))
    found.run(connect, job.address, job.size, job.device)
    return found


def pull(me, **options):
    report = me.reader.pull(me.target, **options)
    assert me.target["w"].min() == me.target["w"].max() == report.version
    return report


def pulling(**options):
    return lambda me: pull(me, **options)


def metrics(job):
    return job[0].run(lambda me: me.space.metrics())
