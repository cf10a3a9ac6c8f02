"""The least engine that the shared code can drive: a dict of a folder's tensors, in this process.

It lets many cases run in the time that a real engine takes to start.
"""

from contextlib import contextmanager

import torch
from safetensors.torch import load_file

from spaces.integrations._engines.calls import Calls
from spaces.integrations._engines.driver import Driver
from spaces.integrations._engines.feed import whole
from spaces.integrations._engines.model import Model, Place
from spaces.integrations._engines.worker import Worker

calls = Calls(lambda engine, timeout: engine)
update, follow, verify = calls.update, calls.follow, calls.verify


class Toy(Model, Driver):
    engine, device = "The toy", torch.device("cpu")

    def __init__(self, folder, *, has_plan=True, **attributes):
        self.config, self.origin = (folder / "config.json").read_text(), str(folder)
        self.weights = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
        self.worker, self.version, self.is_paused = Worker(), "default", False
        self.has_plan, self.kept, self.repacked = has_plan, (), ()
        vars(self).update(attributes)

    def parameters(self):
        return self.weights

    def load(self, weights):
        return [name for name, tensor in weights if self.weights[name].copy_(tensor) is not None]

    def plan(self, tensors):
        """Matrices come in two parts, which cut through any block."""

        def boxes(shape):
            if len(shape) != 2 or shape[1] < 4:
                return [whole(shape)]
            return [(slice(0, shape[0]), span) for span in (slice(0, 3), slice(3, shape[1]))]

        return {
            name: [Place(box, self.weights[name][box], name) for box in boxes(spec.shape)]
            for name, spec in tensors.items()
            if self.has_plan
        }

    plan_at_rest = plan

    def is_kept(self, parameter):
        return parameter in self.kept

    def is_repacked(self, parameter):
        return parameter in self.repacked

    def finish(self):
        for name in self.repacked:
            self.weights[name].neg_()

    def ask(self, request):
        return self.worker.answer(self, request)

    def write(self, request):
        assert self.is_paused
        self.worker.write(self, request)

    def reported_version(self):
        return self.version

    def report_version(self, version):
        self.version = version

    def is_running(self):
        return not self.is_paused

    def pause(self):
        self.is_paused = True

    def resume(self):
        self.is_paused = False


@contextmanager
def toy(folder, **attributes):
    engine = Toy(folder, **attributes)
    try:
        yield engine
    finally:
        engine.worker.trainer.close()
