"""Publish PyTorch tensors without copying them, and read any range from any process.

Importing this package loads nothing else and has no side effect. Other libraries probe for a
package of this name, and must not pay for torch or gRPC when they find it.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spaces import collectives as collectives
    from spaces import cost as cost
    from spaces.binding.computed import apply as apply
    from spaces.binding.pretrained import pretrained_views as pretrained_views
    from spaces.checkpoint.dcp_planner import RemoteTensorPlanner as RemoteTensorPlanner
    from spaces.checkpoint.loading import LoadReport as LoadReport
    from spaces.checkpoint.loading import load as load
    from spaces.checkpoint.saving import SaveReport as SaveReport
    from spaces.checkpoint.saving import save as save
    from spaces.checkpoint.saving import save_async as save_async
    from spaces.checkpoint.series import Checkpoints as Checkpoints
    from spaces.checkpoint.state.per_rank import PerRank as PerRank
    from spaces.checkpoint.state.random_state import RandomState as RandomState
    from spaces.job.process_group import init_distributed as init_distributed
    from spaces.job.spawn import dist_run as dist_run
    from spaces.pulling.comparison import compare as compare
    from spaces.pulling.following import Follower as Follower
    from spaces.pulling.pinned import Pinned as Pinned
    from spaces.pulling.report import PullReport as PullReport
    from spaces.pulling.saved import OpenCheckpoint as OpenCheckpoint
    from spaces.pulling.saved import open_checkpoint as open_checkpoint
    from spaces.reader import Reader as Reader
    from spaces.reader import connect as connect
    from spaces.space import Spaces as Spaces
    from spaces.space import fsdp_remote_tensor_state_dict as fsdp_remote_tensor_state_dict
    from spaces_client.tensor import RemoteTensor as RemoteTensor
    from spaces_client.tensor import cat as cat
    from spaces_client.tensor import stack as stack
    from spaces_core.errors import ArgumentError as ArgumentError
    from spaces_core.errors import AuthenticationError as AuthenticationError
    from spaces_core.errors import CheckpointError as CheckpointError
    from spaces_core.errors import ClosedError as ClosedError
    from spaces_core.errors import DeviceError as DeviceError
    from spaces_core.errors import DtypeError as DtypeError
    from spaces_core.errors import IncompleteTensorError as IncompleteTensorError
    from spaces_core.errors import IndexingError as IndexingError
    from spaces_core.errors import LayoutError as LayoutError
    from spaces_core.errors import LimitError as LimitError
    from spaces_core.errors import PeerUnavailableError as PeerUnavailableError
    from spaces_core.errors import ProtocolError as ProtocolError
    from spaces_core.errors import RankFailedError as RankFailedError
    from spaces_core.errors import SettingError as SettingError
    from spaces_core.errors import SpacesError as SpacesError
    from spaces_core.errors import TensorNotFoundError as TensorNotFoundError
    from spaces_core.errors import VersionConflictError as VersionConflictError
    from spaces_core.errors import VersionGoneError as VersionGoneError
    from spaces_core.errors import WeightsDifferError as WeightsDifferError
    from spaces_core.net.own_certificates import TLS as TLS
    from spaces_core.threads.future import SpacesFuture as SpacesFuture

_NAMES = {
    "spaces.checkpoint.dcp_planner": "RemoteTensorPlanner",
    "spaces.checkpoint.loading": "LoadReport load",
    "spaces.checkpoint.saving": "SaveReport save save_async",
    "spaces.checkpoint.series": "Checkpoints",
    "spaces.checkpoint.state.per_rank": "PerRank",
    "spaces.checkpoint.state.random_state": "RandomState",
    "spaces.job.process_group": "init_distributed",
    "spaces.job.spawn": "dist_run",
    "spaces.pulling.comparison": "compare",
    "spaces.binding.computed": "apply",
    "spaces.binding.pretrained": "pretrained_views",
    "spaces.pulling.following": "Follower",
    "spaces.pulling.pinned": "Pinned",
    "spaces.pulling.saved": "OpenCheckpoint open_checkpoint",
    "spaces.pulling.report": "PullReport",
    "spaces.reader": "Reader connect",
    "spaces.space": "Spaces fsdp_remote_tensor_state_dict",
    "spaces_core.threads.future": "SpacesFuture",
    "spaces_client.tensor": "RemoteTensor cat stack",
    "spaces_core.errors": "SpacesError ArgumentError AuthenticationError CheckpointError "
    "ClosedError DeviceError DtypeError IncompleteTensorError IndexingError LayoutError LimitError "
    "PeerUnavailableError ProtocolError RankFailedError SettingError TensorNotFoundError "
    "VersionConflictError VersionGoneError WeightsDifferError",
    "spaces_core.net.own_certificates": "TLS",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in ("collectives", "cost"):
        return _import(f"spaces.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'spaces' (tensor-spaces) has no attribute {name!r}")
    value = globals()[name] = getattr(_import(_HOMES[name]), name)
    return value


def _import(module: str) -> Any:
    """The modules' objects would bring on a full collection, which takes as long as the import."""
    from spaces_core.threads.collector import import_without_collector

    return import_without_collector(module)


def __dir__() -> list[str]:
    return __all__
