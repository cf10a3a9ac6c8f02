import os

import pytest

from spaces_core import settings

# `make test-nixl` sets this, in a network namespace of its own: NIXL listens on every interface.
WITH_NIXL = bool(os.environ.get("TEST_NIXL"))
ROUTES = settings.ALL_ROUTES if WITH_NIXL else settings.ROUTES
REMOTE_ROUTES = [route for route in ROUTES if route != "local"]

# The test, and every process that it starts, has SPACES_CUDA_IPC=1.
needs_ipc = pytest.mark.gpu(ipc=True)


def live(routes, *more):
    """Cases of (route, device, *more). `mapped` carries live tensors only from GPU to GPU."""
    return [
        pytest.param(route, "cuda", *more, marks=needs_ipc)
        if route == "mapped"
        else pytest.param(route, "cpu", *more)
        for route in routes
    ]
