"""The one event loop that a process's servers share."""

import asyncio
import threading

from spaces_server.services.grpc import loop
from tests.interrupts import everywhere


def test_an_interrupted_start_leaves_one_thread(lab):
    def run(me):
        list(everywhere(lambda: loop.run(lambda: asyncio.sleep(0))))
        threads = [thread for thread in threading.enumerate() if thread.name == "spaces-grpc"]
        for thread in threads:
            thread.join(0.2)
        return sum(thread.is_alive() for thread in threads)

    assert lab.process().run(run) == 1
