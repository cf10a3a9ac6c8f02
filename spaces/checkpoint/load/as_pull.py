"""Loads a state that is nothing but tensors from a running space, as a pull would.

A load's own plan walks the state in Python, which takes longer than moving many small tensors. A
pull keeps its binding and its plan. The two give the same result if the state has no object, hook
or plain value, and the space has exactly what the state asks for.
"""

from __future__ import annotations

from typing import Any

from torch import nn

from spaces.adapters import modules
from spaces.adapters.hooks import Loading
from spaces.adapters.leaves import PLAIN, is_dtensor
from spaces.adapters.load_hooks import are_plain
from spaces.binding.cache import BindingCache
from spaces.checkpoint.load.plan import Options
from spaces.checkpoint.state.containers import is_stateful
from spaces.pulling.pull import Pull
from spaces.pulling.report import PullReport
from spaces.pulling.target import TargetItems
from spaces.sources.space import SpaceSource
from spaces_client.client import ANY

PARTLY_LOADED = "The state is partly loaded: load again before using it."


def load_as_pull(
    state: Any, source: SpaceSource, bindings: BindingCache, options: Options, loading: Loading
) -> PullReport | None:
    """Returns None, having written nothing, if the load needs a plan of its own."""
    found: dict[str, modules.ModuleState] = {}
    leaves = _tensors_in(state, "", found)
    if not leaves:
        return None
    # Unlike a pull, a load does not wait for names, so it has to know which ones exist right now.
    client, directory = source.client, source.client.directory
    is_in_view = all(peer.own or client.board(peer) for peer in directory.peers)
    catalog = source.catalog(fresh=not (is_in_view and directory.is_current()))
    op, (cast, prefix, mapping, _) = source.begin(), options
    pull = Pull(source, bindings, TargetItems(leaves, is_flat=True), prefix, mapping, cast)
    kept = pull.match_now(catalog, op)
    # A load compares overlaps before it writes, and warns of what a module has no place for.
    if kept is None or kept.binding.overlaps:
        return None
    stems = tuple(prefix + stem for stem in found)
    if any(name.startswith(stems) for name in kept.unused(catalog)):
        return None
    for contents in found.values():
        contents.prepare_for_writes()
    return pull.run(op, ANY, None, None, None, loading, PARTLY_LOADED)


def _tensors_in(
    node: Any, stem: str, found: dict[str, modules.ModuleState]
) -> dict[str, Any] | None:
    """A node's tensors by their keys. Its modules are added to `found`, by their stems.

    Returns None if the node holds anything but dicts, plain modules, tensors and DTensors.
    """
    if isinstance(node, nn.Module):
        visited: modules.Visited = []
        found[stem] = modules.contents(node, stem, visited)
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
