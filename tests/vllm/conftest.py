import pytest

from tests.vllm import engines
from tests.vllm.trainer import TOKEN


@pytest.fixture(scope="module", autouse=True)
def _on_a_cpu(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in engines.environment(scratch := tmp_path_factory.mktemp("vllm")).items():
            patch.setenv(name, value)
        patch.setenv("SPACES_TOKEN", TOKEN)
        patch.syspath_prepend(scratch)
        yield
