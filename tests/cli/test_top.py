"""`spaces top` and `spaces --version`."""

import re
import threading

import pytest
import torch

from spaces import connect

pytestmark = pytest.mark.usefixtures("no_spaces")


def test_top_shows_versions_readers_and_rates(spaces, lab):
    def read(me, address):
        def loop(view):
            while True:
                view.local_copy()

        view = connect(address, routes=["stream"]).get_tensor("w")
        view.local_copy()
        threading.Thread(target=loop, args=(view,), daemon=True).start()

    job, reader = lab.job(2, version=7), lab.process()
    job[0].run(lambda me: me.space.register("w", torch.ones(1000)))
    reader.run(read, job[0].run(lambda me: me.space.address))
    found = spaces("top", "--once", "--json", "--interval", 0.2).json()
    assert found["run_id"] == job[0].run(lambda me: me.space.run_id)
    busy, idle = found["ranks"].values()
    ((name, usage),) = busy["by_reader"].items()
    assert name.endswith(f":{reader.pid}") and usage["bytes"] >= 4000
    assert (idle["version"], idle["readers"], idle["bytes_per_second"]) == (7, 0, 0)
    job[1].kill()
    lines = spaces("top", "--once", "--interval", 0.2).lines()
    assert lines[1] == "rank version old readers rate served holds held broken pinned by"
    assert re.match(r"0 7 0 1 .*/s .* 0 0.0 s 0", lines[2]) and lines[3].startswith("1 - - - - - ")
    assert any(line.startswith(f"{name} ") for line in lines[4:])


def test_version(spaces):
    assert re.fullmatch(r"tensor-spaces \d\S+, protocol 2", *spaces("--version").lines())
