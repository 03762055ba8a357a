import os

import pytest

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
