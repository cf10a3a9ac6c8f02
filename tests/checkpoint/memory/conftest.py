import pytest


@pytest.fixture
def root(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def memory(tmp_path):
    return tmp_path / "memory"
