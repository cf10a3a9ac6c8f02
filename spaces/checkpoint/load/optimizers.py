"""Plans the load of an optimizer, in whichever of the usual forms and places it was saved.

`save` and `get_optimizer_state_dict` name the parameters, and `Optimizer.state_dict` numbers them.
A flattened state dict repeats a group's settings for each parameter. The stages of a pipeline have
an optimizer each, under keys that differ by a number.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from spaces.adapters import zero
from spaces.adapters.leaves import localize
from spaces.adapters.modules import module_leaves
from spaces.adapters.optimizers import (
    Restoration,
    SavedShape,
    by_owner,
    names_by_group,
    settings_of,
)
from spaces.binding.conversions import WRAPPERS
from spaces.checkpoint.load.entries import Requests
from spaces.checkpoint.load.groups import SchedulerOrder, check_algorithm
from spaces.checkpoint.load.naming import KeyMatch
from spaces.checkpoint.state.tree import Tree
from spaces.checkpoint.state.values import identify
from spaces.sources.paths import Path, key_of, nest, stem_of
from spaces_core.errors import LayoutError
from spaces_core.wording import list_ranks

_MEMBERS = ("params", "param_names")


class OptimizerPlan:
    """Making one asks for the optimizer's state. `restoration` is None if there is none to load."""

    def __init__(self, tree: Tree, path: Path, requests: Requests) -> None:
        self._tree, self._path, self._requests = tree, path, requests
        self._saved, self._key = requests.saved, key_of(path)
        self._model = tree.model_of(path)
        # What the keys of the model's parameters begin with.
        self._stem = next((stem_of(at) for at, m in tree.modules.items() if m is self._model), "")
        self.restoration: Restoration | None = None
        # The saved state of trainable parameters that the model has and no optimizer has.
        self.left_out: list[str] = []
        # The schedulers' lists in the order that the groups have now, by their keys.
        self.scheduler_values: dict[str, Any] = {}
        try:
            self._plan()
        except LayoutError as error:
            requests.refuse(self._key or "optimizer", error)

    def _plan(self) -> None:
        saved, requests, key = self._saved, self._requests, self._key
        stem = stem_of(self._path)
        optimizer = self._tree.optimizers[self._path]
        own = names_by_group(self._model, optimizer)
        found = SavedOptimizer(saved, key, own, self._saved_as)
        if not found.is_found:
            requests.missing.append(f"{stem}param_groups")
            return
        kept = {name for group in own for name in group if self._stem + name in saved.unmapped}
        missing = [name for name in found.missing() if name not in kept]
        if missing:
            # DeepSpeed takes the frozen parameters out of an optimizer's groups.
            leaves = module_leaves(self._model)
            kept.update(n for n in missing if not getattr(leaves[n], "requires_grad", True))
            missing = [name for name in missing if name not in kept]
        if requests.allow_missing:
            kept.update(missing)
        found.regroup(kept)
        plain = {name: at for name, at in found.keys.items() if at in saved.values}
        kinds = {n: self._kind_of(n, at) for n, at in found.keys.items() if n not in plain}
        values = dict(zip(plain, saved.read_values(list(plain.values()))))
        restoration = Restoration(self._model, optimizer, kinds | values, kept, found.nest)
        requests.missing += (f"{stem}state.{name}" for name in missing)
        self._check_shares()
        for index, (group, settings) in enumerate(
            zip(settings_of(optimizer), restoration.settings)
        ):
            if settings:
                unsaved = check_algorithm(optimizer, group, settings)
                requests.missing += (f"{stem}param_groups.{index}.{name}" for name in unsaved)
        if found.unused:
            untrained = {f"{stem}state.{name}" for name in self._untrained()}
            self.left_out = [at for at in found.unused if at.rpartition(".")[0] in untrained]
        order = SchedulerOrder(found.numbers, found.count, restoration.settings)
        for path in self._tree.schedulers_of(self._path):
            self._reorder_scheduler(path, order)
        for name, leaf in restoration.leaves.items():
            requests.fill(f"{stem}{name}", leaf, found.keys[name])
        saved.used.update(str(saved.origins[found.keys[name]]) for name in restoration.elsewhere)
        self.restoration = restoration

    def _check_shares(self) -> None:
        """A ZeRO rank that has not published yet would seem to have parameters with no state."""
        shares = self._saved.under(stem_of(self._path) + zero.SHARES)
        self._saved.used.update(str(self._saved.origins[key]) for key in shares)
        absent = zero.absent_ranks([key.rpartition(".")[2] for key in shares])
        if absent:
            raise LayoutError(
                f"It is a ZeroRedundancyOptimizer's, and the share of {list_ranks(absent)} is not "
                "there. Every rank must register it before it is loaded or saved."
            )

    def _untrained(self) -> list[str]:
        """A frozen parameter needs no state, and one that the model lacks is reported by itself."""
        held = {
            id(param)
            for optimizer in self._tree.optimizers.values()
            for group in optimizer.param_groups
            for param in group["params"]
        }
        leaves = module_leaves(self._model).items()
        return [n for n, p in leaves if getattr(p, "requires_grad", False) and id(p) not in held]

    def _saved_as(self, name: str) -> str:
        """A parameter's name in the saved optimizer. Its state follows it through the mapping."""
        mapped = self._saved.mapped.origins.get(self._stem + name)
        if mapped is not None and not isinstance(mapped, str):
            raise LayoutError(
                f"The mapping gives its parameter {name!r} a view or an apply, which the "
                "optimizer's state cannot follow. Leave the optimizer out of this load."
            )
        start = self._saved.prefix + self._stem
        is_renamed = mapped in self._saved.contents and str(mapped).startswith(start)
        return str(mapped)[len(start) :] if is_renamed else name

    def _kind_of(self, name: str, saved_key: str) -> SavedShape:
        """State that had its parameter's dtype is cast along with the parameter."""
        kind = self._saved.tensors[saved_key]
        param = self._stem + name.removeprefix("state.").rpartition(".")[0]
        entry, was = self._tree.entries.get(param), self._saved.tensors.get(param)
        if self._requests.cast and entry and was and kind.shape and was.dtype is kind.dtype:
            return kind._replace(dtype=localize(entry.value, repr(param)).dtype)
        return kind

    def _reorder_scheduler(self, path: Path, order: SchedulerOrder) -> None:
        entries, stem = self._tree.entries, stem_of(path)
        keys = [key for key in self._saved.under(key_of(path)) if key.startswith(stem)]
        fresh = {key.removeprefix(stem): entries[key].value for key in keys if key in entries}
        saved = {key.removeprefix(stem): self._requests.values.get(key) for key in keys}
        try:
            for key, items in order.reorder(fresh, saved).items():
                self.scheduler_values[stem + key] = items
        except LayoutError as error:
            self._requests.refuse(key_of(path), error)


