"""Moved to `spaces.adapters.load_hooks`."""

from spaces.adapters.load_hooks import are_plain as are_plain
