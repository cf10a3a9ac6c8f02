"""Moved to `spaces.adapters.groups`."""

from spaces.adapters.groups import ranks_sharing as ranks_sharing
