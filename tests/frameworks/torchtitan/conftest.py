import multiprocessing

import pytest

# Ranks start in milliseconds only if their fork server has imported torchtitan.
multiprocessing.set_forkserver_preload(
    [
        "pytest",
        "tests.ranks",
        "spaces.checkpoint.loading",
        "spaces.checkpoint.series",
        "tests.frameworks.torchtitan.test_manager",
    ]
)


@pytest.fixture(scope="session", autouse=True)
def _offline(tmp_path_factory):
    """The fork server inherits these, and `datasets` reads them when it is imported."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        patch.setenv("HF_DATASETS_CACHE", str(tmp_path_factory.mktemp("datasets")))
        yield
