"""Loads a state that is nothing but tensors from a running space, as a pull would.

A load's own plan walks the state in Python, which takes longer than moving many small tensors. A
pull keeps its binding and its plan. The two give the same result if the state has no object, hook
or plain value, and the space has exactly what the state asks for.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from spaces.adapters import modules
from spaces.adapters.hooks import Loading
from spaces.adapters.leaves import PLAIN, is_dtensor
from spaces.adapters.load_hooks import are_plain
from spaces.checkpoint.load.plan import PARTLY_LOADED, Options
from spaces.checkpoint.state.containers import is_stateful
from spaces.checkpoint.state.tree import Tree
from spaces.group.agreement import Agreement
from spaces.group.default_group import group_of
from spaces.group.spec import GroupSpec
from spaces.pulling.pull import Pull
from spaces.pulling.report import PullReport
from spaces.pulling.target import TargetItems
from spaces.reader import Reader, bindings_of, source_of_reader
from spaces_client.readable import ANY


class PlainState:
    """A state's tensors by their keys, in `leaves`. That is None if it holds anything else."""

    def __init__(self, state: Any) -> None:
        self.modules: dict[str, modules.ModuleState] = {}
        self.leaves = _tensors_in(state, "", self.modules)


def ranks_sharing(state: PlainState, make_tree: Callable[[], Tree]) -> GroupSpec | None:
    """The default group of a load from a space."""
    if state.leaves:
        return group_of(state.leaves.values(), None)
    tree = make_tree()
    units = [unit for module in tree.modules.values() for unit in modules.contents(module).units]
    leaves = [*(entry.value for entry in tree.entries.values()), *tree.optimizers.values()]
    return group_of(leaves, modules.ModuleState({}, units, {}))


def load_as_pull(
    state: PlainState, reader: Reader, options: Options, group: Agreement | None, loading: Loading
) -> PullReport | None:
    """Returns None, having written nothing, if the load needs a plan of its own."""
    if not state.leaves:
        return None
    source, given = source_of_reader(reader), TargetItems(state.leaves, is_flat=True)
    # Unlike a pull, a load does not wait for names, so it has to know which ones exist right now.
    catalog = source.current_catalog()
    op, prefix = source.begin(), options.prefix
    pull = Pull(source, bindings_of(reader), given, prefix, options.mapping, options.cast)
    kept = pull.match_now(catalog, op)
    # A load compares overlaps before it writes, and looks at what a module has no place for.
    if kept is None or kept.binding.overlaps:
        return None
    stems = tuple(prefix + stem for stem in state.modules)
    if any(name.startswith(stems) for name in kept.unused(catalog)):
        return None
    for contents in state.modules.values():
        contents.prepare_for_writes()
    return pull.run(op, ANY, None, None, group, loading, PARTLY_LOADED)


def _tensors_in(
    node: Any, stem: str, found: dict[str, modules.ModuleState]
) -> dict[str, Any] | None:
    """A node's tensors by their keys. Its modules are added to `found`, by their stems.

    Returns None if the node holds anything but dicts, plain modules, tensors and DTensors.
    """
    if isinstance(node, nn.Module):
        visited: modules.Visited = []
        found[stem] = modules.contents(node, stem, visited, notable=True)
        if not are_plain(visited):
            return None
        items: dict[str, Any] = found[stem].leaves
    elif isinstance(node, dict) and {*map(type, node)} == {str} and not is_stateful(node):
        items = {stem + key: item for key, item in node.items()} if stem else node
    else:
        return None
    if PLAIN.issuperset(map(type, items.values())):
        return items
    leaves: dict[str, Any] = {}
    for key, item in items.items():
        is_tensor = type(item) in PLAIN or is_dtensor(item)
        inner = {key: item} if is_tensor else _tensors_in(item, f"{key}.", found)
        # Two entries with one key are an error, which the load's own plan explains.
        if inner is None or not leaves.keys().isdisjoint(inner.keys()):
            return None
        leaves.update(inner)
    return leaves
