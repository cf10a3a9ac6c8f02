"""The steps of a load: check all of a state against its source, fill the tensors, do the rest."""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

from spaces.adapters import deepspeed
from spaces.adapters.deepspeed_optimizer import StandIn
from spaces.adapters.hooks import Loading
from spaces.adapters.leaves import is_leaf, tensor_of
from spaces.adapters.load_hooks import run_optimizer_hooks
from spaces.adapters.modules import contents as module_contents
from spaces.adapters.optimizers import Restoration
from spaces.binding.conversions import write_initial_values
from spaces.binding.mapping import Mapped, NameMap
from spaces.binding.transfer import Transfer, compare_overlaps
from spaces.checkpoint.load.entries import EntryPlanner, Requests, resize_per_rank
from spaces.checkpoint.load.fitting import ContainerFit, fit, is_stage, unsaved
from spaces.checkpoint.load.modules import HookedModules, ModelChanges
from spaces.checkpoint.load.naming import Contents, KeyMatch
from spaces.checkpoint.load.optimizers import OptimizerPlan
from spaces.checkpoint.load.unplaced import lost_keys
from spaces.checkpoint.state import engines, staleness
from spaces.checkpoint.state.restoring import Loaded
from spaces.checkpoint.state.tree import Tree
from spaces.sources.paths import Path, key_of, stem_of
from spaces.sources.source import Source
from spaces_client.readable import Meter
from spaces_core.errors import LayoutError
from spaces_core.faults import fault_point
from spaces_core.threads.operation import Operation
from spaces_core.wording import abbreviate, warn

# Each rank calls the first function. All get what the second function makes of the results.
Agree = Callable[[Callable[[], Any], Callable[[list[Any]], Any]], Any]

PARTLY_LOADED = "The state is partly loaded: load again before using it."


class Options(NamedTuple):
    cast: bool = False
    prefix: str = ""
    mapping: NameMap | None = None
    allow_missing: bool = False
    # Whether to refuse saved keys that a module, a list, an object or an optimizer has lost.
    strict: bool = False


