import pytest


@pytest.fixture
def ranks(group):
    """Four ranks with a process group."""
    return group(4)
