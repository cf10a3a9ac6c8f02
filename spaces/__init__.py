"""Publish PyTorch tensors without copying them, and read any range from any process.

Importing this package loads nothing else and has no side effect. Other libraries probe for a
package of this name, and must not pay for torch or gRPC when they find it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spaces import collectives as collectives
    from spaces import cost as cost
    from spaces.checkpoint.loading import load as load
    from spaces.checkpoint.planner import RemoteTensorPlanner as RemoteTensorPlanner
    from spaces.checkpoint.saving import save as save
    from spaces.checkpoint.saving import save_async as save_async
    from spaces.comparison import compare as compare
    from spaces.distributed import init_distributed as init_distributed
    from spaces.launch import dist_run as dist_run
    from spaces.pull import PullReport as PullReport
    from spaces.reader import Reader as Reader
    from spaces.reader import connect as connect
    from spaces.space import Spaces as Spaces
    from spaces.space import fsdp_remote_tensor_state_dict as fsdp_remote_tensor_state_dict
    from spaces_client.tensor import RemoteTensor as RemoteTensor
    from spaces_client.tensor import cat as cat
    from spaces_client.tensor import stack as stack
    from spaces_protos.errors import AuthenticationError as AuthenticationError
    from spaces_protos.errors import IncompleteTensorError as IncompleteTensorError
    from spaces_protos.errors import LayoutError as LayoutError
    from spaces_protos.errors import PeerUnavailableError as PeerUnavailableError
    from spaces_protos.errors import SpacesError as SpacesError
    from spaces_protos.errors import TensorNotFoundError as TensorNotFoundError
    from spaces_protos.errors import VersionConflictError as VersionConflictError
    from spaces_protos.network import TLS as TLS

_HOMES = {
    "RemoteTensorPlanner": "spaces.checkpoint.planner",
    "save": "spaces.checkpoint.saving",
    "save_async": "spaces.checkpoint.saving",
    "load": "spaces.checkpoint.loading",
    "compare": "spaces.comparison",
    "init_distributed": "spaces.distributed",
    "dist_run": "spaces.launch",
    "PullReport": "spaces.pull",
    "Reader": "spaces.reader",
    "connect": "spaces.reader",
    "Spaces": "spaces.space",
    "fsdp_remote_tensor_state_dict": "spaces.space",
    "RemoteTensor": "spaces_client.tensor",
    "cat": "spaces_client.tensor",
    "stack": "spaces_client.tensor",
    "AuthenticationError": "spaces_protos.errors",
    "IncompleteTensorError": "spaces_protos.errors",
    "LayoutError": "spaces_protos.errors",
    "PeerUnavailableError": "spaces_protos.errors",
    "SpacesError": "spaces_protos.errors",
    "TensorNotFoundError": "spaces_protos.errors",
    "VersionConflictError": "spaces_protos.errors",
    "TLS": "spaces_protos.network",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in ("collectives", "cost"):
        return import_module(f"spaces.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'spaces' (tensor-spaces) has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
