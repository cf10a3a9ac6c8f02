"""A space's overview as the metric families of `prometheus_client`."""

from __future__ import annotations

from collections.abc import Iterator

from spaces.monitoring.overview import Overview, survey
from spaces_client.lookup import Directory

try:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
    from prometheus_client.core import Metric as Metric
    from prometheus_client.registry import Collector
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "This needs prometheus_client. Run: pip install 'tensor-spaces[prometheus]'",
        name=error.name,
    ) from None

_Family = type[CounterMetricFamily] | type[GaugeMetricFamily]
# For each metric's name: its type, the key or the field that it shows, and its help text.
_OF_RANKS: dict[str, tuple[_Family, str, str]] = {
    "version": (GaugeMetricFamily, "version", "The last version that the rank has published."),
    "old_snapshots": (GaugeMetricFamily, "old_snapshots", "The older versions that it keeps."),
    "readers": (GaugeMetricFamily, "readers", "The processes that have read in the last 10 s."),
    "pins": (GaugeMetricFamily, "pins", "The readers that have pinned its live tensors."),
    "served_bytes": (CounterMetricFamily, "bytes_served", "The bytes that readers have taken."),
    "held_updates": (CounterMetricFamily, "updates_held", "The updates that readers have delayed."),
    "held_seconds": (CounterMetricFamily, "seconds_held", "How long readers have delayed updates."),
    "broken_holds": (CounterMetricFamily, "holds_broken", "The pins that max_hold has ended."),
}
_OF_READERS: dict[str, tuple[_Family, str, str]] = {
    "version": (GaugeMetricFamily, "version", "The version of the reader's last read."),
    "lag_versions": (GaugeMetricFamily, "lag", "The newest version minus the reader's."),
    "old_run": (GaugeMetricFamily, "old_run", "1 if its version is from before a restart."),
    "report_age_seconds": (GaugeMetricFamily, "age", "The time since it last reported."),
    "reads": (CounterMetricFamily, "reads", "Its pulls, pins and other reads that succeeded."),
    "failures": (CounterMetricFamily, "failures", "Its reads that raised."),
    "retries": (CounterMetricFamily, "retries", "The transfers that it has started again."),
}
# These are counters with one more label.
_BY_LABEL = {
    "received_bytes": ("route", "bytes_by_route", "The bytes that have arrived on each route."),
    "seconds": ("phase", "seconds", "Its time moving, waiting, computing and elsewhere."),
}


class DirectoryCollector(Collector):
    """Asks the ranks at each scrape, and keeps nothing in between."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory

    def describe(self) -> Iterator[Metric]:
        """Without this, a registry would ask the ranks as soon as the collector is registered."""
        return _families(Overview("", "", {}, {}))

    def collect(self) -> Iterator[Metric]:
        return _families(survey(self._directory))


def _families(overview: Overview) -> Iterator[Metric]:
    space, ranks, readers = overview.space, overview.ranks, overview.readers
    up = GaugeMetricFamily("spaces_rank_up", "1 if the rank answers.", labels=["space", "rank"])
    for rank, numbers in ranks.items():
        up.add_metric([space, str(rank)], "error" not in numbers)
    yield up
    for name, (kind, key, text) in _OF_RANKS.items():
        family = kind(f"spaces_rank_{name}", text, labels=["space", "rank"])
        for rank, numbers in ranks.items():
            if key in numbers:
                family.add_metric([space, str(rank)], numbers[key])
        yield family
    for name, (kind, key, text) in _OF_READERS.items():
        family = kind(f"spaces_reader_{name}", text, labels=["space", "reader"])
        for reader, status in readers.items():
            if (value := getattr(status, key)) is not None:
                family.add_metric([space, reader], value)
        yield family
    for name, (label, key, text) in _BY_LABEL.items():
        family = CounterMetricFamily(
            f"spaces_reader_{name}", text, labels=["space", "reader", label]
        )
        for reader, status in readers.items():
            for which, value in getattr(status, key).items():
                family.add_metric([space, reader, which], value)
        yield family
