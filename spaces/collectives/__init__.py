"""Collectives that are made of a space's reads. Every rank calls them in the same order."""

from spaces.collectives.exchange import Request, all_to_all
from spaces.collectives.gather import all_gather
from spaces.collectives.ranks import balanced_split, barrier, rank0_print
from spaces.collectives.reduce import all_reduce, reduce_scatter

__all__ = [
    "Request",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "balanced_split",
    "barrier",
    "rank0_print",
    "reduce_scatter",
]
