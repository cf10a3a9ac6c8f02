"""`load`: fills a state from a checkpoint of any format, or from a running space."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass
from typing import Any

import torch

from spaces.adapters.hooks import Loading
from spaces.checkpoint.load.naming import KeyMap
from spaces.checkpoint.load.plan import LoadPlan, Options
from spaces.checkpoint.state.tree import Tree
from spaces.reader import Reader, client_of_reader, loading_from
from spaces.sources.base import CheckpointReader
from spaces.sources.live import LiveSource
from spaces.sources.opening import despite_saves, open_once
from spaces.storage.base import Location
from spaces.storage.locations import locate
from spaces_client.read import targets
from spaces_core.arguments import expect
from spaces_core.errors import ArgumentError, SpacesError
from spaces_core.threads.interrupts import with_cleanup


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
    path: str | os.PathLike[str] | Reader | None = None,
    *,
    cast: bool = False,
    prefix: str = "",
    mapping: KeyMap | None = None,
    allow_missing: bool = False,
    source: str | os.PathLike[str] | Reader | None = None,
) -> LoadReport:
    """Fill a tree like the one that `save` takes, in place.

    `path`, which may also be passed as `source`, is a DCP checkpoint, a Hugging Face folder, a
    safetensors file, or an open `Reader`. Each key comes from `prefix` plus itself, unless
    `mapping`, a dict or a function, gives it a saved key in full, or None to skip it.

    Each process reads its own part, under any layout, and waits for no other. An optimizer may be
    fresh. An empty dict, or an object with `load_state_dict`, takes all that was saved under its
    key. Another shape, another dtype unless `cast`, a missing key unless `allow_missing`, or
    different values for tied tensors raise before anything is changed. Plain values are unpickled,
    so load only checkpoints that you trust.
    """
    started = time.perf_counter()
    if (source is None) == (path is None):
        raise ArgumentError("Pass the state, and then one source to load it from.")
    expect(prefix, str, "prefix")
    given = path if source is None else source
    where = given if isinstance(given, Reader) else locate(given)
    with loading_from(given if isinstance(given, Reader) else None) as loading:
        plan = fill(Tree(state), where, Options(cast, prefix, mapping, allow_missing), loading)
        plan.finish()
    saved, seconds = plan.saved, time.perf_counter() - started
    return LoadReport(saved.unused(), plan.missing, saved.source.bytes_read, seconds)


def fill(tree: Tree, where: Location | Reader, options: Options, loading: Loading) -> LoadPlan:
    """Load the tensors. The plan's `finish` does the rest."""
    written: list[torch.Tensor] = []

    def filled(plan: LoadPlan) -> LoadPlan:
        plan.fill(written, loading)
        return plan

    def from_files(path: Location) -> LoadPlan:
        opened: list[CheckpointReader] = []

        def read() -> LoadPlan:
            opened.append(open_once(path))
            return filled(LoadPlan(opened[0], tree, options))

        return with_cleanup(read, lambda: opened[0].close() if opened else None)

    try:
        if isinstance(where, Location):
            return despite_saves(where, lambda: from_files(where))
        live = LiveSource(client_of_reader(where))
        # Planning reads plain values, so a first plan only finds out which names to hold.
        with live.pinned(LoadPlan(live, tree, options).saved.used):
            return filled(LoadPlan(live, tree, options))
    except SpacesError as error:
        if written:
            error.args = (f"{error} The state is partly loaded: load again before using it.",)
        raise
    finally:
        targets.mark_written(written)
