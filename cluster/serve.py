"""A cluster's life in the foreground, from its config to Ctrl-C."""

import math
import signal
from contextlib import suppress

from twinpool.cluster.config import Config
from twinpool.cluster.display import Display
from twinpool.cluster.hardware import Hardware, detect_hardware
from twinpool.cluster.hub import download, find_checkpoint
from twinpool.cluster.layout import Layout, lay_out
from twinpool.router.port import open_port
from twinpool.workers.model.memory import check_host_memory


def serve(config: Config, display: Display) -> None:
    """Returns after SIGINT or SIGTERM. The first lets requests finish; a second does not wait."""
    _interrupt_on_signals()
    with suppress(KeyboardInterrupt):
        hardware = detect_hardware()
        layout = _prepare(config, hardware, display)
        _run(layout, hardware, display, config.server.shutdown_grace_s)


def _prepare(config: Config, hardware: Hardware, display: Display) -> Layout:
    """Everything that can be refused is, before the download and before Ray."""
    open_port(config.server.host, config.server.port).close()
    display.progress(config.model, "reading its config")
    checkpoint = find_checkpoint(config.model, config.revision, config.engine.download_dir)
    layout = lay_out(config, checkpoint, hardware)
    workers = [pool.worker for pool in layout.pools.values()]
    for worker in workers:
        if worker.engine.device == "cpu":
            check_host_memory(worker)
    for note in layout.notes:
        display.note(note)
    with_weights = any(worker.engine.load_format != "dummy" for worker in workers)
    download(checkpoint, config.engine.download_dir, with_weights)
    return layout


def _run(layout: Layout, hardware: Hardware, display: Display, grace_s: float) -> None:
    # The first of these must come before Ray is imported, and a refusal need wait for neither.
    from twinpool.cluster.embedded_ray import embedded_ray
    from twinpool.cluster.supervisor import Supervisor

    display.progress("Ray", "starting")
    num_cpus = math.ceil(sum(pool.replicas * pool.cpus for pool in layout.pools.values()))
    with embedded_ray(num_cpus, hardware.num_gpus):
        _interrupt_on_signals()  # Ray has put in a handler of its own
        supervisor = Supervisor(layout, display)
        try:
            supervisor.run()
        except KeyboardInterrupt:
            if supervisor.is_serving:
                display.note(f"Stopping: requests have {grace_s:g} s to finish. Ctrl-C ends them.")
                supervisor.drain(grace_s)
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ray's shutdown must run to its end


def _interrupt_on_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
