"""`load`: fills a state from a checkpoint of any format, or from a running space.

What only a space needs is imported on demand, as that takes longer than many loads of files.
"""

from __future__ import annotations

import copy
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Literal

import spaces
from spaces.adapters.hooks import Loading
from spaces.adapters.shards import is_instance
from spaces.binding.mapping import NameMap, resolve
from spaces.binding.quantized import as_wanted
from spaces.checkpoint.load.naming import Contents
from spaces.checkpoint.load.plan import PARTLY_LOADED, LoadPlan, Options
from spaces.checkpoint.readers import is_reader
from spaces.checkpoint.state.tree import Tree
from spaces.group.spec import GroupSpec
from spaces.sources.checkpoint import CheckpointSource
from spaces.sources.opening import open_once
from spaces.sources.pickles.trust import Trust
from spaces.sources.source import Source
from spaces.sources.stored.opening import despite_saves
from spaces.storage.base import Location
from spaces.storage.locations import locate
from spaces_client.plan.views import View
from spaces_client.readable import Meter
from spaces_core.arguments import expect
from spaces_core.errors import ArgumentError, SpacesError
from spaces_core.manifest import TensorInfo
from spaces_core.threads.collector import without_collector
from spaces_core.threads.interrupts import with_cleanup

if TYPE_CHECKING:
    from spaces.group.agreement import Agreement


@dataclass(frozen=True)
class LoadReport:
    """What a load did in this process."""

    # The source's keys under the prefix that were not loaded.
    unused: list[str]
    # The state's keys that keep what they had, because the source has nothing for them.
    missing: list[str]
    bytes_read: int
    seconds: float


def load(
    state: Any,
    path: str | os.PathLike[str] | spaces.Reader | spaces.OpenCheckpoint | None = None,
    *,
    cast: bool = False,
    prefix: str = "",
    mapping: NameMap | None = None,
    allow_missing: bool = False,
    strict: bool = True,
    group: GroupSpec | Literal[False] | None = None,
    source: str | os.PathLike[str] | spaces.Reader | spaces.OpenCheckpoint | None = None,
    trust: bool = False,
) -> LoadReport:
    """Fill a state in place from a checkpoint or from a running space.

    Each process that wants the state calls this. It reads its own part under any layout, and from
    files it waits for no other process. The ranks that share a sharded state all load it from a
    `Reader` together. When the call returns, the state no longer depends on the source.

    Args:
        state: A tree like the one that `save` takes. An optimizer may be fresh. An empty dict, or
            an object with `load_state_dict`, takes all that was saved under its key.
        path: A DCP checkpoint, a Hugging Face folder, a file of safetensors or `torch.save`, the
            result of `open_checkpoint`, or a `Reader`. It may be passed as `source` instead.
        cast: Whether to convert dtypes as `Tensor.to` does.
        prefix: Each key of the state comes from this text plus the key.
        mapping: A dict or a function. It gives a key of the state a saved key in full, a view, the
            result of `apply`, or None to leave it as it is. Views must come from `path` itself.
        allow_missing: Whether keys that the source lacks may keep what they have.
        strict: Whether to raise if a module, a list, an object or an optimizer has no place for
            keys that were saved under it. A pipeline stage may lack the other stages' keys. With
            `mapping` or `allow_missing`, such keys give only a warning.
        group: For a `Reader`, as in `pull`: all of its members get the same version, or all raise.
            By default it is the ranks that share a sharded state. False loads alone.
        trust: Whether the checkpoint may run code. Without it, a saved value may hold only plain
            data, NumPy values, torch's safe globals, and classes that `state` already uses.

    A missing key, another shape or dtype, different values for tied tensors, or a class that needs
    `trust` raise an error before anything is changed.
    """
    started = time.perf_counter()
    if (source is None) == (path is None):
        raise ArgumentError("Pass the state, and then one source to load it from.")
    expect(prefix, str, "prefix")
    expect(trust, bool, "trust")
    given = path if source is None else source
    options = Options(cast, prefix, mapping, allow_missing, strict=strict)
    tree = cache(partial(Tree, state))

    def load_from(
        where: Location | Source, loading: Loading, agreement: Agreement | None = None
    ) -> LoadReport:
        plan = fill(tree(), where, options, loading, agreement, trust=trust)
        plan.finish()
        return report(plan.saved.unused(), plan.missing, plan.bytes_read)

    def report(unused: list[str], missing: list[str], nbytes: int) -> LoadReport:
        return LoadReport(unused, missing, nbytes, time.perf_counter() - started)

    if not is_reader(given):
        if group not in (None, False):
            raise ArgumentError("`group` is for a load from a Reader. Each rank reads files alone.")
        with Loading() as loading:
            return load_from(_files_of(given), loading)

    from spaces.checkpoint.load.as_pull import PlainState, load_as_pull, ranks_sharing
    from spaces.group.agreement import in_group
    from spaces.reader import loading_from, source_of_reader

    reader, plain = given, PlainState(state)

    def run(agreement: Agreement | None = None) -> LoadReport:
        with loading_from(reader) as loading:
            pulled = load_as_pull(plain, reader, options, agreement, loading)
            if pulled is None:
                return load_from(source_of_reader(reader), loading, agreement)
            return report(pulled.unused, [], sum(pulled.bytes_by_route.values()))

    if group is None:
        group = ranks_sharing(plain, tree)
    return in_group(None if group is False else group, run)


