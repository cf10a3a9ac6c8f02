from typing import NamedTuple

# verl's name for the backend, and the module that its config names.
BACKENDS = {
    "gathered": ("tensor_spaces", "spaces.integrations.verl"),
    "sharded": ("delta_sharded", "spaces.integrations.verl.sharded"),
}
# verl's step may be missing, repeat or go back.
STEPS = (None, 5, 5, 2)


class Case(NamedTuple):
    backend: str
    strategy: str = "fsdp2"
    kind: str = "llama"
    # Whether a LoRA adapter is merged, or None for a model without one.
    merge: bool | None = None
    dtype: str | None = None


WORKING = {
    "gathered": Case("gathered"),
    "gathered-experts-bf16": Case("gathered", kind="qwen3_moe", dtype="bfloat16"),
    "gathered-lora": Case("gathered", merge=True),
    "sharded": Case("sharded"),
    "sharded-fsdp1": Case("sharded", "fsdp"),
    "sharded-experts-bf16": Case("sharded", kind="qwen3_moe", dtype="bfloat16"),
    "sharded-lora": Case("sharded", merge=True, dtype="bfloat16"),
}
REFUSED = {f"{backend}-unmerged": Case(backend, merge=False) for backend in BACKENDS}
CASES = WORKING | REFUSED
