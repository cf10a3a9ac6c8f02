"""verl's manager, workers and FSDP engine under Ray, with a stand-in for the rollout's server.

    python -m tests.frameworks.verl.jobs FOLDER

It runs every case in one set of workers, and saves what it saw in FOLDER/<case>.pt.
"""

import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import ray
import torch
import torch.distributed as dist
from verl.checkpoint_engine import (
    CheckpointEngineManager,
    CheckpointEngineRegistry,
    CheckpointEngineWorker,
)
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils.import_utils import import_external_libs
from verl.workers import config as configs
from verl.workers.engine.fsdp import transformer_impl
from verl.workers.engine_workers import ActorRolloutRefWorker

from tests.checkpoint.test_huggingface import build
from tests.frameworks.verl.cases import BACKENDS, CASES, STEPS

FSDP_SETUP = "torch.distributed.fsdp._init_utils"


def settings(backend, options):
    name, module = BACKENDS[backend]
    return configs.CheckpointEngineConfig(
        backend=name, custom_backend_module=module, engine_kwargs={name: options}
    )


def make_engine(config, bucket_size, **role):
    """As verl's workers do when they start."""
    import_external_libs(config.custom_backend_module)
    options = config.engine_kwargs[config.backend]
    return CheckpointEngineRegistry.new(config.backend, bucket_size=bucket_size, **role, **options)


class Trainer(ActorRolloutRefWorker):
    """The real worker, without the loss and the data that its own `init_model` would need."""

    def __init__(self):
        Worker.__init__(self)
        dist.init_process_group("gloo")
        transformer_impl.load_fsdp_model_to_gpu = lambda model: None

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def start(self, folder, case, config):
        model = configs.HFModelConfig(
            path=f"{folder}/{case.kind}",
            load_tokenizer=False,
            use_remove_padding=False,
            override_config={"attn_implementation": "eager"},
            lora_rank=0 if case.merge is None else 2,
            target_modules=["q_proj", "down_proj"],
            lora={"merge": bool(case.merge)},
        )
        layout = configs.FSDPEngineConfig(strategy=case.strategy, use_torch_compile=False)
        optimizer = configs.FSDPOptimizerConfig(lr=0.1, total_training_steps=9)
        engine = transformer_impl.FSDPEngineWithLMHead(model, layout, optimizer, None)
        # FSDP1 insists on a GPU for its first broadcast, which gloo does just as well.
        with mock.patch(f"{FSDP_SETUP}._check_module_states_for_sync_module_states"):
            engine._build_model_optimizer()
        self.actor = SimpleNamespace(engine=engine)
        self.checkpoint_engine = make_engine(config, 2000, is_master=self.rank == 0)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def step(self):
        """Move the weights, and give them as verl itself would gather them."""
        engine = self.actor.engine
        for param in engine.module.parameters():
            if param.requires_grad:
                param.grad = torch.randn_like(param)
        engine.optimizer.step()
        return {name: tensor.clone() for name, tensor in engine.get_per_tensor_param()[0]}

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def count_collectives(self):
        return dist.group.WORLD._get_backend(torch.device("cpu"))._get_sequence_number_for_group()


class Server:
    async def update_weights(self, weights, global_steps, wire_format):
        assert wire_format == "named_tensors"
        self.weights = {name: tensor async for name, tensor in weights}


class Rollout(CheckpointEngineWorker):
    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def start(self, config):
        self.checkpoint_engine = make_engine(config, 2000)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def served(self):
        return self.server_adapter.weights, self.checkpoint_engine._reader.stats()


def workers(kind, count, *args):
    pool = RayResourcePool([count], use_gpu=False, max_colocate_count=1)
    return RayWorkerGroup(pool, RayClassWithInitArgs(ray.remote(kind), *args))


def run(case, folder, trainers, rollout):
    config = settings(case.backend, {"dtype": case.dtype})
    trainers.start(folder, case, config)
    rollout.start(config)
    manager = CheckpointEngineManager(config, trainers, [mock.AsyncMock(workers=rollout.workers)])
    for step in STEPS:
        expected, before = trainers.step()[0], trainers.count_collectives()[0]
        try:
            manager.update_weights(global_steps=step)
        except ray.exceptions.RayTaskError as error:
            yield {"error": repr(error.cause)}
            return
        served, stats = rollout.served()[0]
        collectives = trainers.count_collectives()[0] - before
        yield {"expected": expected, "served": served, "stats": stats, "collectives": collectives}


def main(folder):
    for kind in {case.kind for case in CASES.values()}:
        build(kind).save_pretrained(f"{folder}/{kind}")
    ray.init(
        num_cpus=3,
        include_dashboard=False,
        object_store_memory=80 << 20,
        _node_ip_address="127.0.0.1",
    )
    first = configs.RolloutConfig(name="vllm", checkpoint_engine=settings("sharded", {}))
    trainers, rollout = workers(Trainer, 2), workers(Rollout, 1, first, None, Server())
    for name, case in CASES.items():
        torch.save(list(run(case, folder, trainers, rollout)), Path(folder, f"{name}.pt"))


if __name__ == "__main__":
    main(sys.argv[1])
