"""Moved to `spaces.adapters.pretrained`."""

from spaces.adapters.pretrained import can_replace as can_replace
from spaces.adapters.pretrained import is_in_training as is_in_training
from spaces.adapters.pretrained import replace_weight as replace_weight
