"""`PerRank`, `RandomState` and generators: a resumed rank goes on where it stopped."""

import random

import numpy as np
import pytest
import torch

import spaces

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Loader:
    def __init__(self, seen):
        self.seen = seen

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def state_of(number, resize=None):
    loader = spaces.PerRank(Loader(torch.arange(number + 1)), resize=resize)
    return {"loader": loader, "in": [spaces.PerRank(number, resize=resize)], "step": number > 9}


def loaded(me, path, resize=None):
    report = spaces.load(state := state_of(10, resize), path)
    found = len(state["loader"].value.seen) - 1, state["in"][0].value, state["step"]
    return *found, report.missing, len(report.unused)


def test_each_rank_gets_its_own_back_and_another_size_needs_resize(group, tmp_path):
    group(2).run(lambda me: spaces.save(state_of(me.rank), tmp_path))
    assert group(2).run(loaded, tmp_path) == [(rank, rank, False, [], 0) for rank in (0, 1)]
    with pytest.raises(spaces.LayoutError, match="'loader' was saved by each of 2 ranks.*resize"):
        spaces.load(state := state_of(10), tmp_path)
    assert state["step"] is True
    assert group(3).run(loaded, tmp_path, "keep") == [(10, 10, False, ["loader", "in.0"], 4)] * 3


def test_a_function_makes_each_new_ranks_value_from_all_saved_ones(group, tmp_path):
    def deal(saved, rank, world_size):
        seen = torch.cat([one["loader"]["seen"] for one in saved])[rank::world_size]
        return {"loader": {"seen": seen}, "epochs": [one["epochs"] for one in saved]}

    def save(me):
        own = {"loader": Loader(torch.arange(3) + 10 * me.rank), "epochs": me.rank}
        spaces.Checkpoints(tmp_path).save({"data": spaces.PerRank(own)}, 1)

    def restore(me):
        own = {"loader": (loader := Loader(None)), "epochs": None}
        spaces.Checkpoints(tmp_path).restore({"data": spaces.PerRank(own, resize=deal)})
        return loader.seen.tolist(), own["epochs"]

    group(2).run(save)
    assert restore(None) == ([0, 1, 2, 10, 11, 12], [0, 1])
    assert [seen for seen, _ in group(3).run(restore)] == [[0, 10], [1, 11], [2, 12]]


def test_a_bad_resize_is_refused():
    with pytest.raises(spaces.ArgumentError, match="`resize` is 'first'"):
        spaces.PerRank(0, resize="first")


GENERATORS = {
    "torch": (lambda s: torch.Generator().manual_seed(s), lambda g: torch.rand(1, generator=g)),
    "python": (random.Random, lambda g: g.gauss(0, 1)),
    "numpy": (np.random.default_rng, lambda g: g.random()),
    "numpy legacy": (np.random.RandomState, lambda g: g.randn()),
    "numpy bits": (np.random.Philox, lambda g: g.random_raw()),
}


@pytest.mark.parametrize("kind", GENERATORS)
@pytest.mark.parametrize(
    "place", [lambda g: g, lambda g: [1, g], lambda g: ({"a": g},), spaces.PerRank, Loader]
)
def test_a_generator_is_restored_in_place(tmp_path, kind, place):
    make, draw = GENERATORS[kind]
    draw(old := make(1))
    saving = spaces.save_async({"g": place(old)}, tmp_path)
    expected = [draw(old), draw(old)]
    saving.result()
    spaces.load({"g": place(new := make(2))}, tmp_path)
    assert [draw(new), draw(new)] == expected


def test_a_generator_of_another_kind_is_refused(tmp_path):
    spaces.save({"g": np.random.default_rng(0)}, tmp_path)
    with pytest.raises(spaces.LayoutError, match="saved as a NumPy Generator with PCG64, here a r"):
        spaces.load({"g": random.Random()}, tmp_path)


def seed_all(seed):
    for seed_one in (torch.manual_seed, random.seed, np.random.seed):
        seed_one(seed)


def draw_all():
    return torch.rand(()).item(), random.gauss(0, 1), np.random.randn()


def save_random(me, root, by_rank):
    """One state serves both saves, as in a training loop."""
    seed_all(me.rank * by_rank)
    state, checkpoints = {"rng": spaces.RandomState()}, spaces.Checkpoints(root)
    for step in (1, 2):
        draw_all()
        checkpoints.save(state, step)
    return draw_all()


def restore_random(me, root, by_rank):
    seed_all(me.rank * by_rank)
    first = draw_all()
    spaces.Checkpoints(root).restore({"rng": spaces.RandomState()})
    drawn = draw_all()
    assert set(first).isdisjoint(drawn)
    return drawn


def test_what_draws_numbers_while_it_is_loaded_does_not_move_the_stream(tmp_path):
    class Shuffling(Loader):
        def load_state_dict(self, state):
            draw_all()

    spaces.save(state := {"rng": spaces.RandomState(), "loader": Shuffling(0)}, tmp_path)
    expected = draw_all()
    spaces.load(state, tmp_path)
    assert draw_all() == expected


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("by_rank", [False, True])
def test_the_global_generators_resume_at_any_world_size(group, tmp_path, size, by_rank):
    expected = group(size).run(save_random, tmp_path, by_rank)
    assert group(size).run(restore_random, tmp_path, by_rank) == expected
    assert group(1).run(restore_random, tmp_path, by_rank) == expected[:1]
    grown = group(3).run(restore_random, tmp_path, by_rank)
    assert grown[:size] == expected
    assert [len(set(draws)) for draws in zip(*grown)] == [3 if by_rank else 1] * 3
