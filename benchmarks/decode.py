"""One stream's decode rate: a colocated worker, over HTTP, against transformers' `generate`.

Both get 32 tokens in and write 128, on all cores, and the rounds take turns. transformers runs in
this process, in both float32 and bfloat16.
"""

import statistics
import time

import torch
from harness import argument_parser, config, twinpool
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.generation import BaseStreamer

PROMPT_TOKENS, OUTPUT_TOKENS = 32, 128


class Stopwatch(BaseStreamer):
    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[0]  # the prompt is streamed too


def generate_rate(model: PreTrainedModel) -> float:
    stopwatch = Stopwatch()
    prompt = torch.randint(1000, 20000, (1, PROMPT_TOKENS))
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=OUTPUT_TOKENS,
        max_new_tokens=OUTPUT_TOKENS,
        do_sample=False,
        streamer=stopwatch,
    )
    return (OUTPUT_TOKENS - 1) / (stopwatch.times[-1] - stopwatch.times[0])


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    models = {
        f"transformers {dtype}": AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
        for dtype in ("float32", "bfloat16")
    }
    rates: dict[str, list[float]] = {name: [] for name in ("twinpool", *models)}
    with twinpool(config(options.model, "colocated")) as url:
        for _ in range(options.rounds):
            rates["twinpool"].append(options.referee.measure(url, ["decode"])["decode"]["tok_s"])
            for name, model in models.items():
                rates[name].append(generate_rate(model))

    medians = {name: statistics.median(values) for name, values in rates.items()}
    for name, values in rates.items():
        spread, ratio = (
            f"{min(values):.1f} to {max(values):.1f}",
            medians["twinpool"] / medians[name],
        )
        print(f"{name:22} {medians[name]:6.1f} tokens/s ({spread}); Twinpool is {ratio:.1f}x")


if __name__ == "__main__":
    main()
