"""Fills a state dict or a module from a space or a checkpoint, as one batch at one version."""

from __future__ import annotations

import time
from contextlib import suppress
from functools import partial

from spaces.adapters.hooks import Loading
from spaces.binding.binding import raise_if_any
from spaces.binding.cache import BindingCache, KeptBinding, Naming
from spaces.binding.mapping import Inputs, NameMap
from spaces.group.agreement import Agreement
from spaces.pulling.report import PullReport
from spaces.pulling.target import PullTarget, TargetItems
from spaces.sources.catalog import Catalog, CheckpointCatalog
from spaces.sources.source import Source
from spaces.sources.space import SpacePin, SpaceSource
from spaces_client.client import WAITING, Meter, Outcome, Progress, VersionConstraint
from spaces_core.errors import ArgumentError, LayoutError, PeerUnavailableError, SpacesError
from spaces_core.limits import STALL_SECONDS
from spaces_core.manifest import TensorInfo
from spaces_core.threads.interrupts import with_cleanup
from spaces_core.threads.operation import Operation

# The version that was read, and the source's names that were not.
_Pulled = tuple[Outcome, list[str]]


class Pull:
    """One call of `pull`. Make it on the caller's thread, and `run` it once on any thread."""

    def __init__(
        self,
        source: Source,
        bindings: BindingCache,
        given: TargetItems,
        prefix: str,
        mapping: NameMap | None,
        cast: bool,
        op: Operation | None = None,
    ) -> None:
        self._started = time.perf_counter()
        self._target = PullTarget(source, bindings, given, prefix, mapping, cast, op)
        self._source, self._bindings = self._target.source, bindings

    def match_now(self, catalog: Catalog, op: Operation) -> KeptBinding | None:
        """The binding with which `run` will start, or None if the target does not fit as it is.

        It waits for no name, tries no conversion and writes nothing.
        """
        known = self._target.known
        if known.kept is None or not known.kept.is_current(catalog):
            naming = Naming(known.spec.origins())
            binding = self._target.bind(naming, catalog, op)
            if binding.problems or binding.missing:
                return None
            known.kept = KeptBinding(binding, naming, known.spec.prefix)
        return known.kept

    def run(
        self,
        op: Operation,
        wanted: VersionConstraint,
        earlier: PullReport | None,
        progress: Progress | None,
        group: Agreement | None,
        loading: Loading,
        incomplete: str = "The target is incomplete: pull again before using it.",
    ) -> PullReport:
        """`earlier` is the report of the pull whose version the target holds now, if any.

        An error ends with `incomplete` once any byte of the target may have changed.
        """
        if progress is not None and not callable(progress):
            raise ArgumentError(f"`progress` must be a function of two numbers, not {progress!r}.")
        self._holds = None if earlier is None else Outcome(earlier.version, earlier.run_id)
        self._op, self._wanted, self._group, self._incomplete = op, wanted, group, incomplete
        activity = self._source.client.activity if isinstance(self._source, SpaceSource) else None
        self._meter = Meter(progress, lambda: loading.begin(self._target.pointers), activity)
        if activity is None or isinstance(self._source, SpacePin):
            # A pin counts as one read, whatever is pulled in its block.
            return self._pull()

        def run() -> PullReport:
            activity.enter(self, WAITING)
            try:
                report = self._pull()
            except Exception as error:
                activity.leave(self, error)
                raise
            activity.leave(self, (report.version, report.run_id))
            return report

        return with_cleanup(run, lambda: activity.leave(self))

    def _pull(self) -> PullReport:
        op, wanted, group, meter = self._op, self._wanted, self._group, self._meter
        op.check_cancelled = None if group is None else group.check
        if group is not None:
            # In a group, an empty target is that of a rank which has nothing to fill.
            self._target.empty_dicts.pop("", None)
        outcome, unused = self._fill(self._source.catalog(op, fresh=False))
        if group is None and not meter.bytes_by_route and outcome.version > wanted.least:
            # No holder was asked, so nothing newer than the earlier report is known.
            outcome = outcome._replace(version=outcome.version - 1)
        seconds = time.perf_counter() - self._started
        return PullReport(
            outcome.version,
            dict(meter.bytes_by_route),
            seconds,
            unused,
            outcome.run_id,
            waited=max(0.0, seconds - meter.busy_seconds),
            attempts=meter.attempts,
            wire_bytes=meter.wire_bytes,
        )

    def _fill(self, catalog: Catalog) -> _Pulled:
        fetch = self._list_and_fetch if self._target.empty_dicts else self._bind_and_fetch
        try:
            while True:
                pulled = fetch(catalog)
                self._meter.finish()
                if self._group is None or self._group.finish(self._op):
                    self._target.fill_empty_dicts(catalog)
                    return pulled
                self._meter.start_over()
                self._op.set_back()
        except SpacesError as error:
            if self._meter.attempts:
                error.args = (f"{error} {self._incomplete}",)
            raise

    def _list_and_fetch(self, catalog: Catalog) -> _Pulled:
        """Fill a target that has empty dicts.

        The version that is read may be newer than the listing, and have more names or other shapes.
        Then the target is filled again.
        """
        target, op = self._target, self._op
        stems = tuple(target.known.spec.prefix + stem for stem in target.empty_dicts)

        def fetch(infos: list[TensorInfo]) -> _Pulled:
            if infos:
                target.add_items(infos, op)
                # The new tensors do not hold the version of an earlier pull, so no delta applies.
                self._holds = None
            return self._bind_and_fetch(catalog)

        names = self._names_under(stems, catalog)
        while True:
            outcome, unused = self._source.with_infos(names, op, fetch)
            late = {name for name in unused if name.startswith(stems)}.difference(names)
            if not late or not op.remaining():
                return outcome, unused
            names += sorted(late)
            op.set_back()

    def _names_under(self, stems: tuple[str, ...], catalog: Catalog) -> list[str]:
        """Ask the ranks for their names. Only a target that is empty altogether waits for one."""
        source, op, prefix = self._source, self._op, self._target.known.spec.prefix

        def names() -> list[str]:
            # A name whose holder is silent makes the pull fail, and is not left out unnoticed.
            known = dict.fromkeys([*catalog.names(prefix), *catalog.known_names(prefix)])
            return [name for name in known if name.startswith(stems)]

        if "" in self._target.empty_dicts:
            catalog.await_names(lambda: [] if names() else [stems[0] + "*"], op)
            source.catalog(op).check_no_name_is_hidden(stems[0])
            return names()
        if isinstance(source, SpaceSource) and not source.client.directory.is_current():
            # A dict may be empty for good, so a silent rank must not use up the pull's time.
            try:
                surveyed = source.catalog(source.begin(min(STALL_SECONDS, op.remaining() / 2)))
            except PeerUnavailableError:
                # No rank has answered. The read itself finds out whether their memory is readable.
                pass
            else:
                advice = "If an empty dict should stay empty, leave it out of the target."
                for stem in stems:
                    surveyed.check_no_name_is_hidden(stem, advice)
        # The dicts stayed empty in the last pull, and `unused` will tell if that has changed.
        return [] if self._target.known.kept else names()

    def _bind_and_fetch(self, catalog: Catalog) -> _Pulled:
        kept, pulled = self._target.known.kept, None
        if kept is not None and kept.is_current(catalog):
            # The shapes that it was made for may be stale, which the long way below finds out.
            with suppress(LayoutError):
                pulled = self._fetch(kept, catalog)
        while pulled is None:
            naming = self._target.await_naming(catalog, self._op)
            bind = partial(self._bind, naming, catalog)
            pulled = self._source.with_infos(self._described(naming, catalog), self._op, bind)
        return pulled

    def _described(self, naming: Naming, catalog: Catalog) -> list[str]:
        """The names whose holders have to agree on a shape and a dtype before the match."""
        tied = {name for tie in self._target.known.local.ties for name in tie}
        names: list[str] = []
        for name, origin in naming.origins.items():
            if isinstance(origin, Inputs):
                names += (one for one in origin.origins if isinstance(one, str))
            elif isinstance(origin, str) and (name not in tied or catalog.find(origin)):
                names.append(origin)
        return names

    def _bind(self, naming: Naming, catalog: Catalog, _: object) -> _Pulled | None:
        """Returns None if a name has gone since the wait for it."""
        binding = self._target.bind(naming, catalog, self._op)
        raise_if_any(binding.problems, f"The target does not fit {self._source}")
        if binding.missing:
            return None
        return self._fetch(KeptBinding(binding, naming, self._target.known.spec.prefix), catalog)

    def _fetch(self, kept: KeptBinding, catalog: Catalog) -> _Pulled | None:
        """Returns None if the read brought news that calls for another binding."""
        source, op, meter, target = self._source, self._op, self._meter, self._target
        binding, transfer, tensors = kept.binding, kept.transfer, target.pointers.tensors
        binding.warn_of_lost_fractions()
        if binding.values and isinstance(catalog, CheckpointCatalog):
            # A checkpoint may refuse a value, and has to do so before the target is changed.
            source.read_values([view.parts[0].info.name for view in binding.values.values()])
        batch = transfer.batch(tensors)
        batch.is_pull, batch.holds = True, self._holds
        if self._group is None and not binding.inputs:
            meter.start_over()
            outcome = source.fill(batch, op, self._wanted, meter)
        else:
            # The version is chosen first, as it must serve other processes or several batches.
            read = partial(transfer.read_pinned, batch, tensors, target.functions, op, meter)
            pin = source.run_pinned(read, binding.inputs, op, self._wanted, self._group, batch)
            outcome = Outcome(pin.version, pin.run_id)
        if binding.tied or kept.naming.absent:
            catalog.catch_up(op)
            if kept.skipped_a_source(catalog):
                return None
        for name, data in transfer.finish(batch, tensors).items():
            container, key = target.places[name]
            container[key] = source.decode(binding.values[name].parts[0].info.name, data)
        target.write_initial_values(kept.naming)
        target.known.kept = kept
        self._bindings.keep(target.known)
        return outcome, kept.unused(catalog)
