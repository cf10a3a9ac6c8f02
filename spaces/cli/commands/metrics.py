"""`spaces metrics`: serves a space's metrics to Prometheus, from outside the job."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import Annotated

import typer

from spaces.cli import options
from spaces.cli.output import Terminated, say
from spaces_core.errors import SettingError
from spaces_core.net.network import join_address


@options.with_connect_options
def metrics(
    connection: options.ConnectOptions,
    address: options.Address = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 9464,
) -> None:
    """Serve the metrics of a space's ranks and readers to Prometheus, until Ctrl-C."""
    try:
        from spaces.monitoring.prometheus import DirectoryCollector
    except ModuleNotFoundError as error:
        raise SettingError(str(error)) from None
    from prometheus_client import CollectorRegistry, start_http_server

    with connection.directory(address) as directory:
        registry = CollectorRegistry()
        registry.register(DirectoryCollector(directory))
        try:
            server, _ = start_http_server(port, host, registry)
        except OSError as error:
            raise SettingError(
                f"Cannot listen on {join_address(host, port)}: {error.strerror}. Pass another "
                "--host or --port."
            ) from None
        with suppress(KeyboardInterrupt, Terminated):
            say(f"Serving http://{join_address(host, server.server_port)}/metrics")
            while True:
                time.sleep(1)
        server.shutdown()
        server.server_close()
