from importlib.util import find_spec
from multiprocessing import forkserver

import pytest

from tests.frameworks.sglang import engines
from tests.ranks import Lab

if find_spec("sglang") is None:
    collect_ignore_glob = ["*"]
else:
    # The engines are forked from a server, which then imports SGLang once for all of them.
    forkserver._forkserver._preload_modules += ["tests.frameworks.sglang.cpu"]


@pytest.fixture(scope="module")
def shared_lab():
    """For the engines and the trainers that a module's tests share."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPACES_TOKEN", "a-token-that-no-log-may-show")
        for name, value in engines.KEY.items():
            patch.setenv(name, value)
        lab = Lab()
        yield lab
        lab.close()
