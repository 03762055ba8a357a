"""Seconds as a weighted sum of amounts, fitted to a stream of noisy timings."""

from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from operator import mul
from statistics import median

import numpy as np

Amounts = Sequence[float]

_TIMINGS_PER_KIND = 5
_HALF_LIFE_S = 3.0  # of observed time, so that an idle worker forgets nothing
_LEAST_WEIGHT = 0.05
_NUM_ERRORS = 256


@dataclass
class _Kind:
    timings: deque[tuple[Amounts, float]] = field(
        default_factory=lambda: deque(maxlen=_TIMINGS_PER_KIND)
    )
    seen_at_s: float = 0.0


class LinearFit:
    """Timings are grouped by kind, and each kind speaks once, through the median of its last few.

    So a spike changes nothing, a lasting slowdown is followed within a few timings, and a million
    timings of one kind do not drown the others. A kind that is not seen fades, but never away: it
    may be the only evidence for one of the rates.
    """

    def __init__(self, num_amounts: int) -> None:
        self.rates: tuple[float, ...] = (0.0,) * num_amounts  # seconds a unit; never negative
        self._kinds: dict[Hashable, _Kind] = {}
        self._observed_s = 0.0
        self._errors: deque[float] = deque(maxlen=_NUM_ERRORS)

    @property
    def median_error(self) -> float | None:
        """Of recent predictions, each made before its timing was known, as a share of it."""
        return median(self._errors) if self._errors else None

    def predict(self, amounts: Amounts) -> float:
        return float(sum(map(mul, self.rates, amounts)))

    def observe(self, kind: Hashable, amounts: Amounts, seconds: float) -> None:
        if seconds <= 0:
            return
        if predicted := self.predict(amounts):
            self._errors.append(abs(predicted - seconds) / seconds)
        self._observed_s += seconds
        group = self._kinds.setdefault(kind, _Kind())
        group.timings.append((amounts, seconds))
        group.seen_at_s = self._observed_s

    def refit(self) -> None:
        """Least squares on relative errors, dropping any amount whose rate comes out negative."""
        if not self._kinds:
            return
        rows, weights = [], []
        for group in self._kinds.values():
            ranked = sorted(group.timings, key=lambda each: each[1] / (self.predict(each[0]) or 1))
            amounts, seconds = ranked[(len(ranked) - 1) // 2]
            rows.append([amount / seconds for amount in amounts])
            freshness = 0.5 ** ((self._observed_s - group.seen_at_s) / _HALF_LIFE_S)
            weights.append(max(freshness, _LEAST_WEIGHT) * len(ranked) / _TIMINGS_PER_KIND)
        matrix = np.array(rows) * np.array(weights)[:, None]
        scales = np.linalg.norm(matrix, axis=0)
        used = np.flatnonzero(scales)
        while (rates := np.linalg.lstsq(matrix[:, used] / scales[used], weights)[0]).min() < 0:
            used = np.delete(used, rates.argmin())
        solution = np.zeros(len(scales))
        solution[used] = rates / scales[used]
        self.rates = tuple(solution.tolist())
