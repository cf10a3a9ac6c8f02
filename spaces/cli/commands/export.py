"""`spaces export`: a checkpoint, or one version of a running job, as a Hugging Face folder."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from spaces.cli import options, selection
from spaces.cli.output import count, print_json, progress_bar, say, size, warn
from spaces.sources.catalog import Catalog, CheckpointCatalog
from spaces.sources.paths import stem_of
from spaces_core.errors import SettingError

if TYPE_CHECKING:
    from spaces.checkpoint.exporting import ModelExport
    from spaces.sources.source import Source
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
        typer.Option(
            "--dtype", metavar="NAME", callback=_dtype, help="Convert the floats, and dequantize."
        ),
    ] = None,
    config: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="The model's config.json, or a folder that has it."),
    ] = None,
    lora: Annotated[
        str | None,
        typer.Option(metavar="merge|adapter", help="What to write of a checkpoint's PEFT model."),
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
    with connection.source(address) as (source, catalog):
        from spaces.sources.checkpoint import CheckpointSource
        from spaces.sources.quantized.source import dequantized
        from spaces.storage.locations import locate
        from spaces_core.host.tensors import torch_dtype

        if dtype and isinstance(source, CheckpointSource):
            source = dequantized(source, dtype)
            catalog = source.catalog()
        wait = connection.wait_seconds
        job = _plan(source, catalog, chosen, wait, lora, has_config=config is not None)
        started, folder = time.perf_counter(), locate(target)
        files = _configs_in(folder) if config is None else _given_configs(locate(config))
        floats = torch_dtype(dtype) if dtype else None
        with job.source.pin([*job.views.values()]) as pin, progress_bar("Exporting") as progress:
            job = job._replace(source=pin, files={**job.files, **files}, dtype=floats)
            if config is not None:
                job = job.as_pretrained(is_partial=bool(exclude), is_arranged=_is_arranged(source))
            nbytes = job.write(folder, progress)

    version = pin.version if catalog.has_versions else None
    target, seconds = os.path.expanduser(target), time.perf_counter() - started
    if as_json:
        facts = {"folder": target, "version": version, "tensors": len(job.views), "bytes": nbytes}
        print_json(facts | {"seconds": seconds})
        return
    say(
        f"Wrote {address if version is None else f'version {version}'} to {target}: "
        f"{count(len(job.views), 'tensor')}, {size(nbytes)}, in {seconds:.2f} s."
    )
    if _CONFIG not in job.files and not job.is_adapter:
        say(f"For from_pretrained, add the model's {_CONFIG}.")


def _plan(
    source: Source,
    catalog: Catalog,
    chosen: selection.Selection,
    wait: float,
    lora: str | None,
    *,
    has_config: bool,
) -> ModelExport:
    """Choose the views. Unless the user `has_config`, the source's own config decides the keys."""
    from spaces.checkpoint.exporting import ModelExport
    from spaces.cli.adapter_export import plan_adapted
    from spaces.sources.checkpoint import CheckpointSource
    from spaces.sources.published_files import published_files
    from spaces.sources.space import SpaceSource

    if isinstance(source, CheckpointSource):
        models = source.catalog().models
        chosen = chosen._replace(prefix=chosen.prefix or _only_model(source.catalog()))
        is_recorded = chosen.prefix in models
        files = models.get(chosen.prefix) or _configs_in(source.path) | _companions_in(source.path)
    else:
        assert isinstance(source, SpaceSource)
        models = source.config_files()
        # A config that the user has published comes first, and its keys stay as they are.
        own = models.get(chosen.prefix, {})
        files = {**published_files(source, chosen.prefix), **own}
        is_recorded = _CONFIG in files and _CONFIG not in own
    if adapted := plan_adapted(source, chosen, lora, has_config=has_config):
        return adapted
    views = chosen.views(catalog, source.begin(wait))
    job = ModelExport(source, views, files, inner_configs=_inner_configs(models, chosen.prefix))
    if has_config or _CONFIG not in files:
        return job
    is_partial = bool(chosen.exclude)
    if not is_recorded:
        if isinstance(source, SpaceSource) and not is_partial:
            job.check_complete()
        return job
    try:
        return job.as_pretrained(is_partial=is_partial)
    except SettingError as error:
        warn(f"The keys stay as they are in memory. {error}")
        return job


def _is_arranged(source: Source) -> bool:
    """Whether the source is a model's own folder, whose tensors must not be converted twice."""
    from spaces.sources.checkpoint import CheckpointSource

    if not source.is_pretrained or not isinstance(source, CheckpointSource):
        return False
    return _CONFIG in (source.path.names() or source.path.parent.names())


def _only_model(catalog: CheckpointCatalog) -> str:
    """The prefix of the transformers model that the state held, if it held one, and else ""."""

    def is_outermost(prefix: str) -> bool:
        paths = (path for key, path in catalog.paths.items() if key.startswith(prefix))
        return any(stem_of(path[:-1]) == prefix for path in paths)

    prefixes = list(filter(is_outermost, catalog.models))
    if len(prefixes) > 1:
        raise SettingError(
            f"{catalog} holds several models. Choose one with --prefix: "
            f"{', '.join(map(repr, prefixes))}."
        )
    return prefixes[0] if prefixes else ""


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


def _companions_in(path: Location) -> dict[str, str]:
    from spaces.adapters.companions import PACKED, pack
    from spaces.sources.model_files import companions_in

    files = companions_in(path)
    return {PACKED: pack(files)} if files else {}


def _given_configs(path: Location) -> dict[str, str]:
    """The config files that --config leads to, and the tokenizer beside them."""
    found = _configs_in(path)
    if _CONFIG in found:
        return found | _companions_in(path)
    with suppress(FileNotFoundError, IsADirectoryError):
        return _configs_in(path.parent) | {_CONFIG: _text(path)} | _companions_in(path)
    raise SettingError(f"--config {path} is not a {_CONFIG}, or a folder that has one.")


def _text(path: Location) -> str:
    from spaces.adapters.configs import MAX_BYTES

    try:
        return path.read_bytes(MAX_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise SettingError(f"{path} is not UTF-8, which transformers needs. Save it so.") from None
