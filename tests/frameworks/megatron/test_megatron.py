"""MegatronState against megatron-core itself, with transformers as the oracle for the names."""

import importlib

import pytest
import torch

import spaces

pytestmark = pytest.mark.timeout(600)

TIED = {"share_embeddings_and_output_weights": True}
DROPOUT = {"hidden_dropout": 0.1, "attention_dropout": 0.1}
EXPERTS = {"num_moe_experts": 4, "options": {"names": "megatron"}}


def runs():
    """Only the ranks import this, since its stand-ins change torch."""
    return importlib.import_module("tests.frameworks.megatron.runs")


@pytest.fixture
def jobs(lab):
    found = {}

    def job(size):
        if size not in found:
            found[size] = lab.group(size)
        return found[size]

    return job


def train_and_save(me, root, settings, saving=None):
    """Gives the losses of the steps after the save, during which it is still being written."""
    me.run = runs().Run(**settings)
    me.run.train(0, 3)
    checkpoints = spaces.Checkpoints(root)
    checkpoints.save_async(me.run.state, 3, **saving or {})
    losses = me.run.train(3, 6)
    checkpoints.wait()
    return losses


def resume(me, root, settings):
    me.run = runs().Run(**settings, seed=1)
    assert spaces.Checkpoints(root).restore(me.run.state) == 3
    return me.run.train(3, 6)


def test_a_killed_run_resumes_with_the_same_losses(lab, tmp_path):
    settings = {"tp": 2, "dtype": torch.bfloat16, "adam": {"clip_grad": 1.0}, **DROPOUT}
    job = lab.group(4)
    expected = job.run(train_and_save, tmp_path, settings)
    for process in job:
        process.kill()
    assert lab.group(4).run(resume, tmp_path, settings) == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"pp": 2, "gpt": TIED, "dtype": torch.bfloat16},
        {"pp": 2, "chunks": 2, "num_layers": 4},
        {"overlap": True, "dtype": torch.bfloat16},
        {"distributed": False, "dtype": torch.float16, "adam": {"initial_loss_scale": 2.0**19}},
        {"distributed": False, "tp": 2, "options": {"names": "megatron"}},
    ],
    ids=["tied stages", "interleaved", "overlapped gather", "fp16", "own names"],
)
def test_each_mode_resumes_exactly_and_can_go_back(jobs, tmp_path, settings):
    def go_back(me):
        spaces.Checkpoints(tmp_path).restore(me.run.state)
        return me.run.train(3, 6)

    expected = jobs(2).run(train_and_save, tmp_path, settings | DROPOUT, {"overlap": True})
    assert jobs(2).run(resume, tmp_path, settings | DROPOUT) == expected
    assert jobs(2).run(go_back) == expected


@pytest.mark.parametrize("shared", [{}, {"gpt": TIED, "options": {"names": "megatron"}}])
def test_other_parallel_sizes_agree_to_rounding(jobs, tmp_path, shared):
    expected = jobs(4).run(train_and_save, tmp_path, {"tp": 2} | shared)[0]
    for size, settings in [(4, {"tp": 2, "pp": 2}), (4, {}), (2, {"pp": 2, "distributed": False})]:
        losses = jobs(size).run(resume, tmp_path, settings | shared)[0]
        assert losses == pytest.approx(expected, rel=1e-5)


def test_experts_move_between_expert_parallel_sizes(jobs, tmp_path):
    expected = jobs(2).run(train_and_save, tmp_path, EXPERTS | {"ep": 2})[0]
    assert jobs(2).run(resume, tmp_path, EXPERTS)[0] == pytest.approx(expected, rel=1e-5)


def test_a_routers_bias_is_kept_in_float32(jobs, tmp_path):
    settings = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}

    def check(me):
        one, two = (runs().Run(dtype=torch.bfloat16, **EXPERTS, **settings) for _ in range(2))
        saved, loaded = (run.model[0].module.module.decoder.layers[1].mlp for run in (one, two))
        saved.router.expert_bias.fill_(1.001)
        spaces.save(one.state, tmp_path)
        spaces.load(two.state, tmp_path)
        assert torch.equal(loaded.router.expert_bias, torch.full((4,), 1.001))

    jobs(2).run(check)


