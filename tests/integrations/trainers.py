"""Jobs under Trainer and accelerate. Each function runs in a rank's process, and can run again."""

import os
import signal
import sys
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.checkpoint.test_huggingface import KINDS, SIZES

# An epoch has four steps of four samples.
DATA = [
    dict.fromkeys(("input_ids", "labels"), row)
    for row in torch.randint(33, (16, 8), generator=torch.Generator().manual_seed(0))
]


class Stopped(Exception):
    pass


def reset_accelerate():
    """Make accelerate see a new job, with the ranks of the process group."""
    from accelerate import DistributedType, state
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    state.AcceleratorState._reset_state(reset_partial_state=True)
    state.GradientState._reset_state()
    for name in [name for name in os.environ if name.startswith(("ACCELERATE_", "FSDP_"))]:
        del os.environ[name]
    unset_hf_deepspeed_config()
    if dist.is_initialized():
        rank, size = str(dist.get_rank()), str(dist.get_world_size())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
        os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    plain = getattr(state.AcceleratorState.__init__, "plain", state.AcceleratorState.__init__)

    def shard_on_cpus(self, *args, fsdp_plugin=None, deepspeed_plugin=None, **options):
        """accelerate would fall back on DDP without a GPU."""
        plain(self, *args, fsdp_plugin=fsdp_plugin, deepspeed_plugin=deepspeed_plugin, **options)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
        elif deepspeed_plugin is not None:
            self.distributed_type = DistributedType.DEEPSPEED
            self.deepspeed_plugins = deepspeed_plugin
            deepspeed_plugin.set_mixed_precision(self._mixed_precision)
            deepspeed_plugin.select(_from_accelerator_state=True)
        state.PartialState._shared_state["distributed_type"] = self.distributed_type

    shard_on_cpus.plain = plain
    state.AcceleratorState.__init__ = shard_on_cpus
    return dist.get_world_size() if dist.is_initialized() else 1


def make_model(seed=0, dropout=0.0, lora=False, kind="llama"):
    """With `lora`, the seed changes only the adapters."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0 if lora else seed)
    config = AutoConfig.for_model(kind, **SIZES, **KINDS[kind], attention_dropout=dropout)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    if lora:
        from peft import LoraConfig, get_peft_model

        torch.manual_seed(seed)
        config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], modules_to_save=["norm"])
        model = get_peft_model(model, config)
    return model


def weights_of(model):
    def whole(param):
        if hasattr(param, "ds_id"):
            with sys.modules["deepspeed"].zero.GatheredParameters([param]):
                return param.detach().clone()
        return (param.full_tensor() if hasattr(param, "full_tensor") else param).detach().clone()

    return {name: whole(param) for name, param in model.named_parameters()}


def make_trainer(folder, *, stock=False, cls=None, model=None, own=None, fsdp=False, **options):
    """Every step takes four samples. `own` has the trainer's arguments, and `model` the model's."""
    from transformers import Trainer, TrainingArguments

    from spaces.integrations.transformers import SpacesTrainer

    size = reset_accelerate()
    settings = {
        "max_steps": 7,
        "save_steps": 1,
        "logging_steps": 1,
        "learning_rate": 0.01,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 4 // size,
        "ddp_backend": "gloo" if size > 1 else None,
        "report_to": [],
        "use_cpu": True,
        "disable_tqdm": True,
    }
    if fsdp:
        settings |= {"fsdp": True, "fsdp_config": {"version": 2}}
    made = make_model(**model or {})
    arguments = TrainingArguments(str(folder), **settings | options)
    cls = cls or (Trainer if stock else SpacesTrainer)
    data = {"train_dataset": DATA, "eval_dataset": DATA[:2]}
    return cls(made, arguments, **data | (own or {}))


def stop_at(trainer, step, kill=False):
    """End the job at the start of the step after `step`, as a crash or a kill would."""
    from transformers import TrainerCallback

    class Stop(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == step:
                if hasattr(trainer, "checkpoints"):
                    trainer.checkpoints.wait()
                if kill:
                    os.kill(os.getpid(), signal.SIGKILL)
                raise Stopped

    trainer.add_callback(Stop())


def finish(trainer, resume=None):
    """Train, and give the losses of all steps, the number that this job ran, and the weights."""
    try:
        trainer.train(resume)
    except Stopped:
        return None
    return SimpleNamespace(
        losses=[entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        first=trainer._initial_global_step,
        weights=weights_of(trainer.model),
        best=trainer.state.best_model_checkpoint,
    )


def train(me, folder, options):
    """A job that resumes starts from other weights, so it cannot be right by accident."""
    options = dict(options)
    resume, stop, kill = (options.pop(name, None) for name in ("resume", "stop", "kill"))
    options["model"] = {"seed": int(bool(resume))} | options.get("model", {})
    trainer = make_trainer(folder, **options)
    if stop is not None:
        stop_at(trainer, stop, kill)
    return finish(trainer, resume)


def run(job, folder, **options):
    result = job.run(train, folder, options)
    return result[0] if isinstance(result, list) else result


def assert_same(resumed, whole, first, tolerance=0.0):
    assert resumed.first == first
    close = {"rtol": 0.0, "atol": tolerance}
    torch.testing.assert_close(resumed.losses, whole.losses[-len(resumed.losses) :], **close)
    torch.testing.assert_close(resumed.weights, whole.weights, **close)
