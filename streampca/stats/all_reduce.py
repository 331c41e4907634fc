"""Merging the moments of several processes, so that each gets the same result."""

import hashlib
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from streampca.backends.gpu.collectives import RankGroup
from streampca.errors import StreamPCAError
from streampca.stats.moments import Moments


class RankState(NamedTuple):
    """What one rank contributes."""

    # The rows that no other rank has.
    local: Moments
    # The result of the last all_reduce, which other ranks may have too.
    shared: Moments | None
    # The digest of the state that ``local`` continues from.
    initial_digest: str | None
    # The message of an error that the rank has yet to raise, or "".
    error: str


def compute_digest(moments: Moments) -> str | None:
    """Identify a state by its counts and mean. None if it has no rows."""
    if not moments.count:
        return None
    state = moments.scatter_state
    values = np.r_[state.count, state.weight, state.origin, state.offset]
    return hashlib.sha256(values.tobytes()).hexdigest()


def merge_rank_states(own: RankState, group: Any) -> Moments:
    """Return the shared moments plus the local moments of every rank, merged in rank order.

    Every rank sees the same values, so either all of them raise or none does.
    """
    ranks = RankGroup(group, own.local.scatter_state.matrix)

    def broadcast_moments(summary: Moments, own_moments: Moments | None, rank: int) -> Moments:
        matrix = own_moments and own_moments.scatter_state.matrix
        return _replace_matrix(summary, ranks.broadcast_matrix(matrix, summary.n_features, rank))

    no_matrix = np.empty((0, 0))
    local, shared = (each and _replace_matrix(each, no_matrix) for each in (own.local, own.shared))
    states = ranks.gather_objects(own._replace(local=local or Moments(), shared=shared))
    _check_rank_states(states)
    total = own.shared or Moments()
    holders = [(rank, state.shared) for rank, state in enumerate(states) if state.shared]
    if 0 < len(holders) < len(states):
        total = broadcast_moments(holders[0][1], own.shared, holders[0][0])
    for rank, state in enumerate(states):
        if state.local.n_features:
            total += broadcast_moments(state.local, own.local, rank)
    return replace(total, shared_digest=compute_digest(total))


def _replace_matrix(moments: Moments, matrix: Any) -> Moments:
    """Segments are left out, because a state without them is one segment."""
    return replace(
        moments, scatter_state=replace(moments.scatter_state, matrix=matrix), segments=()
    )


def _check_rank_states(states: list[RankState]) -> None:
    shared_digests = {state.shared.shared_digest for state in states if state.shared}
    if len(shared_digests) > 1:
        raise StreamPCAError(
            "The ranks have different results from an earlier all_reduce, so rows could be counted "
            "twice. Pass the same group to every call."
        )
    first_ranks = {s.shared.shared_digest: rank for rank, s in enumerate(states) if s.shared}
    for rank, state in enumerate(states):
        if state.error:
            raise StreamPCAError(f"Rank {rank}: {state.error}")
        for digest in filter(None, (state.initial_digest, state.local.shared_digest)):
            if (other_rank := first_ranks.setdefault(digest, rank)) != rank:
                raise StreamPCAError(
                    f"Ranks {other_rank} and {rank} continue from states that have rows in common, "
                    "which would be counted twice. Continue from a state that was saved directly "
                    "after all_reduce, or load the same state on one rank only."
                )
