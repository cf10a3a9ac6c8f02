import pytest

from tests.ranks import Lab


@pytest.fixture(scope="package")
def _kept():
    lab = Lab()
    yield lab, {}
    lab.close()


@pytest.fixture
def ranks(_kept, request):
    """Four ranks with a process group. Tests share them until one fails."""
    lab, jobs = _kept
    failures = request.session.testsfailed
    if failures not in jobs:
        for process in jobs.popitem()[1] if jobs else ():
            process.kill()
        jobs[failures] = lab.group(4)
    return jobs[failures]
