"""No way of reading a checkpoint runs its code, and an ordinary resume needs no flag."""

import argparse
import collections
import os
import pathlib

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim import lr_scheduler

import spaces
from tests.cli.conftest import Shell
from tests.sources.pickles import values
from tests.sources.pickles.test_unpickler import Call
from tests.sources.pickles.values import Phase, same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

SAVERS = {"ours": spaces.save, "stock": lambda state, path: dcp.save(state, checkpoint_id=path)}
NAMED = r"'payload' in .* 'posix\.mkdir'.*trust=True"


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_code_runs_only_with_trust_and_a_refusal_changes_nothing(tmp_path, save):
    made, path = tmp_path / "made", tmp_path / "saved"
    payload = Call(os.mkdir, str(made))
    save({"x": torch.ones(2), "step": 7, "payload": payload}, path)
    with spaces.open_checkpoint(path) as saved:
        # The state's own value is no reason to call the function that it pickles as.
        for own in (None, payload):
            state = {"x": torch.zeros(2), "step": 0, "payload": own}
            for source in (path, saved):
                with pytest.raises(spaces.CheckpointError, match=NAMED):
                    spaces.load(state, source)
            assert not state["x"].any() and state["step"] == 0
        with pytest.raises(spaces.ArgumentError, match="trust"):
            spaces.load({}, path, trust="no")
        spaces.load(state := {"x": torch.zeros(2), "step": 0}, path)
        assert state["step"] == 7 and not made.exists()
        spaces.load({}, saved, trust=True)
        made.rmdir()
        with pytest.raises(spaces.CheckpointError, match=NAMED):
            saved.pull(target := {"x": torch.zeros(2), "payload": None})
        assert not target["x"].any() and not made.exists()


@pytest.mark.slow
def test_no_command_runs_code(lab, tmp_path):
    made, path, shell = tmp_path / "made", tmp_path / "saved", Shell(lab.process())
    spaces.save({"x": torch.ones(2), "payload": Call(os.mkdir, str(made))}, path)
    assert "'posix.mkdir'" in shell("get", path, "payload").failure()
    for arguments in (["ls"], ["verify"], ["diff", path]):
        assert shell(*arguments, path).status == 0
    assert not made.exists()


def test_restore_raises_and_does_not_go_back_to_an_older_step(tmp_path):
    checkpoints = spaces.Checkpoints(tmp_path)
    checkpoints.save({"x": torch.ones(2), "phase": None}, 1)
    checkpoints.save({"x": torch.ones(2), "phase": Phase.DECAY}, 2)
    state = {"x": torch.zeros(2), "phase": None}
    with pytest.raises(spaces.CheckpointError, match=r"values\.Phase'.*trust=True"):
        spaces.Checkpoints(tmp_path).restore(state)
    assert not state["x"].any()
    assert spaces.Checkpoints(tmp_path, trust=True).restore(state) == 2
    assert state["phase"] is Phase.DECAY


def test_the_values_of_other_ranks_are_checked_too(group, tmp_path):
    def save(me):
        value = Phase.DECAY if me.rank else 0
        spaces.save({"own": spaces.PerRank(value)}, tmp_path)

    group(2).run(save)
    own = spaces.PerRank(0, resize=lambda saved, *_: saved)
    with pytest.raises(spaces.CheckpointError, match=r"rank_1_of_2.*values\.Phase'"):
        spaces.load({"own": own}, tmp_path)
    own.value = Phase.WARMUP
    spaces.load({"own": own}, tmp_path)
    assert own.value == [0, Phase.DECAY]


class Progress:
    def __init__(self):
        self.best, self.phase, self.losses = None, Phase.WARMUP, collections.deque(maxlen=3)
        self.seen = collections.defaultdict(collections.Counter)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def training_state(steps):
    torch.manual_seed(0)
    model, progress = nn.Linear(2, 2), Progress()
    optimizer = torch.optim.AdamW([{"params": model.parameters(), "at": values.Position(steps, 0)}])
    stages = [lr_scheduler.LinearLR(optimizer), lr_scheduler.MultiStepLR(optimizer, [1, 3])]
    schedule = lr_scheduler.SequentialLR(optimizer, stages, [1])
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer)
    for step in range(steps):
        model(torch.ones(2)).sum().backward()
        for stepper in (optimizer, schedule):
            stepper.step()
        plateau.step(np.float32(step))
        progress.best, progress.phase = (np.float64(0.5), pathlib.Path("best")), Phase.DECAY
        progress.losses.append(torch.tensor(1.0))
        progress.seen["web"]["tokens"] += np.int64(8)
    return {
        "model": model,
        "optimizer": optimizer,
        "schedule": schedule,
        "plateau": plateau,
        "progress": progress,
        "random": spaces.RandomState(),
        "own": values.of_own_classes(steps),
        "arguments": argparse.Namespace(steps=steps, out=pathlib.Path("out")),
        "shuffle": spaces.PerRank(np.random.default_rng(steps)),
    }


def test_an_ordinary_training_state_resumes_without_trust(tmp_path):
    spaces.Checkpoints(tmp_path).save(saved := training_state(1), 1)
    assert spaces.Checkpoints(tmp_path).restore(state := training_state(0)) == 1
    assert state["optimizer"].param_groups[0]["at"] == values.Position(1, 0)
    assert state["shuffle"].value.random() == saved["shuffle"].value.random()
    assert state["arguments"] == saved["arguments"] and same(state["own"], saved["own"])
    for key in ("schedule", "plateau", "progress"):
        assert state[key].state_dict() == saved[key].state_dict()


def test_an_empty_state_loads(tmp_path):
    spaces.save({}, tmp_path)
    spaces.load(state := {}, tmp_path)
    assert state == {}
