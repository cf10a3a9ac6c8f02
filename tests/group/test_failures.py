"""The one rule for failure, in the cases that no single kind of call brings out."""

import logging
import os

import pytest
import torch

import spaces
from spaces.collectives import all_reduce, barrier
from spaces.group import base
from spaces.publish import mailbox
from spaces.space import rank_of
from spaces_core.faults import inject
from tests.events import eventually


def test_a_slow_rank_is_named_in_the_log_before_the_timeout(lab, caplog, monkeypatch):
    monkeypatch.setattr(base, "_SLOW_SECONDS", 0.0)
    space, _ = lab.space(2)
    with caplog.at_level(logging.WARNING, "spaces"), pytest.raises(spaces.PeerUnavailableError):
        barrier(space, timeout=1.5)
    (message,) = caplog.messages
    assert "for rank 1 in collective 1 (barrier)" in message


def test_a_failure_is_passed_on_unchanged_whatever_its_text(lab, tmp_path):
    text = "x" * 100 + os.fsdecode(b"\xff")

    def run(me):
        def fail():
            if me.rank == 2:
                raise spaces.LayoutError(text)

        with inject("save.write", fail), pytest.raises(spaces.LayoutError) as caught:
            spaces.save({"x": 1}, tmp_path, me.space)
        return str(caught.value), rank_of(me.space).store.manifest(0).names

    messages, names = zip(*lab.job(3).run(run))
    text = text.replace("\udcff", "\\udcff")
    assert messages == (f"Rank 2 gave up the save: {text}",) * 2 + (text,)
    assert [len(own) for own in names] == [1, 1, 1] and "xxx" not in str(names)


@pytest.mark.parametrize("route", ["direct", "stream"])
def test_a_rank_that_its_error_ends_still_says_why(lab, route):
    def fail(me):
        mailbox._LINGER_SECONDS = 60
        directory = rank_of(me.space).client.directory
        op = rank_of(me.space).client.begin()
        peers = directory.peers
        assert directory.wait_for(lambda: directory.names_of(peers[0]), op, watching=peers)
        with pytest.raises(spaces.DtypeError), me.space:
            all_reduce(me.space, None)

    space, [other] = lab.space(2, routes=[route])
    other.start(fail)
    with pytest.raises(spaces.DtypeError, match="Rank 1 gave up collective 1"):
        all_reduce(space, torch.ones(1))
    other.result()


def test_a_rank_that_ends_before_its_note_is_read_is_still_named(lab):
    def fail(me):
        with pytest.raises(spaces.LayoutError):
            all_reduce(me.space, None)

    space, [other] = lab.space(2, timeout=1000)
    other.run(fail)
    directory = rank_of(space).client.directory
    directory.watch(directory.peers)
    assert eventually(lambda: directory.names_of(directory.peers[1]))
    other.kill()
    with pytest.raises(spaces.PeerUnavailableError, match="Rank 1 "):
        all_reduce(space, torch.ones(1))


def test_an_unknown_argument_is_an_ordinary_type_error(space):
    with pytest.raises(TypeError, match="timeuot"):
        barrier(space, timeuot=1)
    barrier(space)
