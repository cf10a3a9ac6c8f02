"""The rarer layouts and optimizers, through memory, a lost host and `persist`."""

import pytest
import torch

import spaces
from tests.adapters.test_checkpointable import TABLE, assert_has_the_table, state_of
from tests.checkpoint.test_low_bit import advance, build

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is")]


def opened(me, root, first_host=0):
    return spaces.Checkpoints(root, memory=root.with_name(f"host-{first_host + me.rank}"))


def loaders(me, root):
    """The first host is lost. The step comes from the others' memory, and then from the root."""
    checkpoints = opened(me, root, 1)
    yield checkpoints.restore
    assert checkpoints.restored_from == "memory" and checkpoints.persist() == 1
    yield lambda state: spaces.load(state, root / "step-1")


@pytest.mark.parametrize(
    ("kind", "before", "after"),
    [("AdamW8bit", "rows", "hsdp"), ("Adam4bit", "zero", "rows"), ("AdamW", "zero", "zero")],
)
def test_low_bit_and_zero_optimizers_resume_exactly(group, root, kind, before, after):
    def save(me):
        advance(state := build(kind, sharding=before), 2)
        checkpoints = opened(me, root)
        checkpoints.save_async(state, 1, persist=False, overlap=True)
        expected = advance(state, 2)
        checkpoints.wait()
        return expected

    def resume(me):
        for load in loaders(me, root):
            load(state := build(kind, sharding=after, seed=1))
            assert torch.equal(advance(state, 2), expected)

    expected = group(2).run(save)[0]
    group(4).run(resume)


def test_objects_that_list_their_shards_resume_on_fewer_ranks(group, root):
    def resume(me):
        # Each of the two hosts has its own columns, and replicas of the host before it.
        for load in loaders(me, root):
            load(state := state_of(TABLE * 0))
            assert_has_the_table(state)

    group(4).run(lambda me: opened(me, root).save_async(state_of(TABLE), 1, persist=False).result())
    group(2).run(resume)
