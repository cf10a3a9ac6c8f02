from contextlib import ExitStack

import pytest

from benchmarks.hosts import NoNamespacesError
from benchmarks.machines import machines


@pytest.fixture
def root(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def memory(tmp_path):
    return tmp_path / "memory"


@pytest.fixture
def cluster():
    """Makes hosts that have a network and a /dev/shm of their own."""

    def make(*arguments):
        try:
            return stack.enter_context(machines(*arguments))
        except NoNamespacesError as error:
            pytest.skip(f"namespaces need root, iproute2 and util-linux: {error}")

    with ExitStack() as stack:
        yield make
