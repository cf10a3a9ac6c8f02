"""Why a route is closed, or leaves out some memory, and what a user can do about it."""

from typing import NamedTuple


class Obstacle(NamedTuple):
    """`reason` continues a sentence about a rank, and `fix` is a sentence for the user."""

    reason: str
    fix: str


class Finding(NamedTuple):
    """What a trial of a route has shown. An open route has a reason if it leaves out memory."""

    open: bool
    reason: str | None = None
    fix: str | None = None


NOT_SERVED = Obstacle(
    "the rank does not offer it", "Allow it in the rank's routes= or SPACES_ROUTES."
)
NO_PROCESS_VM_READV = Obstacle(
    "this system has no process_vm_readv",
    "Use Linux, with a seccomp profile that allows process_vm_readv.",
)

CUDA_IPC_FIX = "To copy from GPU to GPU, set SPACES_CUDA_IPC=1 on both sides."
NETWORK_FIX = (
    "Check that the rank runs, that no firewall blocks {}, and that its host= or advertise= is an "
    "address that this host can reach."
)