def _files_of(given: Any) -> Location | Source:
    if not is_instance(given, "spaces.pulling.saved", "OpenCheckpoint"):
        return locate(given)
    from spaces.pulling.saved import source_of_checkpoint

    return source_of_checkpoint(given)


def fill(
    tree: Tree,
    where: Location | Source,
    options: Options,
    loading: Loading,
    group: Agreement | None = None,
    *,
    trust: bool = False,
) -> LoadPlan:
    """Load the tensors. The plan's `finish` does the rest.

    An error that leaves the state partly loaded says so, and has the first error as its cause.
    """
    meter = Meter()

    def fill_from(source: Source) -> LoadPlan:
        if isinstance(source, CheckpointSource):
            # Other calls may be reading the same open checkpoint, and get none of this trust.
            source = copy.copy(source)
            source.trust = Trust(trust, partial(_own_values, tree))
        return _fill_from(source, tree, options, meter, loading, group)

    try:
        if isinstance(where, Source):
            return fill_from(where)
        return despite_saves(where, lambda: _while_open(where, fill_from))
    except SpacesError as error:
        if not meter.attempts:
            raise
        explained = type(error)(f"{error} {PARTLY_LOADED}")
        if isinstance(error, OSError) and isinstance(explained, OSError):
            explained.errno = error.errno
        raise explained from error


def _own_values(tree: Tree) -> Iterator[object]:
    """All that a save of this state could pickle."""
    yield from (entry.value for entry in tree.entries.values())
    for _, node, _ in tree.branches.values():
        if isinstance(node, (Mapping, list, tuple)) and type(node) not in (dict, list, tuple):
            yield node
    for optimizer in tree.optimizers.values():
        yield from (*optimizer.param_groups, *optimizer.state.values())


def _while_open(path: Location, work: Callable[[Source], LoadPlan]) -> LoadPlan:
    opened: list[CheckpointSource] = []

    def run() -> LoadPlan:
        opened.append(open_once(path))
        return work(opened[0])

    return with_cleanup(run, lambda: opened[0].close() if opened else None)


def _fill_from(
    source: Source,
    tree: Tree,
    options: Options,
    meter: Meter,
    loading: Loading,
    group: Agreement | None,
) -> LoadPlan:
    is_fixed = isinstance(source, CheckpointSource)
    bytes_before = source.bytes_read if isinstance(source, CheckpointSource) else 0
    items = {key: entry.value for key, entry in tree.entries.items()}
    mapped = resolve(options.mapping, items, source)
    source = as_wanted(source, items, options.prefix, mapped.origins)
    contents = Contents(source)
    layout = contents.catalog.layout
    make_plan = partial(LoadPlan, contents, tree, options, mapped)
    plan, op = without_collector(make_plan) if is_fixed else make_plan(), source.begin()
    op.check_cancelled = None if group is None else group.check
    # What a plan has read from a space may be of an older version than the tensors will be. Such a
    # plan only serves to find out which names to pin.
    plans_again = contents.has_read and not is_fixed

    def fill_pinned(pin: Source) -> LoadPlan:
        contents.source = pin
        final = plan
        if plans_again:
            # The pinned version may have more names, as when an optimizer has made its first step.
            # A rank that was silent would only hold up the pin if it were asked again.
            now = contents.catalog if contents.catalog.silent_ranks() else pin.catalog()
            listed = contents if now.layout == layout else Contents(pin)
            final = LoadPlan(listed, tree, options, mapped)
        op.progressed()
        final.fill(pin, op, meter, loading)
        return final

    def pin_all(infos: list[TensorInfo]) -> LoadPlan:
        views = list(map(View.whole, infos))
        while True:
            final = source.run_pinned(fill_pinned, views, op, group=group)
            if group is None or group.finish(op):
                return final
            op.set_back()

    if plans_again or group is not None or plan.binding.overlaps or plan.binding.computed:
        plan = source.with_infos(sorted(plan.saved.used), op, pin_all)
    else:
        plan.fill(None, op, meter, loading)
    plan.bytes_read = meter.bytes_by_route.total()
    if isinstance(source, CheckpointSource):
        plan.bytes_read = source.bytes_read - bytes_before
    return plan
