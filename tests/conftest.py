import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

from benchmarks import s3
from tests.checkpoint import azurite
from tests.client.routes import ROUTES, WITH_NIXL
from tests.ranks import Groups, Lab

settings.register_profile(
    "spaces",
    deadline=None,
    derandomize=bool(os.environ.get("CI")),
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("spaces")


def pytest_configure():
    # A shell starts a background job with SIGINT ignored, and every child would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def pytest_collection_modifyitems(items):
    # If the simulated GPU has failed to load, its tests must fail and not skip.
    is_simulated = "SIMGPU_BUILD" in os.environ
    for item in items:
        if item.get_closest_marker("gpu") and not (is_simulated or torch.cuda.is_available()):
            item.add_marker(pytest.mark.skip(reason="needs a GPU; `make test-simgpu` has one"))
        if item.get_closest_marker("simgpu") and not is_simulated:
            item.add_marker(pytest.mark.skip(reason="`make test-simgpu` runs it"))
        if item.get_closest_marker("nixl") and not WITH_NIXL:
            item.add_marker(pytest.mark.skip(reason="`make test-nixl` runs it"))
    # The longest files start first, so that neither worker is left to finish alone.
    items.sort(key=lambda item: item.path.name not in ("test_benchmarks.py", "test_ray.py"))


@pytest.fixture(scope="session", autouse=True)
def _clean_environment(tmp_path_factory):
    """The tests neither see the user's settings and spaces, nor show up among them."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            is_setting = name.startswith(("SPACES_", "AWS_", "AZURE_", "GOOGLE_"))
            if is_setting or name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"):
                patch.delenv(name)
        # A URL in any test leads to a closed port of this host, and never to a real account.
        closed = "http://127.0.0.1:9"
        google = {"GOOGLE_BASE_URL": closed, "GOOGLE_SKIP_SIGNATURE": "true"}
        stores = s3.client_environment(closed) | azurite.client_environment(closed) | google
        for name, value in stores.items():
            patch.setenv(name, value)
        if WITH_NIXL:
            patch.setenv("SPACES_ROUTES", ",".join(ROUTES))
        patch.setenv("SPACES_RUNTIME_DIR", str(tmp_path_factory.mktemp("runtime")))
        yield


@pytest.fixture(autouse=True)
def _cuda_ipc(request):
    """For the tests that are marked `needs_ipc`."""
    is_needed = any(mark.kwargs.get("ipc") for mark in request.node.iter_markers("gpu"))
    with pytest.MonkeyPatch.context() as patch:
        if is_needed:
            patch.setenv("SPACES_CUDA_IPC", "1")
        yield


@pytest.fixture
def lab():
    lab = Lab()
    yield lab
    lab.close()


@pytest.fixture(scope="module")
def module_lab():
    lab = Lab()
    yield lab
    lab.close()


@pytest.fixture
def space(lab):
    """A space of one."""
    return lab.space(1, timeout=20)[0]


@pytest.fixture(scope="module")
def _groups():
    groups = Groups()
    yield groups
    groups.reset()


@pytest.fixture
def group(_groups, request):
    failed = request.session.testsfailed
    yield _groups
    if request.session.testsfailed > failed:
        _groups.reset()
