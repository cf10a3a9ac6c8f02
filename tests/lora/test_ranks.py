"""PEFT models under FSDP and DDP, compared with what PEFT makes of the whole model."""

import copy

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import spaces
from spaces.adapters.groups import collectives_so_far
from spaces.space import rank_of
from tests.lora.models import (
    CASES,
    TOKENS,
    assert_same,
    assert_same_files,
    base,
    logits,
    merged,
    new,
    perturb,
    save_pretrained,
    shard,
    trained,
)

pytest.importorskip("peft")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job(module_lab):
    return module_lab.group(3)


def fetched(space, prefix):
    with space.pin(prefix) as pinned:
        return {name: pinned.read(name) for name in pinned.names()}


def fsdp1(model):
    from torch.distributed.fsdp import FullyShardedDataParallel

    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)


def checkpointed(model):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
        apply_activation_checkpointing,
    )

    apply_activation_checkpointing(model, check_fn=lambda one: "MLP" in type(one).__name__)
    return torch.compile(torch.nn.parallel.DistributedDataParallel(model), backend="eager")


@pytest.mark.parametrize(
    ("case", "wrap", "in_place"),
    [
        *((case, shard, False) for case in CASES),
        ("copies", shard, True),
        ("plain", checkpointed, False),
        ("copies", fsdp1, False),
    ],
)
def test_ranks_load_export_and_publish_what_peft_would(job, case, wrap, in_place, tmp_path):
    whole = trained(case)
    start = save_pretrained(base(CASES[case][0]), tmp_path / "base")
    adapter = save_pretrained(whole, tmp_path / "adapter")

    def run(me):
        model = wrap(new(case, seed=5, in_place=in_place))
        spaces.load(model, start)
        spaces.load(model, adapter)
        with spaces.Spaces() as space:
            # A forward with no backward leaves the root's parameters gathered.
            outputs = None if wrap is checkpointed else logits(model)
            collectives = collectives_so_far()
            spaces.save(model, tmp_path / "our adapter", space, format="hf")
            spaces.save(model, tmp_path / "ours", space, format="hf", lora="merge")
            spaces.save_async(model, tmp_path / "later", space, format="hf", lora="merge").result()
            space.snapshot(model, "merged/", lora="merge")
            space.snapshot(model, "adapter/", lora="adapter")
            assert collectives_so_far() == collectives
            dist.barrier()
            return outputs, fetched(space, "merged/"), fetched(space, "adapter/")

    outputs, weights, factors = job.run(run)[2]
    assert outputs is None or torch.equal(outputs, logits(whole))
    plain = merged(whole)
    torch.testing.assert_close(weights, dict(plain.state_dict()), rtol=0, atol=1e-6)
    assert '"lora_alpha": 5' in factors.pop("adapter_config.json")
    assert_same(factors, load_file(adapter / "adapter_model.safetensors"))
    if in_place:
        adapter = save_pretrained(trained(case, in_place), tmp_path / "in place")
    assert_same_files(tmp_path / "our adapter", adapter)
    wanted = load_file(save_pretrained(plain, tmp_path / "theirs") / "model.safetensors")
    for folder in ("ours", "later"):
        files = (tmp_path / folder).glob("*.safetensors")
        found = {key: tensor for file in files for key, tensor in load_file(file).items()}
        torch.testing.assert_close(found, wanted, rtol=0, atol=1e-6)


def test_a_model_from_the_meta_device_trains_and_resumes_exactly(job, tmp_path):
    start = save_pretrained(base("tied"), tmp_path / "base")

    def run(me):
        def build():
            with torch.device("meta"):
                model = new("tied copy")
            shard(model).to_empty(device="cpu")
            for parameter in model.parameters():
                parameter.detach().to_local().fill_(torch.nan)
            trainable = [one for one in model.parameters() if one.requires_grad]
            return {"model": model, "optimizer": torch.optim.AdamW(trainable, 0.01)}

        def train(state, steps):
            for _ in range(steps):
                state["model"](TOKENS, labels=TOKENS).loss.backward()
                state["optimizer"].step()
                state["optimizer"].zero_grad()
            return logits(state["model"])

        spaces.load((state := build())["model"], start)
        first = train(state, 0)
        train(state, 2)
        spaces.Checkpoints(tmp_path / "run").save(state, 2)
        resumed = build()
        assert spaces.Checkpoints(tmp_path / "run").restore(resumed) == 2
        return first, train(state, 2), train(resumed, 2)

    for first, unstopped, resumed in job.run(run):
        assert torch.equal(first, logits(base("tied")))
        assert torch.equal(unstopped, resumed) and not torch.equal(first, resumed)


def test_a_rank_that_skips_a_merged_snapshot_fails_only_that_one(job):
    def begin(me):
        me.whole, me.model = trained("plain"), shard(trained("plain"))
        me.space = spaces.Spaces()

    def snapshot(me, step):
        """Each step has other factors, so that a mix of two steps would show."""
        weights = perturb(copy.deepcopy(me.whole), step).state_dict()
        with spaces.Spaces(world_size=1) as alone:
            alone.register_state_dict(weights)
            spaces.load(me.model, alone, group=False)
        rank_of(me.space).client.timeout = 2 if step == 2 else 60
        dist.barrier()
        if step != 2 or me.rank != 1:
            try:
                me.space.snapshot(me.model, version=step, lora="merge")
            except spaces.PeerUnavailableError as error:
                return str(error)
        return None

    job.run(begin)
    assert job.run(snapshot, 1) == [None] * 3
    first, skipped, last = job.run(snapshot, 2)
    assert "LoRA factors of rank 1" in first and "version=step" in last and skipped is None
    for step in (1, 3):
        wanted = merged(perturb(trained("plain"), step)).state_dict()
        found = job[0].run(lambda me: fetched(me.space, ""))
        torch.testing.assert_close(found, dict(wanted), rtol=0, atol=1e-6)
        if step == 1:
            assert job.run(snapshot, 3) == [None] * 3
    job.run(lambda me: me.space.close())


def test_ranks_that_snapshot_at_their_own_pace_keep_only_the_last_factors(job):
    def run(me):
        model = shard(trained("patterns"))
        with spaces.Spaces() as space:
            for _ in range(8):
                space.snapshot(model, lora="merge")
            names = {piece.info.name for piece in rank_of(space).store.table.all_pieces()}
            return space.version, {n.split("/")[-4] for n in names if "lora_" in n}

    assert job.run(run) == [(7, {"7"})] * 3


def test_a_merged_snapshot_names_a_rank_that_has_died(job):
    """This one comes last, as it ends a rank."""

    def begin(me):
        me.model, me.space = shard(trained("plain")), spaces.Spaces()
        me.space.snapshot(me.model, lora="merge")
        rank_of(me.space).client.timeout = 1

    job.run(begin)
    job[1].kill()
    with pytest.raises(spaces.PeerUnavailableError, match="factors of ranks 1, 2"):
        job[0].run(lambda me: me.space.snapshot(me.model, lora="merge"))
