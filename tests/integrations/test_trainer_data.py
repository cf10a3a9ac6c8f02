"""Where in its data a resumed Trainer goes on. The oracle is a stock Trainer that never stops."""

import pytest
import torch

import spaces
from tests.integrations.trainers import DATA, assert_same, run

pytestmark = pytest.mark.slow


class Stream(torch.utils.data.IterableDataset):
    """Each epoch has its own order, and ends in a short third step."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(DATA[self.epoch : self.epoch + 10])


@pytest.mark.parametrize(("strategy", "stops"), [("steps", (3, 4, 5)), ("epoch", (3, 6))])
def test_a_stream_resumes_in_a_later_epoch(one, tmp_path, strategy, stops):
    same = {"model": {"dropout": 0.3}, "own": {"train_dataset": Stream()}}
    whole = run(one, tmp_path / "stock", stock=True, save_strategy="no", **same)
    same |= {"save_strategy": strategy}
    for stop in stops:
        run(one, tmp_path, resume=stop != stops[0], stop=stop, **same)
    assert_same(run(one, tmp_path, resume=True, **same), whole, first=stops[-1])


def test_a_finished_run_that_is_started_again_takes_no_step(one, tmp_path):
    same = {"max_steps": 2, "lr_scheduler_type": "constant"}
    finished = run(one, tmp_path, **same)
    assert_same(run(one, tmp_path, resume="auto", **same), finished, first=2)
    assert spaces.Checkpoints(tmp_path).steps() == [1, 2]


def test_another_order_of_the_data_is_refused(one, tmp_path):
    whole = run(one, tmp_path / "stock", stock=True, save_strategy="no", max_steps=3)
    run(one, tmp_path, stop=1, max_steps=3)
    other = {"resume": True, "max_steps": 3, "seed": 1}
    with pytest.raises(spaces.SettingError, match="data_seed=42"):
        run(one, tmp_path, **other)
    assert_same(run(one, tmp_path, data_seed=42, **other), whole, first=1)
