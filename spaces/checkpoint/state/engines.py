"""What a DeepSpeed engine adds to a state: its optimizer, its scheduler and its counters.

Beside its optimizer, a model is saved as its master weights. That is what FSDP2 saves under mixed
precision, so either resumes from the other, and the rounded weights need not be saved at all.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from spaces.adapters import deepspeed, modules, schedulers
from spaces.adapters.dcp import computes_state
from spaces.adapters.deepspeed_masters import refusal
from spaces.adapters.deepspeed_optimizer import StandIn, stand_in
from spaces.adapters.leaves import Leaf, tensor_of
from spaces.adapters.load_hooks import ModuleHooks
from spaces.adapters.optimizers import optimizer_tree
from spaces.checkpoint.state.optional import IfSaved
from spaces.checkpoint.state.restoring import Entry, Loaded
from spaces.sources.paths import Path, key_of, stem_of
from spaces_core.errors import LayoutError


class Attributes:
    """Some attributes of an object, as a state."""

    def __init__(self, owner: Any, *names: str) -> None:
        self._owner, self._names = owner, names

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self._owner, name) for name in self._names}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in self._names:
            setattr(self._owner, name, state[name])


class Counters(Attributes):
    def __init__(self, engine: Any) -> None:
        super().__init__(engine, "global_steps", "global_samples", "skipped_steps")

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        # The job may now accumulate over another number of batches.
        engine = self._owner
        engine.micro_steps = engine.global_steps * engine.gradient_accumulation_steps()

    def follow_optimizer(self) -> None:
        """The optimizer knows how many steps another framework has taken."""
        engine = self._owner
        states = engine.basic_optimizer.state.values()
        steps = max((int(state.get("step", 0)) for state in states), default=0)
        counts = steps, steps * engine.train_batch_size(), 0
        self.load_state_dict(dict(zip(self._names, counts)))


def parts_beside(engine: Any) -> dict[str, Any]:
    """All of an engine's state but its module, by the keys under which it is saved."""
    deepspeed.check(engine)
    if engine.random_ltd_enabled() or engine.curriculum_learning_enabled():
        raise refusal("data efficiency (random LTD and curriculum learning)")
    if engine.basic_optimizer is None or type(engine.basic_optimizer).__name__ == "DummyOptim":
        return {}
    scaler = getattr(engine.optimizer, "torch_autocast_gradscaler", None)
    scaler = scaler or engine.torch_autocast_z0_gradscaler
    parts = {
        "optimizer": engine.optimizer,
        "scheduler": engine.lr_scheduler,
        "deepspeed": IfSaved(Counters(engine)),
        "grad_scaler": scaler and IfSaved(scaler),
    }
    return {key: part for key, part in parts.items() if part is not None}


def counts_steps(engine: Any) -> bool:
    """Whether the optimizer's state tells the step of any checkpoint, as Adam's does."""
    return "betas" in engine.basic_optimizer.defaults


def catch_up(engine: Any, path: Path, loaded: Loaded) -> None:
    """Bring the scheduler at `path` to the engine's loaded step, if nothing was saved for it."""
    if path in loaded.kept and not schedulers.needs_metrics(engine.lr_scheduler):
        schedulers.advance(engine.lr_scheduler, engine.global_steps - engine.skipped_steps)


def loss_scaler(optimizer: StandIn) -> IfSaved | None:
    """The state of an optimizer's loss scale, unless the scale is fixed."""
    zero = optimizer.masters.zero
    scaler = getattr(zero, "loss_scaler", None) or getattr(zero, "loss_scale_config", None)
    if not (getattr(scaler, "dynamic", False) or getattr(scaler, "dynamic_loss_scale", False)):
        return None
    names = "cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis"
    return IfSaved(Attributes(scaler, *names))


def key_is_taken(path: Path) -> LayoutError:
    return LayoutError(
        f"DeepSpeed's engine saves a part of its own as {key_of(path)!r}, but the state has "
        "something else there. Give that another key."
    )


def _with_masters(model: nn.Module, optimizer: StandIn) -> tuple[dict[str, Leaf], list[str]]:
    """A model's leaves with the masters in place of the trained weights, and the names of those."""
    optimizer.masters.take_new_weights()
    parts = (pair for master in optimizer.masters.checked() for pair in master.parts)
    masters = {id(deepspeed.kept_tensor(param)): part for param, part in parts}
    leaves = modules.module_leaves(model)
    trained = [name for name, leaf in leaves.items() if id(tensor_of(leaf)) in masters]
    return leaves | {name: masters[id(tensor_of(leaves[name]))] for name in trained}, trained


def put_masters(
    entries: dict[str, Entry], path: Path, model: nn.Module, optimizer: StandIn
) -> set[str]:
    """Put the masters into the entries of the module at `path`. Returns its keys, if it has any."""
    leaves, trained = _with_masters(model, optimizer)
    if not trained:
        return set()
    if any(computes_state(part, prefix, leaves) for prefix, part in modules.submodules(model)):
        raise _own_code(path)
    # A save that no load could take must fail while the job is still alive.
    refuse_editing_hooks(path, model)
    stem = stem_of(path)
    for name in trained:
        at, _, owner = entries[stem + name]
        entries[stem + name] = Entry(at, leaves[name], owner)
    return {stem + name for name in leaves}


def sharded_state(engine: Any) -> dict[str, Any]:
    """An engine's masters and moments, laid out as in a checkpoint."""
    model, optimizer = engine.module, parts_beside(engine).get("optimizer")
    own = stand_in(optimizer)
    leaves = modules.module_leaves(model) if own is None else _with_masters(model, own)[0]
    if optimizer is None:
        return {"model": leaves}
    return {"model": leaves, "optimizer": optimizer_tree(model, own or optimizer)}


def refuse_own_code(path: Path, model: nn.Module) -> None:
    """Call this before a module is saved or loaded through its own methods."""
    if deepspeed.is_in_use() and deepspeed.groups_sharing(model):
        raise _own_code(path)


def refuse_editing_hooks(path: Path, model: nn.Module) -> None:
    if deepspeed.is_in_use() and ModuleHooks(model).editors:
        refuse_own_code(path, model)


def _own_code(path: Path) -> LayoutError:
    return LayoutError(
        f"The module at {key_of(path)!r} has its own code or hooks for its state dict, which "
        "cannot see the ranges that DeepSpeed keeps of its weights. Remove that code, or use "
        "DeepSpeed's own save_checkpoint."
    )
