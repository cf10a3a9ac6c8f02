"""Text from a peer, a file or a path stays text in every command, in its errors and in its logs."""

import json
import logging
import warnings

import pytest
import torch
from safetensors.torch import save_file

import spaces as library
from spaces.cli import selection
from spaces.reader import client_of_reader
from spaces.sources.space_catalog import SpaceCatalog
from spaces.space import rank_of
from tests.cli.conftest import Shell

# Terminal codes in 7 and 8 bits, a forged line, a bidi override, and markup that rich refuses.
ODD = "\x1b]0;title\x07\x9b2J\r\nforged\u202e[bold]:x:[/red]"
SHOWN = r"\x1b]0;title\x07\x9b2J\r\nforged\u202e[bold]:x:[/red]"


def check(outcome, status=0):
    """Gives all that a command has printed, once it is seen to be text."""
    text = outcome.out + outcome.err
    assert outcome.status == status and "Traceback" not in text, outcome
    assert text.replace("\n", "").isprintable() and "\nforged" not in text, outcome
    return text


def test_every_command_shows_a_spaces_names_as_text(spaces, lab, tmp_path):
    (holder,) = lab.job(1, name=ODD)
    state = {f"../{ODD}": torch.ones(2), "value": {ODD: [ODD]}}
    holder.run(lambda me: me.space.register_state_dict(state) and None)
    address = holder.run(lambda me: me.space.address)
    (folder := tmp_path / ODD.replace("/", "")).mkdir()
    save_file({"other": torch.ones(2)}, tmp_path / "other.safetensors")
    for command in (
        ["ls", address],
        ["top", address, "--once", "--interval", 0.01],
        ["locality", address, "../*"],
        ["get", address, f"value.{ODD}"],
        ["get", address, f"../{ODD}", "-o", folder / "w.safetensors"],
        ["ls", folder / "w.safetensors"],
    ):
        assert SHOWN in check(spaces(*command)), command
        check(spaces(*command, "--json"))
    assert SHOWN in check(spaces("diff", address, tmp_path / "other.safetensors"), 1)
    check(spaces("doctor", address))
    assert "forged" in check(spaces("export", address, folder / "model"))
    assert "forged" in check(spaces("verify", folder / "model", folder / "missing"), 1)
    written = {path.name for path in tmp_path.rglob("*") if path.is_file()}
    assert written == {"other.safetensors", "w.safetensors", "model.safetensors"}


def test_top_names_a_rank_whose_metrics_are_malformed(spaces, lab):
    def spoil(me):
        store = rank_of(me.space).store
        metrics = store.metrics() | {"version": float("nan")} if me.rank else {}
        store.metrics = lambda: metrics
        return me.space.address

    address, _ = lab.job(2).run(spoil)
    ranks = spaces("top", address, "--once", "--interval", 0.01, "--json").json()["ranks"]
    assert list(ranks.values()) == [{"error": "its metrics are malformed"}] * 2


def test_errors_show_arguments_and_files_as_text(spaces, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": ODD}))
    row = {"sweep": "s", "part": [1, 1], "total": 1, "inputs": {}, "skipped": {}}
    (tmp_path / "part.json").write_text(json.dumps(row | {"rows": [{"ranks": ODD}]}))
    for command in (
        [ODD],
        ["ls", f"--{ODD}"],
        ["ls", tmp_path / ODD],
        ["serve", tmp_path / ODD],
        ["plan", tmp_path / ODD, "--sweep"],
        ["plan", tmp_path, "--sweep"],
        ["plan", tmp_path / "part.json", "--merge"],
    ):
        assert check(spaces(*command), 2).count("\n") == 1


def test_logs_warnings_and_tracebacks_of_other_libraries_are_text(lab):
    def sabotage(me):
        def complain(*_):
            logging.getLogger("elsewhere").warning("%s", ODD)
            warnings.warn(ODD, stacklevel=1)
            raise ZeroDivisionError(ODD)

        library.cli.options.take_address = complain

    shell = Shell(lab.process())
    shell.process.run(sabotage)
    status, _, err = shell("ls")
    assert status == 2 and err.count(r"\x1b]0;title\x07\x9b2J") == 3
    assert err.replace("\n", "").isprintable()


def test_the_librarys_errors_are_text_in_any_program(tmp_path):
    with pytest.raises(library.SpacesError) as caught:
        library.load({}, tmp_path / "\x1b[2J\u202e")
    assert r"\x1b[2J\u202e" in str(caught.value)


def test_a_rank_that_falls_silent_is_never_passed_over(spaces, lab):
    job = lab.job(2)
    job.run(lambda me: me.space.register(f"w{me.rank}", torch.ones(2)) and None)
    address = job[0].run(lambda me: me.space.address)
    client = client_of_reader(lab.keep(library.connect(address)))
    catalog = SpaceCatalog(client.directory, client.locator).survey(client.begin())
    job[1].kill()
    client.directory.refresh(client.directory.peers, client.begin())
    with pytest.raises(library.PeerUnavailableError, match=r"Rank 1 at .* is silent"):
        selection.Selection("", (), False).views(catalog, client.begin())
    assert "Rank 1" in spaces("diff", address, address).failure()
    assert "'w1' may be one of them" in spaces("get", address, "w1").failure()
    assert spaces("get", address, "w0", "--json").json()["values"] == [1, 1]
