"""Moved to `spaces.adapters.pretrained`."""

from spaces.adapters.pretrained import merged_settings as merged_settings
