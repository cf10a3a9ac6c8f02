"""`spaces export`: a checkpoint, or one version of a running job, as a Hugging Face folder."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from spaces.cli import checkpoints, options, selection
from spaces.cli.output import count, print_json, progress_bar, say, size, warn
from spaces_core.errors import SettingError

if TYPE_CHECKING:
    from spaces.checkpoint.exporting import Export
    from spaces.sources.base import Source
    from spaces.storage.base import Location

_CONFIG, _GENERATION_CONFIG = "config.json", "generation_config.json"
_DTYPES = ("bfloat16", "float16", "float32", "float64")


def _dtype(name: str | None) -> str | None:
    if name is not None and name not in _DTYPES:
        raise typer.BadParameter(f"choose one of {', '.join(_DTYPES)}")
    return name


@options.with_connect_options
def export(
    connection: options.ConnectOptions,
    address: options.AddressOrCheckpoint = None,
    target: Annotated[
        str | None, typer.Argument(metavar="DIR", help="A folder or URL that has no weights yet.")
    ] = None,
    prefix: Annotated[str, selection.prefix_option("the names")] = "",
    exclude: selection.Exclude = None,
    dtype: Annotated[
        str | None,
        typer.Option("--dtype", metavar="NAME", callback=_dtype, help="Convert the floats."),
    ] = None,
    config: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="The model's config.json, or a folder that has it."),
    ] = None,
    skip_dead_ranks: selection.SkipDeadRanks = False,
    as_json: options.Json = False,
) -> None:
    """Write a checkpoint, or one version of a space, as a Hugging Face folder.

    A job's next update waits until the last tensor has been read.
    """
    if target is None and address is not None and options.looks_like_address(address):
        address = None
    address, (target,) = options.take_address(address, [] if target is None else [target], "DIR")
    chosen = selection.Selection(prefix, exclude or (), skip_dead_ranks)
    if address is not None and checkpoints.names_one(address):
        opening = _of_checkpoint(address, chosen, convert=config is None)
    else:
        opening = _of_space(connection, address, chosen, check=config is None)
    with opening as (job, version):
        from spaces.storage.locations import locate
        from spaces_core.host.tensors import torch_dtype

        started, folder = time.perf_counter(), locate(target)
        if config is not None:
            job = job._replace(files={**job.files, **_given_configs(locate(config))})
            job = job.as_pretrained(is_partial=bool(exclude))
        else:
            job = job._replace(files={**job.files, **_configs_in(folder)})
        job = job._replace(dtype=None if dtype is None else torch_dtype(dtype))
        with progress_bar("Exporting") as progress:
            nbytes = job.write(folder, progress)

    target, seconds = os.path.expanduser(target), time.perf_counter() - started
    if as_json:
        facts = {"folder": target, "version": version, "tensors": len(job.views), "bytes": nbytes}
        print_json(facts | {"seconds": seconds})
        return
    say(
        f"Wrote {address if version is None else f'version {version}'} to {target}: "
        f"{count(len(job.views), 'tensor')}, {size(nbytes)}, in {seconds:.2f} s."
    )
    if _CONFIG not in job.files:
        say(f"For from_pretrained, add the model's {_CONFIG}.")


@contextmanager
def _of_space(
    connection: options.ConnectOptions,
    address: str | None,
    chosen: selection.Selection,
    *,
    check: bool,
) -> Iterator[tuple[Export, int | None]]:
    with connection.client(address) as client:
        from spaces.checkpoint.exporting import Export
        from spaces.sources.live import LiveSource

        views = chosen.of_space(
            client, connection.catalog(client.directory), connection.wait_seconds
        )
        source = LiveSource(client)
        models = source.config_files
        inner = _inner_configs(models, chosen.prefix)
        job = Export(source, views, models.get(chosen.prefix, {}), inner_configs=inner)
        if check and not chosen.exclude and not chosen.skip_dead_ranks:
            job.check_complete()
        with source.pinned(chosen.prefix + short for short in views) as version:
            yield job, version


@contextmanager
def _of_checkpoint(
    path: str, chosen: selection.Selection, *, convert: bool
) -> Iterator[tuple[Export, int | None]]:
    with checkpoints.opened(path) as source:
        from spaces.checkpoint.exporting import Export

        whole = [prefix for prefix in source.models if _is_entry(source, prefix)]
        if not chosen.prefix and len(whole) > 1:
            raise SettingError(
                f"{path} holds several models. Choose one with --prefix: "
                f"{', '.join(map(repr, whole))}."
            )
        chosen = chosen._replace(prefix=chosen.prefix or next(iter(whole), ""))
        views = {n: source.view(key) for n, key in chosen.of_names(source.tensors, path).items()}
        files = source.models.get(chosen.prefix) or _configs_in(source.path)
        job = Export(source, views, files, None, _inner_configs(source.models, chosen.prefix))
        if convert and chosen.prefix in source.models:
            try:
                job = job.as_pretrained(is_partial=bool(chosen.exclude))
            except SettingError as error:
                warn(f"The keys stay as they are in memory. {error}")
        yield job, None


def _is_entry(source: Source, prefix: str) -> bool:
    """Whether the model with this prefix was in the state itself, and not inside another module."""
    from spaces.sources.paths import stem_of

    paths = (path for key, path in source.paths.items() if key.startswith(prefix))
    return any(stem_of(path[:-1]) == prefix for path in paths)


def _inner_configs(models: Mapping[str, Mapping[str, str]], prefix: str) -> dict[str, str]:
    """The configs of the models below a prefix, by what their own prefixes add to it."""
    return {
        own.removeprefix(prefix): files[_CONFIG]
        for own, files in models.items()
        if own != prefix and own.startswith(prefix) and _CONFIG in files
    }


def _configs_in(folder: Location) -> dict[str, str]:
    names = {_CONFIG, _GENERATION_CONFIG}.intersection(folder.names())
    return {name: _text(folder / name) for name in names}


def _given_configs(path: Location) -> dict[str, str]:
    if _CONFIG in (found := _configs_in(path)):
        return found
    with suppress(FileNotFoundError, IsADirectoryError):
        return _configs_in(path.parent) | {_CONFIG: _text(path)}
    raise SettingError(f"--config {path} is not a {_CONFIG}, or a folder that has one.")


def _text(path: Location) -> str:
    try:
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise SettingError(f"{path} is not UTF-8, which transformers needs. Save it so.") from None