class _SavedGroup(NamedTuple):
    # The names that the group's parameters have now.
    names: list[str]
    # The saved key of each setting.
    settings: dict[str, str]
    # The group's position, if it was saved in a list under the optimizer's own key.
    number: int | None = None


class SavedOptimizer:
    """The saved state of one optimizer, which the state has under `key`.

    `own` has the parameters' names in each of the optimizer's groups, and `saved_as` gives a
    parameter's name at the time of the save. After `regroup`, `keys` has the saved key for each key
    that `Restoration` takes.
    """

    def __init__(
        self,
        saved: KeyMatch,
        key: str,
        own: Sequence[Sequence[str]],
        saved_as: Callable[[str], str],
    ) -> None:
        self._saved, self._own = saved, own
        self._sources = {name: saved_as(name) for group in own for name in group}
        self._names = {source: name for name, source in self._sources.items()}
        self._groups, self.keys = self._read(key)
        # How many groups were saved in a list. It is 0 if any of ours was found in another way.
        self.count = sum(group.number is not None for group in self._groups)
        # After `regroup`, the saved position of each of the optimizer's groups.
        self.numbers: list[int | None] = []
        # What was saved under the key for parameters that the optimizer does not have.
        self.unused = sorted(set(saved.under(_stem(key) + "state")).difference(self.keys.values()))
        if set(self._names.values()).intersection(self.missing()):
            self._add_stages(key)
        self._share()
        self.is_found = bool(self._groups or self.keys or self.unused)

    def missing(self) -> list[str]:
        known = {name for group in self._groups for name in group.names}
        return [name for name in self._sources if name not in known]

    def _share(self) -> None:
        """A mapping may give several parameters one source."""
        for name, source in self._sources.items():
            first = self._names[source]
            if first != name:
                for entry, key in by_owner(self.keys, "state.", {first}).get(first, {}).items():
                    self.keys[f"state.{name}.{entry}"] = key
                for group in self._groups:
                    if first in group.names:
                        group.names.append(name)

    def regroup(self, not_needed: Collection[str]) -> None:
        """Give each of the optimizer's groups the settings that its parameters were saved with."""
        missing = set(self.missing()).difference(not_needed)
        if missing:
            raise LayoutError(
                f"The saved optimizer has no 'param_groups' entry for {sorted(missing)[:8]}. Give "
                "the optimizer the parameters that it had when it was saved."
            )
        empty = (group for group in self._groups if not group.names and group.number is not None)
        for index, names in enumerate(map(set, self._own)):
            found = [group for group in self._groups if not names.isdisjoint(group.names)]
            found = [group for group in found if names <= set(group.names)][:1] or found
            if len(found) > 1:
                self._check_alike(index, found)
            source = next(iter(found) if names else empty, None)
            self.numbers.append(None if source is None else source.number)
            if source is not None:
                self.keys |= {f"param_groups.{index}.{n}": k for n, k in source.settings.items()}
                if source.number is None:
                    self.count = 0

    def nest(self, name: str, flat: dict[str, Any]) -> dict[str, Any]:
        """A parameter's state with the dicts and lists that it was saved in."""

        def path_of(entry: str) -> Path:
            path = self._saved.paths[self.keys[f"state.{name}.{entry}"]]
            ends = (path[at:] for at in range(len(path)) if key_of(path[at:]) == entry)
            return next(ends, tuple(int(s) if s.isdecimal() else s for s in entry.split(".")))

        nested: dict[str, Any] = nest((path_of(entry), value) for entry, value in flat.items())
        return nested

    def _check_alike(self, index: int, groups: list[_SavedGroup]) -> None:
        saved, keys = self._saved, [key for group in groups for key in group.settings.values()]
        plain = [key for key in keys if key in saved.values]
        values: dict[str, Any] = dict(zip(plain, saved.read_values(plain)))
        values |= {k: saved.read_tensor(k) for k in keys if k in saved.tensors}
        for name in sorted({name for group in groups for name in group.settings}):
            found = {identify(name, values.get(group.settings.get(name, ""))) for group in groups}
            if len(found) > 1:
                raise LayoutError(
                    f"The parameters of the optimizer's group {index} were saved in several "
                    f"'param_groups', which differ in {name!r}. Group them as they were, which "
                    "under FSDP1 needs use_orig_params=True."
                )

    def _read(self, key: str) -> tuple[list[_SavedGroup], dict[str, str]]:
        """One saved optimizer's groups, and the state that it has for our parameters."""
        saved, stem = self._saved, _stem(key)
        keys = saved.under(stem + "state") + saved.under(stem + "param_groups")
        flat = {k.removeprefix(stem): k for k in keys if k in saved}
        numbers = [k.split(".")[1] for k in flat if re.fullmatch(r"param_groups\.\d+\.params", k)]
        names = dict(self._names)
        if numbers:
            groups = []
            for number, entries in by_owner(flat, "param_groups.", set(numbers)).items():
                lists = [entries.pop(name) for name in _MEMBERS if name in entries]
                members, *labels = saved.read_values(lists)
                names |= self._aliases(members, labels[0] if labels else None, int(number))
                own_names = [names.get(str(one), str(one)) for one in members]
                groups.append(_SavedGroup(own_names, entries, int(number)))
        else:
            settings = by_owner(flat, "param_groups.", set(names)).items()
            groups = [_SavedGroup([names[name]], entries) for name, entries in settings]
        state = {
            f"state.{names[name]}.{entry}": found
            for name, entries in by_owner(flat, "state.", set(names)).items()
            for entry, found in entries.items()
        }
        return groups, state

    def _aliases(self, members: list[Any], labels: list[str] | None, index: int) -> dict[str, str]:
        """Our names for a saved group's members, where those are numbers or have wrappers."""
        if not any(isinstance(member, int) for member in members):
            labels = members
        elif labels is None or not {WRAPPERS.sub("", n) for n in labels} & self._names.keys():
            if [len(group) for group in self._own[index : index + 1]] != [len(members)]:
                raise LayoutError(
                    f"The saved optimizer numbers its parameters, and its group {index} has "
                    f"{len(members)}. Give this one the same groups, in the same order."
                )
            return dict(zip(map(str, members), self._own[index]))
        found = (self._names.get(n) or self._names.get(WRAPPERS.sub("", n)) for n in labels)
        return {str(member): name for member, name in zip(members, found) if name}

    def _add_stages(self, key: str) -> None:
        """Take the parameters that are missing, if just one other stage's optimizer has each."""
        # A name that several saved models have could be another model's parameter.
        ends = Counter(
            ".".join(steps[at:])
            for steps in (saved.split(".") for saved in self._saved.tensors)
            for at in range(len(steps))
        )
        missing = {name for name in self.missing() if ends[self._sources[name]] < 2}
        stages = list(self._stages(key))
        claims = [{name for group in groups for name in group.names} for groups, _ in stages]
        for (groups, state), names in zip(stages, claims):
            taken = {n for n in names & missing if sum(n in claim for claim in claims) == 1}
            self._groups += (
                _SavedGroup([n for n in g.names if n in taken], g.settings) for g in groups
            )
            for name, entries in by_owner(state, "state.", taken).items():
                self.keys |= {f"state.{name}.{entry}": found for entry, found in entries.items()}

    def _stages(self, key: str) -> Iterator[tuple[list[_SavedGroup], dict[str, str]]]:
        """The optimizers whose keys differ from this one only by a number."""
        saved = self._saved
        others = {k.partition(".param_groups.")[0] for k in saved.values if ".param_groups." in k}
        for other in sorted(others - {key}):
            if _without_numbers(other) != _without_numbers(key):
                continue
            lists = [k for k in saved.under(f"{other}.param_groups") if k.endswith(".params")]
            # Numbers mean nothing outside the optimizer that gave them.
            if not any(isinstance(one, int) for one in chain(*saved.read_values(lists))):
                yield self._read(other)


def _without_numbers(key: str) -> str:
    return re.sub(r"[._-]?(?:stage|rank|pp)?[._-]?\d+", "", key)


def _stem(key: str) -> str:
    """The key is empty if the state is the optimizer itself."""
    return f"{key}." if key else ""
