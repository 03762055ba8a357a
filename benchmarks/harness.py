"""Starting servers for a benchmark, and loading the referee that times them."""

import argparse
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_START_TIMEOUT_S = 600

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=MODEL)
    parser.add_argument(
        "--referee",
        type=load_referee,
        default=str(Path(__file__).parents[2] / "shared/referee.py"),
        help="the load script, which shares no code with the product (default: %(default)s)",
    )
    return parser


def load_referee(path: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location("referee", path)
    if not (spec and spec.loader and os.path.isfile(path)):
        raise argparse.ArgumentTypeError(f"there is no referee at {path}")
    referee = sys.modules["referee"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(referee)
    return referee


@contextmanager
def running(command: list[str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


@contextmanager
def twinpool(config: dict[str, Any]) -> Iterator[str]:
    """The URL of a cluster that serves this config."""
    with tempfile.TemporaryDirectory() as folder:
        path, log = Path(folder, "config.yaml"), Path(folder, "log")
        path.write_text(json.dumps(config))
        command = [sys.executable, "-m", "twinpool.cli.main", "serve", str(path), "--port", "0"]
        with running(command, log) as process:
            deadline = time.monotonic() + _START_TIMEOUT_S
            while not (found := re.search(r"Serving .* at (\S+)\n", log.read_text())):
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"the cluster did not start:\n{log.read_text()}")
                time.sleep(0.2)
            yield found[1]
