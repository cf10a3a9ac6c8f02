"""Lightning under FSDP2, and `track` with the closure that Lightning passes to a step."""

import os
import pickle

import pytest
import torch
from torch import nn

import spaces
from benchmarks import s3
from spaces.storage.locations import locate
from tests.checkpoint.stock import metadata, stock_load
from tests.ports import free_port
from tests.sources.pickles.test_unpickler import Call
from tests.sources.pickles.values import Config


@pytest.mark.parametrize("by_name", [False, True])
def test_readers_get_in_while_a_closure_runs(space, by_name):
    model, seen = nn.Linear(2, 1), []
    space.register_module(model)
    space.track(optimizer := torch.optim.AdamW(model.parameters()))

    def closure():
        seen.append(space.pull(nn.Linear(2, 1), timeout=5).version)
        (loss := model(torch.ones(2)).sum()).backward()
        return loss

    for _ in range(2):
        loss = optimizer.step(closure=closure) if by_name else optimizer.step(closure)
    assert seen == [0, 1] and space.version == 2 and loss.requires_grad
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    assert space.pull(nn.Linear(2, 1), timeout=5).version == 2


class Shifting(torch.optim.SGD):
    def step(self, closure):
        self.param_groups[0]["params"][0].data += 1
        return super().step(closure)


@pytest.mark.parametrize("kind", [torch.optim.LBFGS, Shifting])
def test_an_optimizer_that_may_write_first_keeps_readers_out(space, kind):
    model = nn.Linear(2, 1)
    space.register_module(model)
    space.track(optimizer := kind(model.parameters()))

    def closure():
        with pytest.raises(spaces.SpacesError, match="update"):
            space.pull(nn.Linear(2, 1), timeout=5)
        return torch.zeros(())

    optimizer.step(closure)
    assert space.version == 1


def fit(me, rank, world_size, port, folder, steps, resume=None, ours=True):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(rank))
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size), TORCHELASTIC_RUN_ID="test")
    os.environ.update(GROUP_RANK="0", LOCAL_WORLD_SIZE=str(world_size))
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.strategies import ModelParallelStrategy
    from torch.distributed.fsdp import fully_shard

    from spaces.integrations.lightning import PublishCallback, SpacesStrategy

    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.save_hyperparameters({"config": Config(), "out": folder})

        def configure_model(self):
            torch.manual_seed(0)
            self.layer = fully_shard(nn.Linear(4, 6), mesh=self.device_mesh["data_parallel"])

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.1)
            schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

        def training_step(self, batch):
            versions.append(space.version)
            return self.layer(batch).square().mean()

    spaces.init_distributed("gloo")
    kind, versions = SpacesStrategy if ours else ModelParallelStrategy, []
    with spaces.Spaces() as space:
        saving = ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_last=True)
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=world_size,
            strategy=kind(data_parallel_size=world_size, tensor_parallel_size=1),
            callbacks=[PublishCallback(space, every=2), saving],
            max_steps=steps,
            accumulate_grad_batches=2,
            logger=False,
            use_distributed_sampler=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(
            Net(), torch.utils.data.DataLoader(torch.ones(4, 4), sampler=range(4)), ckpt_path=resume
        )
        weight = space.get_tensor("layer.weight").local_copy()
        return [*versions[::2], space.version], weight, trainer.optimizers[0].param_groups[0]["lr"]


def run(lab, world_size, *arguments):
    ranks, port = [lab.process() for _ in range(world_size)], free_port()
    for rank, process in enumerate(ranks):
        process.start(fit, rank, world_size, port, *arguments)
    first, *_ = (process.result() for process in ranks)
    return first


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_run_resumes_on_another_world_size_and_publishes_its_steps(lab, tmp_path):
    versions, expected, rate = run(lab, 1, tmp_path / "straight", 5)
    assert versions == [0, 0, 2, 2, 4, 5]
    for name, ours in (("ours", True), ("stock", False)):
        run(lab, 2, tmp_path / name, 2, None, ours)
        last = tmp_path / name / "last.ckpt"
        if not ours:
            index, made = metadata(last), tmp_path / "made"
            index.extra, rest = Call(os.mkdir, str(made)), (last / "meta.pt").read_bytes()
            (last / ".metadata").write_bytes(pickle.dumps(index))
            torch.save(index.extra, last / "meta.pt")
            with pytest.raises(spaces.CheckpointError, match="posix.mkdir.*weights_only=False"):
                run(lab, 1, tmp_path / name, 4, last)
            (last / "meta.pt").write_bytes(rest)
        assert run(lab, 1, tmp_path / name, 4, last)[0] == [2, 2, 4]
        versions, weight, resumed = run(lab, 1, tmp_path / name, 5, last)
        assert versions == [4, 5] and resumed == rate and torch.equal(weight, expected)
        assert not (last / "meta.pt").exists()
    assert not made.exists()
    assert run(lab, 1, tmp_path / name, 4, tmp_path / name / "step=4.ckpt")[0] == [4]
    assert "optimizer_0.state.layer.bias.exp_avg" in stock_load(tmp_path / "ours" / "step=4.ckpt")


@pytest.mark.slow
@pytest.mark.skipif(not s3.is_installed(), reason=s3.MISSING)
def test_last_is_found_in_a_bucket_and_old_steps_are_deleted(lab, tmp_path, monkeypatch):
    def fit_in_turn(me, url):
        def fit_to(folder, steps):
            return fit(me, 0, 1, free_port(), folder, steps, "last")

        straight, first = fit_to(tmp_path, 5), fit_to(url, 2)
        # The last save of that run was at step 4.
        assert fit_to(tmp_path, 5)[0] == [4, 5]
        # This one is newer, but a crash has left it without its index.
        (locate(url) / "last-v7.ckpt" / "__0_0.distcp").replace(b"half")
        return straight, first, fit_to(url, 4), fit_to(url, 5)

    with s3.serve() as endpoint:
        for name, value in s3.client_environment(endpoint).items():
            monkeypatch.setenv(name, value)
        url = f"s3://{s3.BUCKET}/run"
        straight, first, second, third = lab.process().run(fit_in_turn, url)
        assert (first[0], second[0], third[0]) == ([0, 0, 2], [2, 2, 4], [4, 5])
        assert torch.equal(third[1], straight[1]) and third[2] == straight[2]
        spaces.open_checkpoint(f"{url}/step=4.ckpt").close()
        with pytest.raises(spaces.CheckpointError):
            spaces.open_checkpoint(f"{url}/step=2.ckpt")


def _with_lightning(model, space, folder):
    import lightning

    from spaces.integrations.lightning import PublishCallback

    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

        def training_step(self, batch):
            return self.model(batch, labels=batch).loss

    callbacks = [PublishCallback(space, every=2)]
    trainer = lightning.Trainer(accelerator="cpu", callbacks=callbacks, max_steps=3, barebones=True)
    trainer.fit(Net(), torch.utils.data.DataLoader(torch.arange(8)[None]))


@pytest.mark.slow
def test_followers_tell_a_finished_fit_from_one_that_has_raised(lab, tmp_path):
    from tests.integrations.test_trainer import fail_or_finish

    assert lab.process().run(fail_or_finish, tmp_path, _with_lightning) == [[3], "crash"]
