"""A cluster's life in the foreground, from its config to Ctrl-C."""

import asyncio
import signal
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from twinpool.cluster.config import Config
from twinpool.cluster.display import Display
from twinpool.cluster.file_watch import FileWatch
from twinpool.cluster.hardware import Hardware, detect_hardware
from twinpool.cluster.hub import download, find_checkpoint
from twinpool.cluster.layout import Layout, lay_out
from twinpool.cluster.live_config import LiveConfig
from twinpool.cluster.load_config import Flags, read_source, validate, with_environment
from twinpool.router.access import is_loopback
from twinpool.router.port import reserve_port
from twinpool.workers.model.memory import check_host_memory

if TYPE_CHECKING:
    from twinpool.cluster.supervisor import Supervisor

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def serve(source: str, flags: Flags, display: Display) -> None:
    """Returns after SIGINT or SIGTERM. The first lets requests finish; a second does not wait."""
    _interrupt_on_signals()
    with suppress(KeyboardInterrupt):
        document, path = read_source(source)
        watch, flags = FileWatch(path) if path else None, with_environment(flags)
        config, hardware = validate(document, flags), detect_hardware()
        with reserve_port(config.server.host, config.server.port) as port:
            layout = _prepare(config, hardware, display)
            layout = replace(layout, router=replace(layout.router, port=port.getsockname()[1]))
            _run(LiveConfig(document, flags, layout, hardware), watch, hardware, display)


def _prepare(config: Config, hardware: Hardware, display: Display) -> Layout:
    """Everything that can be refused is, before the download and before Ray."""
    display.progress(config.model, "reading its config")
    checkpoint = find_checkpoint(config.model, config.revision, config.engine.download_dir)
    layout = lay_out(config, checkpoint, hardware)
    for worker in layout.workers:
        check_host_memory(worker)
    for note in layout.notes:
        display.note(note)
    if not (config.server.admin_key or is_loopback(config.server.host)):
        display.note("status, apply and drain are off: beyond loopback they need server.admin_key.")
    with_weights = any(pool.worker.engine.load_format != "dummy" for pool in layout.pools.values())
    download(checkpoint, config.engine.download_dir, with_weights)
    return layout


def _run(live: LiveConfig, watch: FileWatch | None, hardware: Hardware, display: Display) -> None:
    # The first of these must come before Ray is imported, and a refusal need wait for neither.
    from twinpool.cluster.embedded_ray import embedded_ray
    from twinpool.cluster.supervisor import Supervisor

    display.progress("Ray", "starting")
    with embedded_ray(hardware.num_gpus):
        try:
            asyncio.run(_supervise(Supervisor(live, watch, display)))
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ray's shutdown must run to its end


async def _supervise(supervisor: "Supervisor") -> None:
    for number in _SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, supervisor.interrupt)
    await supervisor.run()


def _interrupt_on_signals() -> None:
    for number in _SIGNALS:
        signal.signal(number, signal.default_int_handler)
