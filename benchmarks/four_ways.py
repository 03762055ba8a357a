"""Plot the same traffic served four ways, on the same cores."""

from typing import Any

import matplotlib.pyplot as plt
from harness import SLO, argument_parser, config, is_good, twinpool
from matplotlib.axes import Axes
from matplotlib.patches import Patch

# Prompt tokens, output tokens, and the second at which each arrives.
TRAFFIC = [
    (48, 160, 0.0),
    (64, 160, 0.5),
    (1280, 48, 1.0),
    (48, 96, 1.8),
    (96, 96, 3.0),
    (1024, 48, 4.5),
    (48, 96, 5.2),
    (64, 64, 7.0),
]
WAYS = {
    "Each request alone": ("colocated", {"max_num_seqs": 1}),
    "Colocated, unchunked": ("colocated", {"enable_chunked_prefill": False}),
    "Colocated, chunked": ("colocated", {}),
    "Split": ("always", {}),
}
WAITING, STREAMING, TOKEN, MISSED = "#c9ced6", "#cfe3f7", "#1f62a8", "#d9480f"


def draw(axes: Axes, title: str, timings: list[Any]) -> None:
    origin = timings[0].sent
    for row, ((prompt, _, _), timing) in enumerate(zip(TRAFFIC, timings, strict=True)):
        sent, tokens = timing.sent - origin, [each - origin for each in timing.chunks]
        target_s = (SLO["ttft_ms"] + SLO["ttft_ms_per_token"] * prompt) / 1000
        axes.barh(row, timing.ttft, 0.7, sent, color=WAITING)
        axes.barh(row, max(0, timing.ttft - target_s), 0.7, sent + target_s, color=MISSED)
        axes.barh(row, tokens[-1] - tokens[0], 0.7, tokens[0], color=STREAMING)
        for start, gap in zip(tokens, timing.gaps, strict=False):
            if 1000 * gap > SLO["itl_ms"]:
                axes.barh(row, gap, 0.7, start, color=MISSED)
        axes.vlines(tokens, row - 0.35, row + 0.35, TOKEN, linewidth=0.5)
    good = sum(is_good(each[0], timing) for each, timing in zip(TRAFFIC, timings, strict=True))
    axes.set_title(f"{title}: {good} of {len(TRAFFIC)} within their targets", loc="left")
    axes.set_yticks(range(len(TRAFFIC)), [f"{each[0]} in, {each[1]} out" for each in TRAFFIC])
    axes.set_ylim(len(TRAFFIC) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0, labelsize=8)
    axes.spines[["top", "right", "left"]].set_visible(False)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--output", default="docs/four-ways.png")
    options = parser.parse_args()

    figure, panels = plt.subplots(len(WAYS), sharex=True, figsize=(10, 8.5), layout="constrained")
    for axes, (title, (mode, engine)) in zip(panels, WAYS.items(), strict=True):
        with twinpool(config(options.model, mode, engine=engine)) as url:
            client = options.referee.Server(url)
            client.together([(64, 8, 0.0)] * 2)
            draw(axes, title, client.together(TRAFFIC))
    panels[-1].set_xlabel("seconds")
    legend = {"waiting for the first token": WAITING, "tokens": TOKEN, "past a target": MISSED}
    patches = [Patch(color=color, label=label) for label, color in legend.items()]
    figure.legend(handles=patches, loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(options.output, dpi=110)


if __name__ == "__main__":
    main()