def logits_of(me, folder):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        return type(model).__name__, model(runs().batch(0)[:, :-1]).logits


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (
            "Llama",
            {"tp": 2, "gpt": {"rope_scaling": True, "rotary_base": 500000}, "kv_channels": 16},
        ),
        ("Llama", {"pp": 2, "gpt": TIED | {"seq_len_interpolation_factor": 2}}),
        ("Llama", {"tp": 2, "add_bias_linear": True, "rows": 128}),
        ("Qwen2", {"add_qkv_bias": True, "hetereogenous_dist_checkpoint": True}),
        ("Qwen3", {"tp": 2, "qk_layernorm": True}),
        ("Llama", {"tp": 2, "num_query_groups": 1}),
    ],
)
def test_transformers_gives_the_same_logits_from_an_export(jobs, tmp_path, kind, settings):
    def export(me):
        run = runs().Run(**settings)
        run.train(0, 2)
        spaces.save(run.state["model"], tmp_path, format="hf")
        return run.logits()

    def load(me):
        run = runs().Run(**settings | {"tp": 1, "pp": 1, "rows": 56, "seed": 1})
        spaces.load(run.state["model"], tmp_path, cast=True)
        return run.logits()

    expected = jobs(2).run(export)[-1]
    name, logits = jobs(2)[0].run(logits_of, tmp_path)
    assert name == f"{kind}ForCausalLM"
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(jobs(2).run(load)[0], expected, rtol=1e-4, atol=1e-4)


def test_readers_and_the_command_line_get_the_transformers_model(jobs, tmp_path):
    def publish(me):
        me.run, me.space = runs().Run(tp=2), spaces.Spaces("megatron")
        me.run.state.publish(me.space, "live.")
        me.run.train(0, 2)
        assert me.space.version == 2
        me.run.state.snapshot(me.space, "frozen.")
        spaces.save(me.run.state, tmp_path / "saved")
        return me.space.address, me.space.token, me.run.state.config, me.run.logits()

    def read(me, address, token, config, prefix):
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_config(config)
        with spaces.connect(address, token) as reader, torch.no_grad():
            assert not reader.pull(model, prefix).unused
            return model(runs().batch(0)[:, :-1]).logits

    def export(me):
        from spaces.cli import main

        with pytest.raises(SystemExit, match="0"):
            main(["export", str(tmp_path / "saved"), str(tmp_path / "hf")])
        return logits_of(me, tmp_path / "hf")[1]

    *trainer, expected = jobs(4).run(publish)[0]
    reader = jobs(2)[0]
    found = [reader.run(read, *trainer, prefix) for prefix in ("live.", "frozen.")]
    for logits in (*found, reader.run(export)):
        torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)
    jobs(4).run(lambda me: (me.space.close(), me.run.step(2)))


