"""Moved to `spaces.cost.sweep`."""

from spaces.cost.sweep import Results as Results
from spaces.cost.sweep import merge as merge
