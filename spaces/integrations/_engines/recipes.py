"""Reads the recipe by which a trainer says how its published adapter is merged."""

from __future__ import annotations

from typing import NamedTuple

import spaces
from spaces.adapters.lora_recipe import Ingredients
from spaces.adapters.merging import Update
from spaces.publish.model_files import recipe_stem
from spaces.reader import source_of_reader
from spaces_core.documents import parse_json
from spaces_core.limits import MAX_CONFIG_BYTES, check_amount


class Recipe(NamedTuple):
    has_base: bool
    # Whether the merged head differs from the embedding that it was tied to.
    unties: bool
    tensors: dict[str, Ingredients]
    # For an adapter alone, the shape and the first values of some of the base's tensors.
    base: dict[str, tuple[list[int], list[float]]]


def find_recipes(reader: spaces.Reader, prefix: str) -> tuple[dict[str, str], int]:
    """The published name of each distinct recipe by its digest, and their first version.

    Call it after `reader.names()`. The stages of a pipeline have one recipe each. Earlier snapshots
    had other settings, such as an adapter that the trainer had merged into its base already.
    """
    directory = source_of_reader(reader).catalog(fresh=False).directory
    found, first = {}, 0
    for peer in directory.peers:
        stem = recipe_stem(peer.rank, prefix)
        for name in directory.names_of(peer) if peer.last_error is None else ():
            if name.startswith(stem):
                digest, _, version = name.removeprefix(stem).partition("/")
                found[digest], first = name, max(first, int(version))
    return found, first


def read_recipe(reader: spaces.Reader, names: list[str]) -> Recipe:
    """Fetch and join these recipes. It raises if the trainer's adapter cannot be merged."""
    source, what = source_of_reader(reader), "The recipe of the trainer's adapter"
    views = list(map(source.catalog(fresh=False).whole, names))
    check_amount(sum(view.numel for view in views), MAX_CONFIG_BYTES, what, "bytes")
    texts = (data.numpy().tobytes() for data in source.read(views))
    parts = [parse_json(text, what, spaces.ProtocolError) for text in texts]
    for part in parts:
        if "refusal" in part:
            ours = "" if "cannot be merged" in part["refusal"] else 'lora="merge" or from '
            raise spaces.LayoutError(
                f"{part['refusal']} Publish merged weights instead, from {ours}PEFT's "
                "merge_and_unload on a copy."
            )
    tensors = {
        name: Ingredients(key, is_trained, dtype, [Update(*fields) for fields in updates])
        for part in parts
        for name, (key, is_trained, dtype, updates) in part["tensors"].items()
    }
    base = {name: sample for part in parts for name, sample in part.get("base", {}).items()}
    return Recipe(parts[0]["has_base"], any(part["unties"] for part in parts), tensors, base)
