"""How soon a process that has failed is replaced."""

from collections.abc import Iterable

_FIRST_S = 1.0
_LONGEST_S = 60.0


class Backoff:
    """At once the first time, and again once a replacement has lasted; else ever later."""

    def __init__(self) -> None:
        self.next_start_at = float("-inf")
        self._delay_s = 0.0

    def review(self, ready_ats: Iterable[float | None], now: float) -> None:
        """Given when each process that there is became ready."""
        if any(at is not None and self.next_start_at <= at <= now - _LONGEST_S for at in ready_ats):
            self._delay_s = 0.0

    def on_failure(self, now: float) -> None:
        self.next_start_at = now + self._delay_s
        self._delay_s = min(2 * self._delay_s or _FIRST_S, _LONGEST_S)
