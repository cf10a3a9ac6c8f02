"""How far a trainer is, as a follower sees it at one moment. It makes no call."""

from __future__ import annotations

from math import inf

from spaces_client.lookup import Directory, Endings, Selection


class Standing:
    """The trainer is the other ranks that hold a part of the selection.

    So a rank that only reads, such as another follower in the same space, keeps no loop running.
    Until a rank holds a part, all other ranks count.
    """

    def __init__(self, directory: Directory, endings: Endings, selection: Selection) -> None:
        peers, self.run_id = directory.peers, directory.roster.id
        others = [peer for peer in peers if peer.own is None]
        # These come before the versions, so that no version of a finished rank is missed.
        finals = {peer: state for peer in others if (state := endings.final_state(peer))}
        unheard = {p for p in finals if p.state.manifest_version < finals[p].manifest_version}
        silent = {peer for peer in peers if peer.last_error is not None}
        is_first_look = any(peer.answered < 0 for peer in others)
        newest = selection.newest(peers)
        # A rank has gone before its last changes were fetched, so only its own version is known.
        newest |= {peer: finals[peer].version for peer in unheard & silent if peer in newest}

        self.has_holders = bool(newest)
        trainer = [peer for peer in others if peer in newest or not newest]
        finished = {p for p in trainer if p in finals and (p in silent or p not in unheard)}
        # The ranks that do not answer: those that had not finished, and those that had.
        self.lost = [peer for peer in trainer if peer in silent - finished]
        self.departed = [peer for peer in trainer if peer in silent & finished]
        self.is_running = not trainer or len(finished) + len(self.lost) < len(trainer)
        # The newest version that can be read now.
        self.readable = selection.highest({p: v for p, v in newest.items() if p not in silent})
        # The version beyond which this run cannot go. It is infinite while enough ranks run.
        reach = {p: v if p in finished else inf for p, v in newest.items() if p not in self.lost}
        self.last = selection.highest(reach)
        # False if some rank has yet to answer, or if a new job has come up meanwhile.
        self.is_valid = not is_first_look and peers is directory.peers
