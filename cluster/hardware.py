"""What this machine has for workers to use."""

import os
import subprocess
import sys
from dataclasses import dataclass

import psutil

_DRIVER_DEVICES = ("/dev/nvidiactl", "/dev/dxg")  # the second is WSL's


@dataclass(frozen=True)
class Hardware:
    num_cores: int
    num_gpus: int = 0


def detect_hardware() -> Hardware:
    return Hardware(_count_cores(), _count_gpus())


def _count_cores() -> int:
    """Physical ones: a core's second thread adds no arithmetic and no memory bandwidth."""
    physical = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else physical
    return min(physical, allowed)


def _count_gpus() -> int:
    """Those that this build of torch can use. A child asks, so that `serve` never loads torch."""
    if not any(map(os.path.exists, _DRIVER_DEVICES)):
        return 0
    ask = "import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 0)"
    answer = subprocess.run([sys.executable, "-c", ask], capture_output=True, text=True)
    return int(answer.stdout.split()[-1]) if answer.returncode == 0 else 0
