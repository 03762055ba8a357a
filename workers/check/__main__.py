"""`python -m twinpool.workers.check [cpu]`, which is what `twinpool check-gpu` runs."""

import asyncio
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations

import torch

from twinpool.proto.settings import Backend, TransferSettings
from twinpool.workers.check.dock_pair import Source, time_link
from twinpool.workers.check.model_check import check_model, small_model

_NUM_FRAMES = 9


def checks(devices: list[torch.device]) -> Iterator[tuple[str, Callable[[], str]]]:
    names = [f"{'GPU' if device.type == 'cuda' else 'CPU'} {n}" for n, device in enumerate(devices)]
    for name, device in zip(names, devices, strict=True):
        yield f"{name}, kernels and graphs", partial(check_model, [device])
    if len(devices) > 1:
        yield f"{names[0]} and {names[1]} as one worker", partial(check_model, devices[:2])
    group: Backend = "nccl" if devices[0].type == "cuda" else "gloo"
    for first, second in combinations(range(len(devices)), 2):
        pair = devices[first], devices[second]
        yield f"{names[first]} to {names[second]} by {group}", partial(check_link, *pair, group)
    for backend in ("shm", "grpc"):
        yield (
            f"{names[0]} to itself by {backend}",
            partial(check_link, devices[0], devices[0], backend),
        )


def check_link(sender: torch.device, receiver: torch.device, backend: Backend) -> str:
    transfer = TransferSettings(backend, timeout_s=120)
    settings = replace(small_model(receiver), transfer=transfer)
    with Source(settings, sender, _NUM_FRAMES) as source:
        crossing = asyncio.run(time_link(settings, receiver, source.endpoint, _NUM_FRAMES))
    if crossing.backend != backend:
        raise ConnectionError(f"it fell back to {crossing.backend}; the warning above says why")
    return f"{crossing.bytes_per_s / 1e9:.2f} GB/s"


def main(on_cpu: bool) -> int:
    """Returns the exit status. With `on_cpu`, two processes on gloo stand for two GPUs."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if not (on_cpu or gpus):
        print("twinpool: torch finds no GPU on this machine", file=sys.stderr)
        return 1
    num_failed = 0
    for name, check in checks([torch.device("cpu")] * 2 if on_cpu else gpus):
        try:
            print(f"ok      {name}: {check()}", flush=True)
        except Exception as error:  # the other checks may still tell something
            num_failed += 1
            print(f"FAILED  {name}: {error!r}", flush=True)
    return 1 if num_failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] == ["cpu"]))
