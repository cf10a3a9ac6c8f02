"""The manual's recipe on real Ray Train, with a worker that is killed.

This file is also the script that runs it, in namespaces in which Ray sees only loopback.
"""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
import torch

import spaces
from tests.test_ray import run_on_loopback

GUIDE = Path(__file__).parents[1] / "docs/guides/ray-train.md"
KILLED_IN = 5


def main(storage):
    import ray

    recipe = {"__name__": "recipe"}
    exec(GUIDE.read_text().split("```py3\n")[1].split("```")[0], recipe)
    train = recipe["train"]

    def watched(config):
        import ray.train

        rank, report = ray.train.get_context().get_world_rank(), ray.train.report
        marker = Path(storage, "killed")

        def run(name, seed, root):
            def note(metrics, **how):
                if "loss" in metrics:
                    with open(f"{storage}/{name}-{rank}", "a") as log:
                        print(json.dumps([metrics["step"], metrics["loss"]]), file=log)
                if name == "first" and rank == 1 and metrics["step"] == KILLED_IN:
                    marker.touch()
                    os.kill(os.getpid(), signal.SIGKILL)
                if name != "whole":
                    report(metrics, **how)

            ray.train.report = note
            torch.manual_seed(seed + rank)
            train(config | {"root": root})

        if marker.exists():
            run("second", 100, config["root"])
        else:
            run("whole", 0, f"{storage}/whole")
            run("first", 0, config["root"])

    ray.init(num_cpus=2, include_dashboard=False, object_store_memory=80 << 20)
    Path(storage, "result").write_text(recipe["fit"](watched, storage).checkpoint.path)


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_run_whose_worker_is_killed_has_the_same_losses(tmp_path):
    run_on_loopback("-m", "tests.test_ray_train", tmp_path)
    for rank in range(2):
        whole, first, second = (
            [json.loads(line) for line in (tmp_path / f"{name}-{rank}").read_text().splitlines()]
            for name in ("whole", "first", "second")
        )
        assert len(whole) == 8 and first == whole[: len(first)]
        # The save of the step in which the worker died may or may not have finished.
        assert second in (whole[KILLED_IN - 1 :], whole[KILLED_IN:])
    weights = []
    for path in ((tmp_path / "result").read_text(), tmp_path / "whole/step-8"):
        weights.append({"weight": torch.empty(1, 4)})
        spaces.load(weights[-1], path, prefix="model.")
    assert torch.equal(weights[0]["weight"], weights[1]["weight"])


if __name__ == "__main__":
    main(sys.argv[1])
