"""Moved to `spaces.adapters.pretrained`."""

from spaces.adapters.pretrained import BufferWatch as BufferWatch
from spaces.adapters.pretrained import repair_buffers as repair_buffers
