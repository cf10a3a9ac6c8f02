"""`load` refuses to drop saved state, unless the target is a deliberate part of what was saved."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import spaces
from spaces_core import faults
from tests.adapters.models import grid
from tests.checkpoint.test_loading import Loader
from tests.checkpoint.test_options import fresh, moment, trained
from tests.checkpoint.test_strict import Wrapper

pytestmark = pytest.mark.filterwarnings("ignore:.* also holds")


def net(numbers=range(4), ends=("embed", "head"), value=0.0, bias=True):
    layers = nn.ModuleDict({str(number): nn.Linear(2, 2, bias) for number in numbers})
    model = nn.Module()
    model.layers = layers
    for name in ends:
        model.add_module(name, nn.Linear(2, 2))
    for param in model.parameters():
        nn.init.constant_(param, value)
    return model


def values(model):
    return {value for param in model.parameters() for value in param.flatten().tolist()}


@pytest.mark.parametrize("form", [lambda model: model, nn.Module.state_dict])
@pytest.mark.parametrize("change", [{"numbers": [0, 1]}, {"bias": False}, {"ends": ["embed"]}])
def test_a_model_that_has_lost_weights_is_refused_unchanged(tmp_path, form, change):
    spaces.save({"model": net(value=1.0), "step": 1}, tmp_path)
    state = {"model": form(model := net(**change))}
    with pytest.raises(spaces.LayoutError, match="no place.*not changed.*strict=False"):
        spaces.load(state, tmp_path)
    assert values(model) == {0}
    assert len(spaces.load(state, tmp_path, strict=False).unused) > 1
    assert values(model) == {1}


@pytest.mark.parametrize("placeholder", [None, nn.Identity()])
def test_a_module_that_was_taken_out_is_left_by_choice(tmp_path, placeholder):
    spaces.save(net(value=1.0), tmp_path)
    model = net([0, 1])
    model.head = placeholder
    spaces.load(model, tmp_path)
    assert values(model) == {1}


def test_a_model_alone_loads_from_among_other_state(space, tmp_path):
    model, optimizer = trained("a").values()
    space.register_module(model)
    views = space.register_optimizer(model, optimizer)
    spaces.save(model.state_dict() | {"optim": dict(views), "step": 3}, tmp_path)
    for source in (space, tmp_path):
        spaces.load(new := fresh("a")["model"], source)
        assert values(new) == values(model)


def test_stages_load_under_a_new_split_but_replicas_lose_nothing(ranks, tmp_path):
    def run(me):
        own = [([0], ["embed"]), ([1], []), ([2], []), ([3], ["head"])][me.rank]
        for form in (lambda model: model, Wrapper):
            spaces.load({"model": form(stage := net(*own))}, tmp_path)
            assert values(stage) == {1}
        spaces.load({"model": fully_shard(net(*own), mesh=grid("pp", "dp")["dp"])}, tmp_path)
        headless = net(ends=["embed"])
        for model in (
            net(*own, bias=False),
            net([0, 1]),
            nn.parallel.DistributedDataParallel(headless),
            fully_shard(net(ends=["embed"]), mesh=grid("replicate", "shard")),
        ):
            with pytest.raises(spaces.LayoutError, match="no place"):
                spaces.load({"model": model}, tmp_path)

    spaces.save({"model": net(value=1.0)}, tmp_path)
    ranks.run(run)


def test_an_object_may_not_refuse_what_it_saved(tmp_path):
    class Picky(Loader):
        def load_state_dict(self, state):
            (self.state["epoch"],) = state.values()

    spaces.save({"data": Loader({"epoch": 2, "offset": 7})}, tmp_path)
    for options in ({}, {"allow_missing": True}):
        with pytest.raises(spaces.LayoutError, match="'data' refused 'data.offset'"):
            spaces.load({"data": Picky({"epoch": 0})}, tmp_path, **options)


def test_a_rank_that_was_never_heard_from_may_hold_any_objects_state(lab):
    def publish(me):
        me.state = trained("a")
        me.space.register_module(me.state["model"], "model.")
        me.space.register_optimizer(*me.state.values())
        me.space.register_state_dict({"data": {f"offset{me.rank}": 5}})
        return me.space.address, me.space.token

    job = lab.job(2)
    access = job.run(publish)[0]
    job[1].kill()
    reader = lab.keep(spaces.connect(*access, timeout=0.5))
    for extra in ({}, {"optim": None, "data": Loader({"offset0": 0})}):
        state = {key: item for key, item in (fresh("a") | extra).items() if item is not None}
        before = state["model"]["a"].weight.clone()
        with pytest.raises(spaces.PeerUnavailableError, match="Rank 1"):
            spaces.load(state, reader)
        assert torch.equal(state["model"]["a"].weight, before)
    spaces.load(state := {"model": fresh("a")["model"], "data": {"offset0": 0}}, reader)
    assert state["data"] == {"offset0": 5}


@pytest.mark.slow
def test_a_hugging_face_folder_may_hold_extras_but_no_lost_layers(tmp_path):
    from safetensors.torch import load_file, save_file
    from transformers import LlamaConfig, LlamaForCausalLM

    def llama(layers=2, **options):
        sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 8}
        config = LlamaConfig(num_hidden_layers=layers, num_attention_heads=2, **sizes, **options)
        return LlamaForCausalLM(config)

    (saved := llama(attention_bias=True)).save_pretrained(tmp_path)
    unnormed = llama(attention_bias=True)
    del unnormed.model.layers[1].input_layernorm
    for model in (llama(1, attention_bias=True), llama(), unnormed):
        # The base model has other keys than the folder, and lacks the head on purpose.
        for target in (model, model.model):
            with pytest.raises(spaces.LayoutError, match="no place"):
                spaces.load(target, tmp_path)
    extras = ("model.layers.2.draft.weight", "model.layers.0.mlp.old_buffer")
    file = tmp_path / "model.safetensors"
    save_file(load_file(file) | {key: torch.ones(1) for key in extras}, file)
    for model in (llama(attention_bias=True), llama(attention_bias=True).model):
        spaces.load(model, tmp_path)
        assert torch.equal(
            model.base_model.layers[1].mlp.up_proj.weight, saved.model.layers[1].mlp.up_proj.weight
        )


def test_state_that_appears_during_a_load_is_not_left_out(lab):
    def publish(me):
        me.state = fresh("a")
        me.space.register_module(me.state["model"], "model.")
        me.space.register_optimizer(*me.state.values())
        return me.space.address, me.space.token

    def step(me):
        if not me.state["optim"].state:
            me.state["model"]["a"].weight.sum().backward()
            me.state["optim"].step()

    (trainer,) = lab.job(1)
    reader = lab.keep(spaces.connect(*trainer.run(publish)))
    # The first match of the state with the source comes between the listing and the pin.
    with faults.inject("pull.bind", lambda *_: trainer.run(step)):
        spaces.load(state := fresh("a"), reader)
    assert moment(state, "a").all()
