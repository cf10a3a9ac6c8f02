"""DoRA's magnitudes are norms of the base weight, which a rank may hold only in part."""

import pytest

import spaces


@pytest.mark.slow
def test_a_base_whose_norms_span_ranks_is_refused(lab, tmp_path):
    import transformers

    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=16, n_positions=8)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)

    def load(me):
        import peft
        from torch.distributed.fsdp import fully_shard
        from transformers import GPT2LMHeadModel

        dora = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, use_dora=True)
        model = fully_shard(peft.get_peft_model(GPT2LMHeadModel(config), dora))
        with pytest.raises(spaces.LayoutError, match="before you add DoRA"):
            spaces.load(model, tmp_path)

    lab.group(2).run(load)
