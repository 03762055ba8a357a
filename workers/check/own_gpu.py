"""Seeing one GPU only, as a rank does under Ray. NCCL may connect GPUs differently then."""

import os

import torch


def own_gpu(device: torch.device) -> torch.device:
    """Call it in a new process, before CUDA is used. Returns the device's new name."""
    if device.type != "cuda":
        return device
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    name = visible.split(",")[device.index] if visible else str(device.index)
    os.environ["CUDA_VISIBLE_DEVICES"] = name
    return torch.device("cuda", 0)
