"""A small Megatron training run, with Megatron's own wrappers, optimizers and schedules."""

# isort: off
from tests.frameworks.megatron import cpu  # noqa: F401
# isort: on

import multiprocessing
from functools import partial

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

from spaces.integrations.megatron import MegatronState

BATCH, LENGTH, VOCABULARY = 4, 8, 50
LLAMA = {
    "num_layers": 2,
    "hidden_size": 32,
    "ffn_hidden_size": 48,
    "num_attention_heads": 8,
    "num_query_groups": 4,
    "normalization": "RMSNorm",
    "gated_linear_unit": True,
    "activation_func": torch.nn.functional.silu,
    "add_bias_linear": False,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "init_method_std": 0.2,
}


def batch(step):
    generator = torch.Generator().manual_seed(step)
    return torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=generator)


class Run:
    """The ranks that `tp` and `pp` leave over are data parallel."""

    def __init__(
        self,
        tp=1,
        pp=1,
        *,
        ep=1,
        chunks=None,
        seed=0,
        dtype=torch.float32,
        distributed=True,
        overlap=False,
        rows=64,
        gpt=None,
        adam=None,
        change=lambda model: None,
        options=None,
        **settings,
    ):
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(tp, pp, chunks, expert_model_parallel_size=ep)
        tensor_parallel.model_parallel_cuda_manual_seed(seed)
        precision = {"bf16": dtype is torch.bfloat16, "fp16": dtype is torch.float16}
        config = TransformerConfig(
            **LLAMA | settings | precision,
            tensor_model_parallel_size=tp,
            pipeline_model_parallel_size=pp,
            virtual_pipeline_model_parallel_size=chunks,
            expert_model_parallel_size=ep,
            params_dtype=dtype,
            pipeline_dtype=dtype,
            use_cpu_initialization=True,
            finalize_model_grads_func=finalize_model_grads,
        )
        spec = get_gpt_layer_local_spec(
            config.num_moe_experts, qk_layernorm=config.qk_layernorm, normalization="RMSNorm"
        )
        wrapping = DistributedDataParallelConfig(
            use_distributed_optimizer=distributed,
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=overlap,
            overlap_param_gather=overlap,
        )
        self.model = []
        for stage in range(chunks) if chunks else [None]:
            ends = {"ignore_virtual": not chunks, "vp_stage": stage}
            model = GPTModel(
                config,
                spec,
                rows,
                LENGTH,
                pre_process=parallel_state.is_pipeline_first_stage(**ends),
                post_process=parallel_state.is_pipeline_last_stage(**ends),
                vp_stage=stage,
                **{"position_embedding_type": "rope"} | (gpt or {}),
            )
            change(model)
            model = model if dtype is torch.float32 else Float16Module(config, model)
            self.model.append(DistributedDataParallel(config, wrapping, model))
        adam = {"lr": 0.01, "min_lr": 0.001, "clip_grad": 0.0} | precision | (adam or {})
        self.optimizer = get_megatron_optimizer(
            OptimizerConfig(**adam, params_dtype=dtype, use_distributed_optimizer=distributed),
            self.model,
        )
        config.grad_scale_func = self.optimizer.scale_loss
        self.scheduler = OptimizerParamScheduler(
            self.optimizer, 0.005, 0.01, 0.001, 2, 10, "cosine", 0.1, 0.1, 10, "constant"
        )
        options = {"vocab_size": VOCABULARY} | (options or {})
        self.state = MegatronState(self.model, self.optimizer, self.scheduler, **options)

    def _schedule(self, tokens, finish, *, forward_only):
        def forward(rows, model):
            row = next(rows)[None]
            mask = torch.ones(1, 1, LENGTH, LENGTH).triu(1).bool()
            labels = None if forward_only else row[:, 1:]
            return model(row[:, :-1], torch.arange(LENGTH)[None], mask, labels=labels), finish

        return get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[iter(tokens) for _ in self.model],
            model=self.model,
            num_microbatches=len(tokens),
            seq_length=LENGTH,
            micro_batch_size=1,
            forward_only=forward_only,
        )

    def step(self, number):
        """Train on one global batch, and give its loss on every rank."""
        size = parallel_state.get_data_parallel_world_size()
        tokens = batch(number).chunk(size)[parallel_state.get_data_parallel_rank()]
        for chunk in self.model:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        losses = self._schedule(tokens, _mean, forward_only=False)
        self.optimizer.step()
        self.scheduler.step(1)
        total = torch.tensor([sum(losses, 0.0), len(losses)], dtype=torch.float64)
        dist.all_reduce(total)
        return (total[0] / total[1]).item()

    def train(self, first, end):
        return [self.step(number) for number in range(first, end)]

    @torch.no_grad()
    def logits(self):
        """The logits of batch 0 without the padding, or None on an earlier stage."""
        gather = tensor_parallel.gather_from_tensor_model_parallel_region
        found = self._schedule(batch(0), partial(_keep, gather), forward_only=True)
        return torch.cat(found)[..., :VOCABULARY] if found else None


def end_writers():
    """Megatron's saves start a manager process, which would outlive a killed rank."""
    for child in multiprocessing.active_children():
        child.kill()


def _mean(losses):
    return losses.mean(), losses.mean().item()


def _keep(gather, logits):
    return torch.zeros(()), gather(logits)