class LoadPlan:
    """Making one checks the state against the source, and changes nothing."""

    def __init__(self, contents: Contents, tree: Tree, options: Options, mapped: Mapped) -> None:
        self._tree, self._functions = tree, mapped.computed
        self.saved = saved = KeyMatch(contents, tree, options.prefix, mapped)
        self._models = ModelChanges(tree, saved)
        cast = options.cast or _has_other_precision(tree, saved)
        requests, found = Requests(saved, cast, options.allow_missing), fit(tree, saved)
        added = [key for keys in found.added.values() for key in keys.values()]
        # The source's names for which a module or a list has no place.
        self._left_out = [str(saved.origins[key]) for key in found.left_out if key in saved]
        # The source's names that an object is given although its fresh state lacks them.
        self._new_keys = [str(saved.origins[key]) for key in added if key in saved]
        # The saved state of parameters that are still trainable, but that no optimizer has.
        self._untrained: list[str] = []
        # The keys without a place that the load warns of, since they may be another stage's.
        self._doubtful: list[str] = []
        modules = [path for path in tree.filled_modules if not found.drops((*path, ""))]
        for path in modules:
            engines.refuse_editing_hooks(path, tree.modules[path])
        self._hooked = HookedModules(tree, modules)
        self._entries = EntryPlanner(tree, requests, self._hooked, self._models)
        entries = {key: entry for key, entry in tree.entries.items() if not found.drops(entry.path)}
        requests.fetch([*(key for key, e in entries.items() if not is_leaf(e.value)), *added])
        resized, kept = resize_per_rank(tree, requests)
        self._loaded = Loaded(
            {key: self._entries.add(key, entry) for key, entry in entries.items()},
            {path: requests.new(key_of(path)) for path in found.replaced},
            found.lengths,
            {
                path: {inside: requests.new(key) for inside, key in keys.items()}
                for path, keys in found.added.items()
            },
            found.kept,
            resized,
        )
        self._restorations: dict[Path, Restoration] = {}
        for path in (path for path in tree.optimizers if not found.drops(path)):
            optimizer = OptimizerPlan(tree, path, requests)
            self._untrained += optimizer.left_out
            self._loaded.values.update(optimizer.scheduler_values)
            if optimizer.restoration is not None:
                self._restorations[path] = optimizer.restoration
        self.binding, self._tensors = requests.bind()
        # The state's keys that keep what they have.
        self.missing = requests.missing + kept
        self.bytes_read = 0
        self._check_nothing_is_hidden()
        self.missing += map(key_of, unsaved(tree, saved))
        if options.strict:
            self._check_nothing_is_lost(found, options)

    def _check_nothing_is_hidden(self) -> None:
        """Refuse to leave out names that a rank may hold, just because that rank is silent."""
        tree, saved, catalog = self._tree, self.saved, self.saved.contents.catalog
        if not catalog.silent_ranks(saved.prefix):
            return
        # Only the source knows which keys these places have.
        places = [*tree.optimizers, *(at for at, _, is_open in tree.branches.values() if is_open)]
        places += (e.path for k, e in tree.entries.items() if not (is_leaf(e.value) or k in saved))
        for path in [()] if self.missing else places:
            catalog.check_no_name_is_hidden(saved.prefix + stem_of(path))

    def _check_nothing_is_lost(self, found: ContainerFit, options: Options) -> None:
        """Refuse saved keys without a place, unless the state is a part of what was saved."""
        tree, saved = self._tree, self.saved
        # Whether an object refuses the keys that it is given shows only once it is loaded.
        required: set[str] = set()
        for path, added in found.added.items():
            keys = list(added.values())
            if not is_stage(tree, saved, tree.branches[path], keys):
                required.update(lost_keys(tree, saved, path, keys))
        self._loaded = self._loaded._replace(required=required)
        suspicious = {
            path: [key for key in keys if key in saved] for path, keys in found.suspicious.items()
        }
        self._doubtful = [*self._untrained, *chain(*suspicious.values())]
        if options.allow_missing or options.mapping is not None:
            # The caller has said that the state is not the saved one.
            return
        lost = [key for at, keys in suspicious.items() for key in lost_keys(tree, saved, at, keys)]
        if lost or self._untrained:
            raise LayoutError(
                f"{saved.contents} holds {abbreviate(list(map(repr, lost + self._untrained)))}, "
                "for which the state has no place. The state was not changed. Build it as it was "
                "saved. If it is a pipeline stage, or leaves those keys out on purpose, pass "
                "strict=False."
            )

    def fill(self, pin: Source | None, op: Operation, meter: Meter, loading: Loading) -> None:
        """Fill the tensors. It needs a pin if the binding has overlaps or computed entries."""
        tree = self._tree
        try:
            agreeing = compare_overlaps(self.binding, self._tensors, pin) if pin else []
        except LayoutError as error:
            raise LayoutError(
                f"{error} To untie a transformers model, build it with tie_word_embeddings=False."
            ) from None
        fault_point("load.fill")
        leaves = (entry.value for entry in tree.entries.values() if is_leaf(entry.value))
        loading.begin([*tree.modules.values(), *tree.optimizers.values(), *leaves])
        for module in tree.modules.values():
            module_contents(module).prepare_for_writes()
        transfer = Transfer(self.binding, agreeing)
        batch = transfer.batch(self._tensors)
        if pin is None:
            self.saved.contents.source.fill(batch, op, meter=meter)
        else:
            transfer.read_pinned(batch, self._tensors, self._functions, op, meter, pin)
        transfer.finish(batch, self._tensors)

    def doubts(self) -> tuple[list[str], list[str]]:
        """The source's names that have no place on this rank, and those that may have none."""
        return self._left_out + self._untrained, self._new_keys

    def check_all_taken(self, all_doubts: list[list[str]], agree: Agree) -> None:
        """Find what was saved for a module and is taken by no rank, which one rank cannot tell.

        Every rank calls this before `finish`, with the `unions` of all ranks' `doubts`. All ranks
        raise, or none does.
        """
        (all_left_out, all_new), new = all_doubts, self._new_keys
        doubtful = {*all_left_out, *all_new}
        if not doubtful:
            return
        # A rank that passes a new key to an object cannot know yet whether the object takes it.
        used = doubtful & self.saved.used
        placed, passed_on = agree(lambda: (sorted(used.difference(new)), new), unions)
        taken = {*placed, *passed_on}
        lost = [repr(key) for key in all_left_out if key not in taken]
        if lost:
            raise LayoutError(
                f"{self.saved.contents} holds {abbreviate(lost)}, for which no rank's state has a "
                "place. The state is partly loaded. Build the model as it was saved, or pass "
                "strict=False to go on without those keys."
            )
        self._loaded = self._loaded._replace(required=set(new).difference(placed))

    def finish(self) -> None:
        """Hand objects and optimizers their state, and run the load hooks."""
        tree = self._tree
        self._entries.grow_empty_tensors()
        for path, keys in self.saved.initial.items():
            leaves = {key.removeprefix(stem_of(path)): tree.entries[key].value for key in keys}
            write_initial_values(tree.modules[path], leaves)
        for restoration in self._restorations.values():
            restoration.finish()
        for optimizer in tree.optimizers.values():
            if isinstance(optimizer, StandIn):
                optimizer.masters.give_to_weights()
        tree.restore(self._loaded)
        self._models.apply()
        self._hooked.run()
        for module in tree.modules.values():
            deepspeed.take_new_weights(module)
        for path in self._restorations:
            run_optimizer_hooks(tree.optimizers[path])
            staleness.note_loaded(tree.model_of(path), tree.optimizers[path])
        for restore in tree.restore_last:
            restore(self._loaded)
        self._entries.check_numbers_apart()
        if self._doubtful:
            warn(
                f"{self.saved.contents} also holds {abbreviate(list(map(repr, self._doubtful)))},"
                " for which the state has no place, so that was not loaded. Unless it is another "
                "pipeline stage's, build the state as it was saved."
            )
        self.binding.warn_of_lost_fractions()


def _has_other_precision(tree: Tree, saved: KeyMatch) -> bool:
    """DeepSpeed converts a model to the dtypes of its config, so a load into it does the same."""
    keys = tree.mixed_precision & saved.tensors.keys() & tree.entries.keys()
    pairs = {(tensor_of(tree.entries[key].value).dtype, saved.tensors[key].dtype) for key in keys}
    differing = [dtype for pair in pairs if pair[0] != pair[1] for dtype in pair]
    return bool(differing) and all(dtype.is_floating_point for dtype in differing)


def unions(said: list[Any]) -> list[list[str]]:
    """Join the first lists of all ranks, and their second lists, with each key once."""
    return [list(dict.fromkeys(key for keys in column for key in keys)) for column in zip(*said)]
