import pytest

from tests.gpu.pairs import pull, track
from tests.ranks import Job


@pytest.fixture(params=["mapped", "stream"])
def on_gpu(lab, request):
    """An owner that tracks "w", and a reader. Their first read has loaded every kernel."""
    ipc = str(int(request.param == "mapped"))
    owner, reader = lab.open(Job(lab.process(SPACES_CUDA_IPC=ipc) for _ in range(2)))
    owner.run(track)
    assert reader.run(pull) == (0, 0)
    assert reader.run(lambda me: list(me.space.stats())) == [request.param]
    return owner, reader
