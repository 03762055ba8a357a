"""Sampling on the device, a batch at once. Only the chosen ids and their logprobs come back.

What to skip is decided from the host's copy of the rules, so nothing waits for the device until
the results are read.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from twinpool.workers.engine.step import Draw, Sample
from twinpool.workers.kernels.draws import MAX_SCORE, Draws, flatten

# Weights are summed as integers. A GPU adds floats in no fixed order, so their running sum could
# differ from run to run, or rise at a token that has no weight.
_WEIGHT_OF_BEST = 2.0**40


@dataclass(frozen=True)
class Chosen:
    """A batch's results, still on the device."""

    nums_top: list[int]
    is_finite: Tensor  # [row]
    ids: Tensor  # [row, 1 + top]: the token, and then the likeliest ones
    logprobs: Tensor | None  # of those ids; None if no row asks

    def read(self) -> list[Sample | None]:
        all_logprobs = [] if self.logprobs is None else self.logprobs.tolist()
        samples: list[Sample | None] = []
        rows = zip(self.nums_top, self.is_finite.tolist(), self.ids.tolist(), strict=True)
        for row, (num_top, is_finite, ids) in enumerate(rows):
            if not is_finite:
                samples.append(None)
            elif num_top < 0:
                samples.append(Sample(ids[0]))
            else:
                chosen, *top = zip(ids, all_logprobs[row], strict=True)
                samples.append(Sample(*chosen, tuple(top[:num_top])))
        return samples


def sample(logits: Tensor, draws: Sequence[Draw]) -> Chosen:
    vocab_size, device = logits.shape[1], logits.device
    flat = flatten(draws, vocab_size)
    rules = flat.rules
    is_finite = logits.isfinite().all(dim=1)
    logits = logits.float().where(is_finite.unsqueeze(1), 0)
    is_padding = torch.arange(vocab_size, device=device) >= _column(rules["num_ids"], device)

    scores = logits.masked_fill(is_padding, -math.inf)
    if len(flat.edits):
        _edit(scores, flat)
    peak, ids = scores.max(dim=1, keepdim=True)  # the first of equals
    if rules["inverse_temperature"].any():
        is_random = (_column(rules["inverse_temperature"], device) > 0) & (peak > -math.inf)
        ids = _draw(scores, peak, rules).where(is_random, ids)

    nums_top = rules["num_top"].tolist()
    if max(nums_top) > 0:
        top = _likeliest(logits.masked_fill(is_padding, -math.inf), max(nums_top))
        ids = torch.cat([ids, top], dim=1)
    logprobs = logits.log_softmax(dim=1).gather(1, ids) if max(nums_top) >= 0 else None
    return Chosen(nums_top, is_finite, ids, logprobs)


def _edit(scores: Tensor, flat: Draws) -> None:
    rows = np.repeat(np.arange(len(flat.rules)), flat.rules["num_edits"])
    places = _column(rows * scores.shape[1] + flat.edits["id"], scores.device)
    bias, repetition, penalty = (
        _column(flat.edits[field], scores.device) for field in ("bias", "repetition", "penalty")
    )
    edited = scores.take(places).double() + bias
    edited = torch.where(edited > 0, edited / repetition, edited * repetition)
    edited = edited.clamp(-MAX_SCORE, MAX_SCORE) - penalty
    scores.view(-1).index_copy_(0, places.flatten(), edited.float().flatten())


def _draw(scores: Tensor, peak: Tensor, rules: NDArray[Any]) -> Tensor:
    inverse_temperature, min_p, top_k, top_p, uniform = (
        _column(rules[field], scores.device)
        for field in ("inverse_temperature", "min_p", "top_k", "top_p", "uniform")
    )
    ratios = ((scores - peak) * inverse_temperature.float()).exp()
    # The comparison also drops the NaN of a row that is greedy or wholly banned.
    weights = (ratios.where(ratios >= min_p.float(), 0) * _WEIGHT_OF_BEST).long()

    if (rules["top_k"] < rules["num_ids"]).any() or (rules["top_p"] < 1).any():
        order = scores.argsort(dim=1, descending=True, stable=True)
        places = torch.arange(scores.shape[1], device=scores.device)
        ranked = weights.gather(1, order).where(places < top_k, 0)
        target = (top_p * ranked.sum(dim=1, keepdim=True)).ceil().long().clamp(min=1)
        weights.scatter_(1, order, ranked.where(ranked.cumsum(dim=1) - ranked < target, 0))

    total = weights.sum(dim=1, keepdim=True)
    point = (uniform * total).long().minimum(total - 1)
    return torch.searchsorted(weights.cumsum(dim=1), point, right=True)


def _likeliest(logits: Tensor, count: int) -> Tensor:
    """`topk` breaks ties anyhow, and 16-bit logits often tie, so the id is made part of the key."""
    bits = (logits + 0.0).view(torch.int32)  # adding 0 turns -0 into 0
    ordered = torch.where(bits < 0, bits.bitwise_xor(0x7FFFFFFF), bits).long()
    keys = ordered * 2**32 - torch.arange(logits.shape[1], device=logits.device)
    return keys.topk(count, dim=1).indices


def _column(values: NDArray[Any], device: torch.device) -> Tensor:
    return torch.from_numpy(values.copy()).to(device).unsqueeze(1)
