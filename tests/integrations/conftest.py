import pytest

from tests.ranks import Lab


@pytest.fixture(scope="package")
def _warm():
    lab = Lab()
    yield lab
    lab.close()


@pytest.fixture(scope="package")
def one(_warm):
    """A process that many tests share, since importing a framework takes seconds."""
    return _warm.process()


@pytest.fixture(scope="package")
def two(_warm):
    """Two such processes, with a process group."""
    return _warm.group(2)
