"""`restore` drops no saved key of a module, unless it is told to."""

import pytest
import torch
from torch import nn

import spaces

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def layers(numbers, value=None):
    model = nn.ModuleDict({str(number): nn.Linear(2, 2) for number in numbers})
    for name, layer in model.items():
        for param in layer.parameters():
            nn.init.constant_(param, int(name) if value is None else value)
    return model


class Wrapper:
    def __init__(self, model):
        self.state_dict, self.load_state_dict = model.state_dict, model.load_state_dict


FORMS = [lambda model: model, nn.Module.state_dict, Wrapper]


def restored(root, form, numbers, **options):
    model = layers(numbers, -1)
    assert spaces.Checkpoints(root).restore({"model": form(model)}, **options) == 1
    return [layer.weight[0, 0].item() for layer in model.values()]


@pytest.mark.parametrize("form", FORMS)
def test_four_layers_do_not_fit_into_two(tmp_path, form):
    spaces.Checkpoints(tmp_path).save({"model": layers(range(4)), "other": layers([0])}, 1)
    with pytest.raises(spaces.LayoutError, match="'model.2.weight'.*strict=False"):
        restored(tmp_path, form, [0, 1])
    assert restored(tmp_path, form, [0, 1], strict=False) == [0, 1]
    assert restored(tmp_path, form, range(4)) == [0, 1, 2, 3]


@pytest.mark.parametrize("form", FORMS)
def test_pipeline_stages_only_have_to_take_every_key_between_them(group, tmp_path, form):
    def run(me):
        spaces.Checkpoints(tmp_path).save({"model": layers([[0, 1], [2, 3]][me.rank])}, 1)
        with pytest.raises(spaces.LayoutError, match="'model.3.weight', 'model.3.bias'"):
            restored(tmp_path, form, [[0], [1, 2]][me.rank])
        return restored(tmp_path, form, [[0], [1, 2, 3]][me.rank])

    assert group(2).run(run) == [[0], [1, 2, 3]]


def test_a_rank_that_lacks_the_module_does_not_take_its_keys(group, tmp_path):
    def run(me):
        checkpoints = spaces.Checkpoints(tmp_path)
        checkpoints.save({f"stage{me.rank}": layers([0, 1]), "x": torch.ones(1)}, 1)
        with pytest.raises(spaces.LayoutError, match="holds 'stage1.1.weight', 'stage1.1.bias',"):
            checkpoints.restore({f"stage{me.rank}": layers([0, 1][: 2 - me.rank])})

    group(2).run(run)
