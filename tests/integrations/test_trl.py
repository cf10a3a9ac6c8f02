"""TRL's trainers take the callback of Hugging Face's Trainer as it is."""

import pytest

import spaces
from tests.checkpoint.test_huggingface import SIZES, build
from tests.data import same_bits

WORDS = ["pad", "end", *map(str, range(SIZES["vocab_size"] - 2))]


def count_ones(completions, **_):
    return [float(text.count("1")) for text in completions]


ROWS = {
    "SFT": {"text": "1 2 3 4"},
    "DPO": {"prompt": "1 2 ", "chosen": "3 4 ", "rejected": "9 8 "},
    "GRPO": {"prompt": "1 2"},
}
OPTIONS = {"GRPO": {"num_generations": 4, "max_completion_length": 8}}


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "pad"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", eos_token="end")


def train(me, kind, folder):
    """Gives each step's version, and whether the step changed the weights."""
    import trl
    from datasets import Dataset
    from transformers import TrainerCallback

    from spaces.integrations.transformers import PublishCallback

    copy, seen = build("llama"), []
    copy.save_pretrained(folder / "start")
    arguments = getattr(trl, f"{kind}Config")(
        folder / "out",
        max_steps=3,
        learning_rate=0.01,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        bf16=False,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        **OPTIONS.get(kind, {}),
    )

    class Look(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            before = copy.lm_head.weight.detach().clone()
            version = reader.pull(copy).version
            pulled = copy.state_dict()
            assert all(same_bits(pulled[key], ours) for key, ours in model.state_dict().items())
            seen.append((version, not same_bits(pulled["lm_head.weight"], before)))

    with spaces.Spaces() as space, spaces.connect(space.address) as reader:
        getattr(trl, f"{kind}Trainer")(
            str(folder / "start"),
            args=arguments,
            train_dataset=Dataset.from_list([ROWS[kind]] * 16),
            processing_class=tokenizer(),
            callbacks=[PublishCallback(space, every=1), Look()],
            **({"reward_funcs": count_ones} if kind == "GRPO" else {}),
        ).train()
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("kind", ROWS)
def test_a_reader_gets_every_step(lab, tmp_path, kind):
    assert lab.process().run(train, kind, tmp_path) == [(1, True), (2, True), (3, True)]
