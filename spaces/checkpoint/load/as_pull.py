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
from spaces.adapters.plain_modules import are_plain
from spaces.binding.cache import BindingCache, KeptBinding, Naming
from spaces.checkpoint.load.plan import Options
from spaces.pulling.pull import Pull
from spaces.pulling.report import PullReport
from spaces.pulling.target import TargetItems
from spaces.sources.source import Source
from spaces_client.client import ANY

PARTLY_LOADED = "The state is partly loaded: load again before using it."


def load_as_pull(
    state: Any, source: Source, bindings: BindingCache, options: Options, loading: Loading
) -> PullReport | None:
    """Returns None, having written nothing, if the load needs a plan of its own."""
    leaves: dict[str, Any] = {}
    found: dict[str, modules.ModuleState] = {}
    if not _collect(state, "", leaves, found) or not leaves:
        return None
    op, (cast, prefix, mapping, _) = source.begin(), options
    pull = Pull(source, bindings, TargetItems(leaves), prefix, mapping, cast, op)
    pull.incomplete = PARTLY_LOADED
    catalog, known = source.catalog(op), pull.target.known
    kept = known.kept
    if kept is None or not kept.is_current(catalog):
        naming = Naming(known.spec.origins())
        binding = pull.target.bind(naming, catalog, op)
        if binding.problems or binding.missing:
            return None
        known.kept = kept = KeptBinding(binding, naming, prefix)
    # A load compares overlaps before it writes, and warns of what a module has no place for.
    stems = tuple(prefix + stem for stem in found)
    if kept.binding.overlaps or any(name.startswith(stems) for name in kept.unused(catalog)):
        return None
    for contents in found.values():
        contents.prepare_for_writes()
    return pull.run(op, ANY, None, None, None, loading)


def _collect(
    node: Any, stem: str, leaves: dict[str, Any], found: dict[str, modules.ModuleState]
) -> bool:
    """List a node's tensors by their keys, and its modules by their stems.

    Returns False if the node holds anything but dicts, plain modules, tensors and DTensors.
    """
    inner: dict[str, Any] = {}
    if isinstance(node, nn.Module):
        visited: modules.Visited = []
        found[stem] = modules.contents(node, stem, visited)
        own = found[stem].leaves
        if not are_plain(visited):
            return False
    elif isinstance(node, dict) and {*map(type, node)} == {str} and not hasattr(node, "state_dict"):
        own = {stem + key: item for key, item in node.items()} if stem else node
        if not PLAIN.issuperset(map(type, own.values())):
            inner = {key: item for key, item in own.items() if isinstance(item, (dict, nn.Module))}
            own = {key: item for key, item in own.items() if key not in inner}
    else:
        return False
    one_of_each_type = dict(zip(map(type, own.values()), own.values()))
    if not all(kind in PLAIN or is_dtensor(leaf) for kind, leaf in one_of_each_type.items()):
        return False
    count = len(leaves) + len(own)
    leaves.update(own)
    if len(leaves) < count:
        return False
    return all(_collect(item, f"{key}.", leaves, found) for key, item in inner.items())
