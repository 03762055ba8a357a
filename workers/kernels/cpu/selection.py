"""Top-k and top-p without a sort: a cheap floor drops most ids, and quickselect settles the rest.

Each filter leaves the ids that it keeps at the front of `ids`, in order, and returns their number.
"""

import math
from typing import Any

import numpy as np

from twinpool.workers.kernels.cpu.jit import F32, I64, subroutine
from twinpool.workers.kernels.cpu.vector import largest

_BELOW_ALL_RANKS = -(1 << 63)


@subroutine
def top_k(ids: I64, scores: F32, num_ids: int, k: int, spare: I64) -> int:
    """Chooses among all the ids below `num_ids`, whatever `ids` held."""
    for token_id in range(num_ids):
        ids[token_id] = token_id
    if k == num_ids:
        return k
    # Each of k groups has a score that reaches the least of their maxima.
    floor, group_size = math.inf, num_ids // k
    for group in range(k):
        floor = min(floor, largest(scores + group * group_size, group_size))
    count = at_least(ids, num_ids, scores, floor)
    return _keep_best(ids, count, scores, scores, False, float(k), spare)


@subroutine
def top_p(ids: I64, count: int, scores: F32, weights: F32, p: float, spare: I64) -> int:
    whole = total(ids, count, weights)
    # All the ids below this floor together weigh less than what may be left out.
    count = at_least(ids, count, weights, (1 - p) * whole / count)
    return _keep_best(ids, count, scores, weights, True, p * whole, spare)


@subroutine
def at_least(ids: I64, count: int, values: F32, floor: float) -> int:
    kept = 0
    for index in range(count):
        token_id = ids[index]
        ids[kept] = token_id
        kept += values[token_id] >= floor  # no branch, which would be mispredicted
    return kept


@subroutine
def total(ids: I64, count: int, weights: F32) -> float:
    result = 0.0
    for index in range(count):
        result += weights[ids[index]]
    return result


@subroutine
def _keep_best(
    ids: I64, count: int, scores: F32, weights: F32, by_weight: bool, target: float, ranks: I64
) -> int:
    """The fewest best ids whose number, or weight, reaches `target`: at least one."""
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