def test_a_run_moves_to_fsdp2_and_back_with_its_optimizer(jobs, tmp_path):
    settings = {"rows": 50}

    def start(me):
        me.run = runs().Run(tp=2, **settings)
        me.run.train(0, 2)
        spaces.Checkpoints(tmp_path).save(me.run.state, 2)
        return me.run.state.config, me.run.train(2, 6)

    def go_on_in_fsdp2(me, config):
        from torch.distributed.fsdp import fully_shard
        from transformers import AutoModelForCausalLM

        model = fully_shard(AutoModelForCausalLM.from_config(config))
        groups = [{"params": [p for p in model.parameters() if p.ndim == n]} for n in (1, 2)]
        optimizer = torch.optim.AdamW(groups, foreach=True)
        checkpoints = spaces.Checkpoints(tmp_path)
        state = {"model": model, "optimizer": optimizer}
        assert checkpoints.restore(state) == 2
        assert all(group["foreach"] for group in optimizer.param_groups)
        tokens = runs().batch(2)
        logits = model(tokens[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        checkpoints.save(state | {"other_framework": {"epoch": 1}}, 3)
        return loss.item()

    def come_back(me):
        with pytest.raises(spaces.SettingError, match=r"3 steps.*`increment`"):
            spaces.Checkpoints(tmp_path).restore(runs().Run(pp=2, **settings).state)
        run = runs().Run(pp=2, seed=1, options={"increment": 1}, **settings)
        assert spaces.Checkpoints(tmp_path).restore(run.state) == 3
        return run.train(3, 6)

    config, expected = jobs(4).run(start)[0]
    losses = [jobs(2).run(go_on_in_fsdp2, config)[0], *jobs(4).run(come_back)[0]]
    assert losses == pytest.approx(expected, rel=1e-5)


def test_megatrons_own_checkpoint_gives_its_weights(jobs, tmp_path):
    def check(me):
        from megatron.core import dist_checkpointing

        options = {"options": {"names": "megatron", "vocab_size": None}}
        run = runs().Run(tp=2, **options)
        run.train(0, 1)
        dist_checkpointing.save(run.model[0].sharded_state_dict(), str(tmp_path))
        runs().end_writers()
        expected, run = run.logits(), runs().Run(seed=1, **options)
        spaces.load(run.state["model"], tmp_path, strict=False)
        torch.testing.assert_close(run.logits(), expected, rtol=1e-4, atol=1e-4)

    jobs(2).run(check)


def test_extra_state_follows_its_layer_and_frozen_weights_are_kept(jobs, tmp_path):
    def change(model):
        for layer in model.decoder.layers:
            layer.mlp.linear_fc2.weight.requires_grad_(False)
            linear = layer.mlp.linear_fc1
            linear.scales = torch.zeros(1)
            linear.get_extra_state = lambda linear=linear: linear.scales
            linear.set_extra_state = lambda state, linear=linear: setattr(linear, "scales", state)

    def check(me):
        run = runs().Run(pp=2, change=change)
        (layer,) = run.model[0].module.decoder.layers
        layer.mlp.linear_fc1.scales = torch.ones(layer.layer_number + 1)
        spaces.save(run.state, tmp_path)
        expected, run = run.train(0, 2), runs().Run(tp=2, change=change, seed=1)
        spaces.load(run.state, tmp_path)
        layers = run.model[0].module.decoder.layers
        assert [layer.mlp.linear_fc1.scales.tolist() for layer in layers] == [[1] * 2, [1] * 3]
        assert run.train(0, 2) == pytest.approx(expected, rel=1e-5)

    jobs(2).run(check)


def test_what_cannot_be_handled_is_refused_by_name(jobs, tmp_path):
    def check(me):
        from spaces.integrations.megatron import MegatronState

        def add_gate(model):
            model.decoder.layers[0].mlp.linear_fc2.bias = torch.nn.Parameter(torch.ones(32))

        for name, settings in {
            "num_moe_experts=4": {"num_moe_experts": 4},
            "activation_func=gelu": {"activation_func": torch.nn.functional.gelu},
            "rotary_percent=0.5": {"gpt": {"rotary_percent": 0.5}},
            "down_proj.bias": {"change": add_gate},
            "optimizer='sgd'": {"adam": {"optimizer": "sgd"}, "distributed": False},
            "vocab_size": {"rows": 40},
        }.items():
            with pytest.raises(spaces.SettingError, match=name):
                runs().Run(**settings)
        run = runs().Run(dtype=torch.bfloat16, num_layers=4)
        with pytest.raises(spaces.SettingError, match="Pass the optimizer too"):
            MegatronState(run.model)
        with pytest.raises(spaces.ArgumentError, match="AdamW"):
            MegatronState(run.model, run.optimizer.optimizer)
        spaces.Checkpoints(tmp_path).save(run.state, 0)
        with pytest.raises(spaces.LayoutError, match=r"layers\.2"):
            spaces.Checkpoints(tmp_path).restore(runs().Run(pp=2).state)

    jobs(2).run(check)


def test_megatrons_own_objects_do_not_pass_for_whole(jobs, tmp_path):
    def check(me):
        with spaces.Spaces() as space:
            for split in ({"tp": 2}, {"pp": 2}):
                (model,) = runs().Run(**split).model
                for call in (space.snapshot, space.register_module):
                    with pytest.raises(spaces.LayoutError, match="split.*MegatronState"):
                        call(model)
                with pytest.raises(spaces.LayoutError, match="split.*MegatronState"):
                    spaces.save({"model": model}, tmp_path / "refused")
        spaces.save({"model": spaces.PerRank(model)}, tmp_path / "by rank")
        run = runs().Run()
        run.train(0, 1)
        spaces.save({"model": run.model[0]}, tmp_path / "whole")
        with pytest.raises(spaces.LayoutError, match="neither the moments.*MegatronState"):
            spaces.save({"model": run.model[0], "optimizer": run.optimizer}, tmp_path / "refused")

    jobs(2).run(check)
