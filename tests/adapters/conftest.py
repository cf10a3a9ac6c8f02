import pytest

from tests.ranks import Lab


class Groups:
    """Process groups by size, shared between tests. A failure may leave a rank in a collective."""

    def __init__(self):
        self._lab, self._jobs = Lab(), {}

    def __call__(self, world_size):
        if world_size not in self._jobs:
            self._jobs[world_size] = self._lab.group(world_size)
        return self._jobs[world_size]

    def reset(self):
        self._lab.close()
        self.__init__()


@pytest.fixture(scope="package")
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
