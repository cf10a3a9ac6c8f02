"""A collector for the registries of `prometheus_client`."""

from __future__ import annotations

from collections.abc import Iterator

from spaces.monitoring.prometheus import DirectoryCollector, Metric
from spaces.reader import Reader, client_of_reader
from spaces_core.arguments import expect

__all__ = ["SpacesCollector"]


class SpacesCollector(DirectoryCollector):
    """Offers the metrics of all the ranks and readers of a space to Prometheus.

    Register it in one process only: one rank with its `Spaces`, or any process with a reader from
    `connect`. Each scrape asks the ranks anew. After `space` has closed, it gives no metrics.
    """

    def __init__(self, space: Reader) -> None:
        expect(space, Reader, "space")
        self._client = client_of_reader(space)
        super().__init__(self._client.directory)

    def collect(self) -> Iterator[Metric]:
        lifetime = self._client.lifetime
        return iter(()) if lifetime.closed or lifetime.inherited else super().collect()
