"""torchao's low-bit optimizers. The oracle is a run that never stopped."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

import spaces
from tests.adapters.models import fsdp1, grid, on_ranks
from tests.checkpoint.test_zero import zero

pytestmark = pytest.mark.slow
KINDS = ["AdamW8bit", "Adam4bit", "AdamWFp8"]
# On two or four ranks, each shard of these is whole blocks, or too small to be quantized. A first
# step would quantize the second on two ranks but not on four, where the third has an empty shard.
EVEN = [(64, 512), (64, 128), (3, 4096), (2, 8, 6, 5), (7,)]
# On two ranks, only one shard of the first is quantized, and a block spans two rows of the second.
UNEVEN = [(15, 512), (4, 2, 1088)]


def build(kind, shapes=EVEN, sharding=None, seed=0, dtype=torch.float32, **options):
    import torchao.optim

    torch.manual_seed(seed)
    model = nn.Module()
    for number, shape in enumerate(shapes):
        model.register_parameter(f"w{number}", nn.Parameter(torch.randn(shape, dtype=dtype)))
    if sharding == "hsdp":
        fully_shard(model, mesh=grid("replicate", "shard"))
    elif sharding in ("rows", "columns"):
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        place = lambda p: Shard(1) if sharding == "columns" and p.ndim in (2, 3) else None  # noqa: E731
        fully_shard(model, mesh=mesh, shard_placement_fn=place)
    algorithm = getattr(torchao.optim, kind, None) or getattr(torch.optim, kind)
    if sharding == "zero":
        optimizer = zero(model.parameters(), algorithm, lr=0.1, **options)
    else:
        optimizer = algorithm(model.parameters(), lr=0.1, **options)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    return {"model": model, "optim": optimizer, "schedule": scheduler}


def advance(state, steps):
    """The step runs eagerly, since compiling it for each shape would take minutes."""
    params = list(state["model"].parameters())
    with torch.compiler.set_stance("force_eager"):
        for _ in range(steps):
            for param in params:
                param.grad = param.detach() * param.detach() - 0.5
            state["optim"].step()
            state["schedule"].step()
    return torch.cat([getattr(p, "full_tensor", p.detach)().detach().flatten() for p in params])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_process_resumes_exactly(tmp_path, kind, dtype):
    advance(state := build(kind, dtype=dtype), 2)
    spaces.save(state | {"optim": state["optim"].state_dict()}, tmp_path / "dict")
    future = spaces.save_async(state, tmp_path / "object")
    expected = advance(state, 2)
    future.result()
    for name in ("object", "dict"):
        for new in (build(kind, seed=1, dtype=dtype), state):
            assert not spaces.load(new, tmp_path / name).missing
            assert torch.equal(advance(new, 2), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_whole_blocks_resume_under_any_sharding(group, tmp_path, kind):
    def first(me):
        advance(state := build(kind, sharding="rows"), 2)
        with pytest.raises(spaces.LayoutError, match="Put the optimizer itself"):
            spaces.save(state["optim"].state_dict(), tmp_path / "dict")
        spaces.save_async(state, tmp_path / "two", policy="in_place").result()
        return advance(state, 2)

    def second(me, sharding):
        state = build(kind, sharding=sharding, seed=1)
        assert not spaces.load(state, tmp_path / "two").unused
        advance(state, 1)
        spaces.save(state, tmp_path / sharding)
        return advance(state, 1)

    expected = group(2).run(first)[0]
    for sharding in ("rows", "hsdp", "zero"):
        assert all(torch.equal(result, expected) for result in group(4).run(second, sharding))
        spaces.load(alone := build(kind, seed=2), tmp_path / sharding)
        assert torch.equal(advance(alone, 1), expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sharding", ["rows", "columns"])
def test_other_shards_resume_only_as_they_were(group, tmp_path, kind, sharding):
    def run(me):
        advance(state := build(kind, UNEVEN, sharding), 2)
        spaces.save(state, tmp_path)
        assert not spaces.load(new := build(kind, UNEVEN, sharding, seed=1), tmp_path).unused
        assert torch.equal(advance(new, 2), advance(state, 2))

    group(2).run(run)
    before = advance(alone := build(kind, UNEVEN, seed=1), 0)
    with pytest.raises(spaces.LayoutError, match="not changed.*world size that saved it"):
        spaces.load(alone, tmp_path)
    assert torch.equal(advance(alone, 0), before)


def test_columns_of_whole_blocks_reshard_and_a_split_block_is_refused(group, tmp_path):
    def run(me):
        spaces.load(state := build("Adam4bit", [(16, 512)], "columns", seed=1), tmp_path / "fits")
        for sharding in ("rows", "columns"):
            with pytest.raises(spaces.LayoutError, match="blocks of 128"):
                spaces.load(build("Adam4bit", [(130, 64)], sharding), tmp_path / "split")
        return advance(state, 1)

    for name, shape in ("split", (130, 64)), ("fits", (16, 512)):
        advance(state := build("Adam4bit", [shape]), 1)
        spaces.save(state, tmp_path / name)
    assert torch.equal(group(2).run(run)[1], advance(state, 1))


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_published_and_loaded_live(group, kind):
    def scenario(space):
        state = build(kind, EVEN + UNEVEN, "rows")
        space.register_module(state["model"], "model.")
        views = space.register_optimizer(state["model"], state["optim"])
        advance(state, 2)
        assert views["state"]["w0"]["exp_avg"]["codes"].shape[0] == 64
        new = build(kind, EVEN + UNEVEN, "rows", seed=1)
        spaces.load({key: new[key] for key in ("model", "optim")}, space)
        # A scheduler's change is published with the next step.
        new["optim"].param_groups[0]["lr"].copy_(state["optim"].param_groups[0]["lr"])
        dist.barrier()
        assert torch.equal(advance(new, 1), advance(state, 1))

    on_ranks(group(2), scenario)


def test_another_optimizer_is_refused_but_full_precision_state_is_kept(tmp_path):
    advance(state := build("AdamW8bit"), 1)
    spaces.save(state, tmp_path)
    for kind, options, message in [
        ("AdamW4bit", {}, "quantized in another way"),
        ("AdamWFp8", {}, "quantized in another way"),
        ("AdamW8bit", {"block_size": 128}, "block_size=128"),
        ("Adam8bit", {}, "saved by AdamW"),
        ("AdamW", {}, "torchao's low-bit"),
    ]:
        with pytest.raises(spaces.LayoutError, match=message):
            spaces.load(build(kind, **options), tmp_path, cast=True)
    advance(full := build("AdamW"), 2)
    spaces.save({key: full[key] for key in ("model", "optim")}, tmp_path)
    spaces.load({key: state[key] for key in ("model", "optim")}, tmp_path)
    torch.testing.assert_close(advance(state, 1), advance(full, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_moments_come_back_on_their_parameters_gpu(tmp_path, kind):
    advance(state := build(kind), 1)
    spaces.save(state, tmp_path / "cpu")
    (moved := build(kind, seed=1))["model"].cuda()
    spaces.load(moved, tmp_path / "cpu")
    assert moved["optim"].state[moved["model"].w0]["exp_avg"].codes.is_cuda
    spaces.save_async(moved, tmp_path / "gpu").result()
    spaces.load(new := build(kind, seed=2), tmp_path / "gpu")
    assert torch.equal(advance(new, 1), advance(state, 1))


def test_fsdp1_is_refused(group, tmp_path):
    def run(me):
        from torchao.optim import AdamW8bit

        model = fsdp1(nn.Linear(128, 128, bias=False), use_orig_params=True)
        optimizer = AdamW8bit(model.parameters())
        model(torch.ones(128)).sum().backward()
        with torch.compiler.set_stance("force_eager"):
            optimizer.step()
        with pytest.raises(spaces.LayoutError, match="Use fully_shard"):
            spaces.save({"model": model, "optim": optimizer}, tmp_path)

    group(2).run(run)
