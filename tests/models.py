"""A real model that is small enough to train in a test."""

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def save_first_layers(folder, count=2):
    """A Hugging Face folder with MODEL's tokenizer, its embeddings and so many of its layers."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=count)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return model
