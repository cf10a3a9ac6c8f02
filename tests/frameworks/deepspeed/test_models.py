"""transformers and PEFT models under ZeRO."""

import pytest
import torch

import spaces
from tests.frameworks.deepspeed import jobs
from tests.frameworks.deepspeed.jobs import gathered, make_engine
from tests.frameworks.deepspeed.test_weights import assert_same

import peft  # isort: skip
import transformers  # isort: skip


def llama(seed, *, lora=False):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 22, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=13, num_hidden_layers=2, tie_word_embeddings=True, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    if not lora:
        return model
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "up_proj"], modules_to_save=["norm"])
    return peft.get_peft_model(model, config)


def train(engine, steps):
    losses = []
    for _ in range(steps):
        tokens = jobs.tokens_of(engine.global_steps)[None]
        loss = engine(tokens, labels=tokens).loss
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


def test_an_export_of_zero_3_is_what_from_pretrained_and_load_read(group, tmp_path):
    def run(me):
        engine = make_engine(3, model=llama(0))
        train(engine, 2)
        spaces.save(engine, tmp_path / "hf", format="hf")
        other = make_engine(3, model=llama(1))
        spaces.load(other.module, tmp_path / "hf")
        assert_same(gathered(other.module), gathered(engine.module))
        return gathered(engine.module)

    expected = group(2).run(run)[0]
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    assert_same(model.state_dict(), expected)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_peft_model_resumes_exports_and_is_published_merged(group, tmp_path, stage):
    def run(me):
        engine = make_engine(stage, "fp32", model=llama(0, lora=True))
        train(engine, 2)
        spaces.save(engine, tmp_path / "step")
        spaces.save(engine, tmp_path / "adapter", format="hf")
        spaces.save(engine, tmp_path / "merged", format="hf", lora="merge")
        with spaces.Spaces(timeout=20) as space:
            space.snapshot(engine, "merged.", lora="merge")
            published = {
                name: space.get_tensor(f"merged.{name}").local_copy()
                for name in llama(0).state_dict()
            }
            torch.distributed.barrier()
        weights, expected = gathered(engine.module), train(engine, 2)
        fresh = make_engine(stage, "fp32", model=llama(1, lora=True))
        spaces.load(fresh, tmp_path / "step")
        assert train(fresh, 2) == expected
        return weights, published

    weights, published = group(2).run(run)[0]
    model = llama(1, lora=True)
    model.load_state_dict(weights)
    merged = model.merge_and_unload().state_dict()
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    adapted = peft.PeftModel.from_pretrained(llama(0), tmp_path / "adapter").merge_and_unload()
    for found in (published, exported.state_dict(), adapted.state_dict()):
        torch.testing.assert_close(found, merged)
