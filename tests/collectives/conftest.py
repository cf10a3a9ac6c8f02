import pytest

from tests.ranks import Job


@pytest.fixture(scope="module")
def three(module_lab):
    return module_lab.job(3, timeout=30)


@pytest.fixture(scope="module")
def on_hosts(module_lab):
    """Makes a job with one letter for each rank, which names its simulated host."""

    def start(hosts, **options):
        job = Job(module_lab.process(SPACES_HOST_ID=host) for host in hosts)
        return module_lab.open(job, host="127.0.0.1", timeout=30, **options)

    return start
