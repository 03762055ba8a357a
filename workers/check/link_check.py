"""One backend between two devices, each in a new process."""

import asyncio
from dataclasses import replace
from multiprocessing import get_context

import torch

from twinpool.proto import worker_pb2 as pb
from twinpool.proto.settings import Backend, TransferSettings, WorkerSettings
from twinpool.workers.check.dock_pair import Crossing, Source, time_link
from twinpool.workers.check.model_check import small_model
from twinpool.workers.check.own_gpu import own_gpu

_NUM_FRAMES = 9
_DEADLINE_S = 600


def check_link(sender: torch.device, receiver: torch.device, backend: Backend) -> str:
    settings = replace(small_model(receiver), transfer=TransferSettings(backend, timeout_s=120))
    with get_context("spawn").Pool(1) as process, Source(settings, sender, _NUM_FRAMES) as source:
        order = settings, receiver, source.endpoint.SerializeToString()
        crossing = process.apply_async(_receive, order).get(_DEADLINE_S)
    if crossing.backend != backend:
        raise ConnectionError(f"it fell back to {crossing.backend}; the warning above says why")
    return f"{crossing.bytes_per_s / 1e9:.2f} GB/s"


def _receive(settings: WorkerSettings, device: torch.device, source: bytes) -> Crossing:
    endpoint = pb.Endpoint.FromString(source)
    return asyncio.run(time_link(settings, own_gpu(device), endpoint, _NUM_FRAMES))
