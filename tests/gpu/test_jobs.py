"""Whole jobs on a GPU, which their ranks share."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import spaces
from spaces import collectives
from tests.data import same_bits
from tests.gpu import needs_gpu
from tests.gpu.kernels import slow_kernel

pytestmark = needs_gpu


def _output_of(*arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.timeout(300)
def test_the_demo_saves_pulls_and_loads_on_the_gpu():
    report = json.loads(_output_of("-m", "spaces", "demo", "--json"))
    assert report["device"] == "cuda" and list(report["pull"]["bytes_by_route"]) == ["mapped"]
    assert [row["identical"] for row in report["rows"]] == [True] * 10
    # A save reads its peers' live shards into host memory, for which nothing is mapped.
    assert {route for routes in report["save_bytes_by_route"] for route in routes} == {
        "local",
        "stream",
    }


@pytest.mark.download
@pytest.mark.timeout(600)
def test_the_example_syncs_saves_and_loads_a_real_model_on_the_gpu():
    output = _output_of(Path(__file__).parents[2] / "examples" / "weight_sync.py", "--steps", "2")
    pulls = re.findall(
        r"version (\d) on cuda: .* pulled \d+ MB mapped in .*every bit equal", output
    )
    assert pulls == ["1", "2"] and "saved and loaded on cuda, every bit equal" in output


@pytest.mark.timeout(300)
def test_the_gpu_benchmarks_run():
    output = _output_of("-m", "benchmarks", "cuda", "--smoke")
    assert "GPU to GPU, between processes" in output and "Training step" in output


def _model(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(700, 901), torch.nn.Linear(901, 3))


def _train_sharded(me, device):
    me.model = _model(0)
    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    fully_shard(me.model, mesh=mesh)
    me.optimizer = torch.optim.Adam(me.model.parameters())
    me.space = spaces.Spaces()
    me.space.register_module(me.model)
    me.space.track(me.optimizer)
    # Made-up gradients, since ranks that share a GPU cannot use NCCL.
    for parameter in me.model.parameters():
        parameter.grad = parameter.detach() * 2
    me.optimizer.step()
    return {name: p.to_local().detach().cpu() for name, p in me.model.named_parameters()}


@pytest.mark.parametrize("policy", ["majority", "in_place"])
def test_a_sharded_model_is_saved_pulled_and_loaded(lab, tmp_path, policy):
    def save(me):
        state = {"model": me.model, "optimizer": me.optimizer}
        spaces.save(state, tmp_path / "now", policy=policy)
        later = spaces.save_async(state, tmp_path / "later", policy=policy)
        with me.space.update(), torch.no_grad():
            for parameter in me.model.parameters():
                parameter.zero_()
        later.result()

    def pull(me):
        copy = _model(1).cuda()
        assert me.space.pull(copy).version == 1
        return copy.cpu().state_dict()

    def load(me, folder):
        copy = _model(1).cuda()
        optimizer = torch.optim.Adam(copy.parameters())
        spaces.load({"model": copy, "optimizer": optimizer}, tmp_path / folder)
        assert all(optimizer.state[p]["exp_avg"].is_cuda for p in copy.parameters())
        return copy.cpu().state_dict()

    job = lab.group(2)
    shards = job.run(_train_sharded, "cuda")
    copies = job.run(pull)
    job.run(save)
    for copy in (*copies, job[0].run(load, "now"), job[0].run(load, "later")):
        for name, tensor in copy.items():
            assert same_bits(tensor, torch.cat([shard[name] for shard in shards])), name


def test_batch_norm_under_ddp_is_published_as_of_each_step_and_saved_as_it_is(lab, tmp_path):
    def run(me):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(3).cuda())
        optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.1), torch.rand(5, 3).cuda()
        with spaces.Spaces() as space:
            views = space.register_module(model)
            for _ in range(2):
                model(batch).sum().backward()
                optimizer.step()
            model(batch)
            pulled = views["num_batches_tracked"].local_copy().item()
            dist.barrier()
            slow_kernel()
            spaces.save(views, tmp_path)
        spaces.load(saved := {}, tmp_path)
        return pulled, saved["num_batches_tracked"].item()

    assert lab.group(2).run(run) == [(2, 3)] * 2


def test_collectives_give_what_they_give_on_the_cpu(lab):
    def run(me, device):
        torch.manual_seed(me.rank)
        table = torch.randn(7, 300_000).bfloat16().to(device).requires_grad_()
        rows = collectives.all_to_all(me.space, [table], None).wait()
        sum((part * (rank + 2)).sum() for rank, part in enumerate(rows)).backward()
        calls = collectives.all_gather, collectives.all_reduce, collectives.reduce_scatter
        results = [*rows, table.grad, *(call(me.space, table) for call in calls)]
        assert {result.device.type for result in results} == {device}
        return [result.detach().cpu() for result in results]

    job = lab.job(3)
    for on_gpu, on_cpu in zip(job.run(run, "cuda"), job.run(run, "cpu")):
        assert all(map(same_bits, on_gpu, on_cpu))


@pytest.mark.skipif(not dist.is_nccl_available(), reason="needs NCCL")
def test_init_distributed_picks_the_gpu_and_nccl(lab, tmp_path):
    def run(me):
        place = spaces.init_distributed()
        dist.all_reduce(ones := torch.ones(2, device=place.device))
        collectives.barrier()
        spaces.save({"ones": ones}, tmp_path)
        spaces.load(loaded := {"ones": torch.zeros(2)}, tmp_path)
        return str(place.device), "nccl" in place.backend, loaded["ones"].tolist()

    assert lab.process().run(run) == ("cuda:0", True, [1, 1])


def test_a_loaders_forked_workers_live_after_reads_of_device_memory(lab):
    def run(me):
        me.space.snapshot({"frozen": torch.ones(1 << 20, device="cuda")})
        me.space.register("live", torch.ones(1 << 20, device="cuda"))
        with spaces.connect(me.space.address, me.space.token) as reader:
            for name in ("frozen", "live"):
                assert reader.get_tensor(name).local_copy(device="cuda").all()
            loader = DataLoader(range(4), num_workers=2, multiprocessing_context="fork")
            return [batch.item() for batch in loader]

    assert lab.job(1).run(run) == [[0, 1, 2, 3]]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_background_read_uses_the_callers_device_and_no_other(lab):
    def run(me):
        torch.cuda.set_device(1)
        me.space.register("w", torch.ones(4))
        copy = me.space.get_tensor("w").to_local_async(device="cuda").result()
        return str(copy.device), copy.tolist(), torch._C._cuda_hasPrimaryContext(0)

    assert lab.job(1).run(run) == [("cuda:1", [1] * 4, False)]
