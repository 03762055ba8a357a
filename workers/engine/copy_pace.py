"""How much KV can be copied out between two steps without its streams feeling it."""

from twinpool.workers.engine.step import Plan

_FIRST_BYTE_S = 1e-9
_SHARE_OF_A_STEP = 0.25
_LEAST_TOKENS = 32  # well above what the moving streams add in a step


class CopyPace:
    def __init__(self, kv_bytes_per_token: int) -> None:
        self._token_s = _FIRST_BYTE_S * kv_bytes_per_token
        self._step_s = 0.0

    @property
    def num_tokens(self) -> int:
        return max(_LEAST_TOKENS, int(_SHARE_OF_A_STEP * self._step_s / self._token_s))

    def observe(self, plan: Plan, seconds: float) -> None:
        num_gathered = sum(span.end - span.start for span in plan.gathers)
        if plan.chunks:
            self._step_s = seconds
        elif num_gathered >= _LEAST_TOKENS and seconds and not plan.scatters:
            self._token_s += (seconds / num_gathered - self._token_s) / 4
