"""What other packages may use to find out who holds what in a space. It needs no torch.

`client` has the counterpart for reading, which does need torch.
"""

from spaces_client.directory.bootstrap import BootstrapAddress
from spaces_client.directory.coverage import Coverage, is_live, replicas_of
from spaces_client.directory.directory import RETRY_SECONDS, Directory
from spaces_client.directory.endings import Endings
from spaces_client.directory.locator import Locator
from spaces_client.directory.peer import Peer
from spaces_client.directory.records import source_key, versions
from spaces_client.directory.selection import Selection
from spaces_core.geometry.boxes import holes_in, tile

__all__ = [
    "RETRY_SECONDS",
    "BootstrapAddress",
    "Coverage",
    "Directory",
    "Endings",
    "Locator",
    "Peer",
    "Selection",
    "holes_in",
    "is_live",
    "replicas_of",
    "source_key",
    "tile",
    "versions",
]
