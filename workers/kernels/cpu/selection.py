"""Top-k and top-p without a sort. The loops have no branch that depends on the data."""

from typing import Any

import numpy as np

from twinpool.workers.kernels.cpu.jit import F32, I64, subroutine

_BELOW_ALL_RANKS = -(1 << 63)


@subroutine
def keep_best(
    ids: I64, count: int, scores: F32, weights: F32, by_weight: bool, target: float, ranks: I64
) -> int:
    """Keep, in order, the fewest best `ids` whose number or weight reaches `target`: at least one.

    It finds the rank of the last one kept by quickselect, and returns how many there are.
    """
    for index in range(count):
        ranks[index] = _rank(scores[ids[index]], ids[index])
    undecided, cutoff = count, _BELOW_ALL_RANKS
    while undecided:
        pivot = ranks[undecided // 2]
        reached = 0.0  # by the ranks from the pivot up
        for index in range(undecided):
            amount = weights[_id_of(ranks[index])] if by_weight else 1.0
            reached += amount * (ranks[index] >= pivot)
        is_enough = reached >= target
        if is_enough:
            cutoff = pivot
        else:
            target -= reached
        kept = 0
        for index in range(undecided):
            rank = ranks[index]
            ranks[kept] = rank
            kept += rank > pivot if is_enough else rank < pivot
        undecided = kept

    kept = 0
    for index in range(count):
        token_id = ids[index]
        ids[kept] = token_id
        kept += _rank(scores[token_id], token_id) >= cutoff
    return kept


@subroutine
def _rank(score: Any, token_id: int) -> int:
    """An integer that is larger for a higher score and, among equals, for a lower id."""
    bits = np.int64(np.float32(score + np.float32(0)).view(np.int32))  # adding 0 turns -0 into 0
    ordered = bits ^ (bits >> 31 & 0x7FFFFFFF)
    return int(ordered << 32 | 0xFFFFFFFF - token_id)


@subroutine
def _id_of(rank: int) -> int:
    return ~rank & 0xFFFFFFFF
