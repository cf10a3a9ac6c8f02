"""Stand-ins, in plain torch, for the CPU kernels that vLLM's release for CUDA lacks.

With them, its scheduler, workers, models and reload code run with no GPU. They ignore seeds, and
do not speculate. vLLM loads this file as a plug-in, in each of its processes.
"""

import torch
import torch.nn.functional as F

KERNELS = {}


def kernel(function):
    KERNELS[function.__name__] = function


def requests(states, starts):
    """Each request's row in the batch, its row in the runner's tables, and its tokens' slice."""
    for row, state in enumerate(states.tolist()):
        if state >= 0:
            yield row, state, slice(int(starts[row]), int(starts[row + 1]))


@kernel
def cpu_attn_get_scheduler_metadata(**_):
    return None


@kernel
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    for token, slot in enumerate(slot_mapping.tolist()):
        if slot >= 0:
            block, place = divmod(slot, key_cache.shape[2])
            key_cache[block, :, place] = key[token]
            value_cache[block, :, place] = value[token]


@kernel
def cpu_attention_with_kv_cache(query, key_cache, value_cache, output, **given):
    size, lengths = key_cache.shape[2], given["seq_lens"]
    for row, _, new in requests(torch.arange(len(lengths)), given["query_start_loc"]):
        seen = torch.arange(int(lengths[row]))
        blocks = given["block_table"][row].long()[seen // size]
        keys, values = (c[blocks, :, seen % size].swapaxes(0, 1) for c in (key_cache, value_cache))
        visible = seen <= seen[new.start - new.stop :, None]
        heads = F.scaled_dot_product_attention(
            query[new].swapaxes(0, 1), keys, values, visible, scale=given["scale"], enable_gqa=True
        )
        output[new] = heads.swapaxes(0, 1)


@kernel
def gather_block_table_cpu(table, output, states, counts, _):
    for row, state in enumerate(states.tolist()):
        used = slice(int(counts[state]))
        output[row, used] = table[state, used]


@kernel
def compute_slot_mapping_cpu(table, slots, states, starts, positions, size, enabled, padding):
    slots[:] = padding
    if enabled:
        for _, state, new in requests(states, starts):
            blocks = table[state].long()[positions[new] // size]
            slots[new] = blocks * size + positions[new] % size


@kernel
def gumbel_sample_cpu(logits, states, temperature, *_):
    """vLLM has already divided the logits by the temperature."""
    noise = -torch.empty(logits.shape).exponential_().log()
    return (logits + noise * (temperature[states] > 0)[:, None]).argmax(-1)


@kernel
def prepare_prefill_inputs_cpu(ids, _, states, starts, tokens, prompt_lengths, computed):
    for _, state, new in requests(states, starts):
        if (first := int(computed[state])) < prompt_lengths[state]:
            ids[new] = tokens[state, first:][: new.stop - new.start]


@kernel
def prepare_pos_seq_lens_cpu(states, starts, computed, positions, lengths):
    lengths[:] = 0
    for row, state, new in requests(states, starts):
        lengths[row] = end = int(computed[state]) + new.stop - new.start
        positions[new] = torch.arange(int(computed[state]), end)


@kernel
def combine_sampled_and_draft_tokens_cpu(ids, states, latest, starts, lengths, prompt_lengths, *_):
    for row, state, new in requests(states, starts):
        if lengths[row] > prompt_lengths[state]:
            ids[new.stop - 1] = int(latest[state])
    return (starts[1:][: len(states)] - 1).long()


@kernel
def post_update_cpu(states, computed, latest, _, sampled, counts, rejected, starts, tokens, totals):
    for row, state, new in requests(states, starts):
        computed[state] += new.stop - new.start - int(rejected[row])
        if counts[row]:
            token = int(sampled[row, 0])
            latest[state], tokens[state, int(totals[state])] = token, token
            totals[state] += 1


@kernel
def cpu_prepack_moe_weight(weight, isa):
    """Another layout, as the real one gives, which an update must make again."""
    return weight.mT.contiguous().view(weight.shape)


@kernel
def cpu_fused_moe(out, tokens, w13, w2, _, __, weights, chosen, *___):
    w13, w2 = (w.view(len(w), w.shape[2], w.shape[1])[chosen.long()] for w in (w13, w2))
    gate, up = torch.einsum("th,tkhi->tki", tokens, w13).chunk(2, -1)
    out[:] = torch.einsum("tki,tkih,tk->th", F.silu(gate) * up, w2, weights.to(tokens.dtype))


def install():
    from vllm import _cpu_ops
    from vllm.platforms.cpu import CpuArchEnum, CpuPlatform

    # On x86 it would ask for Triton.
    CpuPlatform.get_cpu_architecture = classmethod(lambda cls: CpuArchEnum.OTHER)
    vars(_cpu_ops).update(KERNELS)
    # These are only looked up, or only tune the speed.
    for name in ("silu_and_mul", "init_cpu_memory_env", "cpu_attn_has_isa"):
        setattr(torch.ops._C, name, lambda *_: False)
