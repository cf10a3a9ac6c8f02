"""examples/restart_from_memory.py under torchrun: a rank is killed, and then a host is lost."""

import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import torch

import spaces
from spaces.adapters import companions
from spaces.checkpoint.memory import files
from tests.checkpoint.memory.jobs import files_in
from tests.models import save_first_layers

EXAMPLE = Path(__file__).parents[3] / "examples" / "restart_from_memory.py"


def save_tiny_llama(folder):
    """Its tokenizer takes a text byte by byte."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: at for at, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=256, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)


def losses(text):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+)", text)}


def never_stopped(me, arguments):
    import io
    import runpy
    from contextlib import redirect_stdout

    sys.argv = [str(EXAMPLE), *arguments]
    with redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    return losses(output.getvalue())


def test_the_tokenizer_stays_with_a_model_in_memory(root, memory, tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    save_tiny_llama(tmp_path)
    checkpoints = spaces.Checkpoints(root, memory=memory)
    checkpoints.save_async(AutoModelForCausalLM.from_pretrained(tmp_path), 1, persist=False)
    checkpoints.persist()
    for load in checkpoints.restore, lambda model: spaces.load(model, root / "step-1"):
        load(model := AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path)))
        kept = companions.kept(model).files()["tokenizer.json"]
        assert kept == (tmp_path / "tokenizer.json").read_bytes()


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "save_model",
    [
        pytest.param(save_tiny_llama, marks=pytest.mark.slow),
        pytest.param(
            save_first_layers,
            marks=[
                pytest.mark.download,
                pytest.mark.skipif("REAL_MODEL" not in os.environ, reason="set REAL_MODEL=1"),
            ],
        ),
    ],
)
def test_a_kill_and_a_lost_host_change_no_loss(lab, cluster, root, tmp_path, save_model):
    first, second = cluster(2, 3 << 30)
    save_model(tmp_path / "model")
    arguments = ["--model", str(tmp_path / "model"), "--steps=16", "--every=5"]
    reference = lab.group(2)
    for process in reference:
        process.run(lambda me: setattr(files, "DEFAULT", tmp_path))
        process.start(never_stopped, [str(tmp_path / "reference"), *arguments])

    # Both agents write to one pipe, since rank 0 may be on either host.
    reading, writing = os.pipe()
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:
        output, agents = stack.enter_context(open(reading)), []
        for machine in first, second:
            timing = "last_call_timeout=8,keep_alive_interval=1,keep_alive_max_attempt=5"
            command = machine.command(
                *(sys.executable, "-m", "torch.distributed.run", "--nnodes=1:2"),
                *("--max-restarts=4", "--rdzv-backend=c10d", "--rdzv-id=run"),
                f"--rdzv-endpoint={first.host.address}:29400",
                f"--rdzv-conf=is_host={int(machine is first)},{timing}",
                *(f"--local-addr={machine.host.address}", EXAMPLE, root, *arguments),
            )
            agents.append(
                stack.enter_context(subprocess.Popen(command, stdout=writing, env=environment))
            )
            stack.callback(agents[-1].terminate)
        os.close(writing)

        def read_until(words):
            text = ""
            while words not in text:
                text += (line := output.readline())
                assert line, text
            return text

        def rank_on_second(text):
            pids = map(int, re.findall(r"kill -9 (\d+)", text))
            return next(pid for pid in pids if parent_of(pid) == agents[1].pid)

        text = read_until("step 4:")
        os.kill(rank_on_second(text), signal.SIGKILL)
        text += (since := read_until("step 9:"))
        rank = rank_on_second(since)
        agents[1].kill()
        os.kill(rank, signal.SIGKILL)
        text += read_until("persisted step 16")
        assert agents[0].wait() == 0

    before, *later = re.split(r"resumed from step (\d+) in memory on (\d) ranks", text)
    (killed, two, between), (lost, one, after) = later[:3], later[3:]
    assert (two, one) == ("2", "1")
    assert max(losses(before)) - int(killed) <= 1 and max(losses(between)) - int(lost) <= 2
    expected = reference[0].result()
    assert losses(before + between).items() <= expected.items()
    assert losses(after) == pytest.approx({s: expected[s] for s in range(int(lost) + 1, 17)}, 1e-4)
    assert spaces.Checkpoints(root).steps() == [10, 15, 16] and not files_in(first.shm)


def parent_of(pid):
    with suppress(FileNotFoundError):
        return int(Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[1])
    return None
