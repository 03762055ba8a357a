"""How soon a process that has failed is replaced."""

_FIRST_S = 1.0
_LONGEST_S = 60.0


class Backoff:
    """At once the first time, and after one that had run for a good while; else ever later."""

    def __init__(self) -> None:
        self.next_start_at = float("-inf")
        self._delay_s = 0.0

    def on_failure(self, ready_at: float | None, now: float) -> None:
        if ready_at is not None and now - ready_at >= _LONGEST_S:
            self._delay_s = 0.0
        self.next_start_at = now + self._delay_s
        self._delay_s = min(2 * self._delay_s or _FIRST_S, _LONGEST_S)
