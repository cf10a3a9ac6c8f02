"""Finds an optimizer's saved state, in whichever of the usual forms and places it was saved.

`save` and `get_optimizer_state_dict` name the parameters, and `Optimizer.state_dict` numbers them.
A flattened state dict repeats a group's settings for each parameter. The stages of a pipeline have
an optimizer each, under keys that differ by a number.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from spaces.adapters.optimizers import by_owner
from spaces.binding.conversions import WRAPPERS
from spaces.checkpoint.load.naming import KeyMatch
from spaces.checkpoint.state.values import identify
from spaces.sources.paths import Path, key_of, nest
from spaces_core.errors import LayoutError

_MEMBERS = ("params", "param_names")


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
        self._saved, self._own, self._under = saved, own, saved.under
        self._sources = {name: saved_as(name) for group in own for name in group}
        self._names = {source: name for name, source in self._sources.items()}
        self._groups, self.keys = self._read(key)
        # How many groups were saved in a list. It is 0 if any of ours was found in another way.
        self.count = sum(group.number is not None for group in self._groups)
        # After `regroup`, the saved position of each of the optimizer's groups.
        self.numbers: list[int | None] = []
        # What was saved under the key for parameters that the optimizer does not have.
        self.unused = sorted(set(saved.under(f"{key}.state")).difference(self.keys.values()))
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
        saved, stem = self._saved, f"{key}."
        keys = self._under(stem + "state") + self._under(stem + "param_groups")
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
        others = {
            k.partition(".param_groups.")[0] for k in self._saved.values if ".param_groups." in k
        }
        for other in sorted(others - {key}):
            lists = [k for k in self._under(f"{other}.param_groups") if k.endswith(".params")]
            if _without_numbers(other) == _without_numbers(key) and not any(
                isinstance(member, int)
                for members in self._saved.read_values(lists)
                for member in members
            ):
                yield self._read(other)


def _without_numbers(key: str) -> str:
    return re.sub(r"[._-]?(?:stage|rank|pp)?[._-]?\d+", "", key)
