"""Seconds as a weighted sum of amounts, fitted to a stream of noisy timings."""

from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from operator import mul
from statistics import median

import numpy as np

Amounts = Sequence[float]

_TIMINGS_PER_KIND = 5
_NUM_RATIOS = 15
_NUM_ERRORS = 256


class LinearFit:
    """The rates are proportions, which change seldom, times the machine's slowness, which drifts.

    The two are kept apart. If old timings were fitted beside new ones as they are, a machine that
    slowed down while its batch shrank would seem to show that tokens cost nothing.

    Timings are grouped by kind, and each kind speaks once, through the median of its last few. So a
    spike changes nothing, and a million timings of one kind do not drown the others.
    """

    def __init__(self, num_amounts: int) -> None:
        self._proportions: tuple[float, ...] = (0.0,) * num_amounts
        self._slowness = 1.0
        self._ratios = deque([1.0] * _NUM_RATIOS, maxlen=_NUM_RATIOS)
        # Each with the seconds that it would have taken at a slowness of 1.
        self._kinds: dict[Hashable, deque[tuple[Amounts, float]]] = defaultdict(
            lambda: deque(maxlen=_TIMINGS_PER_KIND)
        )
        self._errors: deque[float] = deque(maxlen=_NUM_ERRORS)

    @property
    def rates(self) -> tuple[float, ...]:
        """Seconds a unit; never negative."""
        return tuple(each * self._slowness for each in self._proportions)

    @property
    def median_error(self) -> float | None:
        """Of recent predictions, each made before its timing was known, as a share of it."""
        return median(self._errors) if self._errors else None

    def observe(self, kind: Hashable, amounts: Amounts, seconds: float) -> None:
        if seconds <= 0:
            return
        if usual_s := self._usual_s(amounts):
            self._errors.append(abs(usual_s * self._slowness - seconds) / seconds)
            self._ratios.append(seconds / usual_s)
            self._slowness = median(self._ratios)
        self._kinds[kind].append((amounts, seconds / self._slowness))

    def refit(self) -> None:
        """Least squares on relative errors, dropping any amount whose rate comes out negative."""
        if not self._kinds:
            return
        rows, weights = [], []
        for timings in self._kinds.values():
            ranked = sorted(timings, key=lambda each: each[1] / (self._usual_s(each[0]) or 1))
            amounts, seconds = ranked[(len(ranked) - 1) // 2]
            rows.append([amount / seconds for amount in amounts])
            weights.append(len(ranked) / _TIMINGS_PER_KIND)
        matrix = np.array(rows) * np.array(weights)[:, None]
        scales = np.linalg.norm(matrix, axis=0)
        used = np.flatnonzero(scales)
        while (rates := np.linalg.lstsq(matrix[:, used] / scales[used], weights)[0]).min() < 0:
            used = np.delete(used, rates.argmin())
        solution = np.zeros(len(scales))
        solution[used] = rates / scales[used]
        self._proportions = tuple(solution.tolist())

    def _usual_s(self, amounts: Amounts) -> float:
        return float(sum(map(mul, self._proportions, amounts)))
