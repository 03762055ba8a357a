"""`twinpool status`."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from twinpool.cli import admin_client as admin

if TYPE_CHECKING:
    from rich.console import RenderableType

_NUM_EVENTS = 5
_WATCH_S = 1


def status(
    url: admin.Url = admin.DEFAULT_URL,
    as_json: Annotated[bool, typer.Option("--json", help="Print /admin/status as it is.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second.")] = False,
    admin_key: admin.AdminKey = None,
    api_key: admin.ApiKey = None,
) -> None:
    """Show a running cluster's pools, workers, queues and cache use."""
    from rich.console import Console

    console = Console(width=None if sys.stdout.isatty() else 200)
    with suppress(KeyboardInterrupt):
        while True:
            cluster = admin.AdminClient(url, admin_key or api_key).call("status")
            if as_json:
                print(json.dumps(cluster), flush=True)
            else:
                with console:  # buffered, so that a terminal does not flicker
                    if watch:
                        console.clear()
                    console.print(_render(cluster))
            if not watch:
                return
            time.sleep(_WATCH_S)


def _render(cluster: dict[str, Any]) -> "RenderableType":
    from rich.console import Group
    from rich.table import Table
    from rich.text import Text

    def table(rows: list[dict[str, Any]]) -> Table:
        grid = Table(*rows[0], box=None, pad_edge=False)
        for row in rows:
            grid.add_row(*(Text("" if cell is None else str(cell)) for cell in row.values()))
        return grid

    workers, queued = cluster["workers"], cluster["queued"]["requests"]
    parts: list[RenderableType] = [
        Text(f"{cluster['model']}: {cluster['requests_in_flight']} in flight, {queued} queued")
    ]
    for rows in (
        map(_load, workers),
        map(_pool, cluster["pools"].items()),
        map(_costs, [worker for worker in workers if worker["blocks_total"]]),
        map(_link, cluster["links"]),
        map(_decision, cluster["decisions"][-_NUM_EVENTS:]),
        map(_ending, cluster["ended"][-_NUM_EVENTS:]),
    ):
        if listed := list(rows):
            parts += ["", table(listed)]
    return Group(*parts, "", *map(Text, _notes(cluster)))


def _notes(cluster: dict[str, Any]) -> Iterator[str]:
    config = cluster["config"]
    yield f"Config: {config['source']}, since {config['at']}"
    if refused := config["refused"]:
        yield f"Refused at {refused['at']}: {refused['error']}"
    for link in (each for each in cluster["links"] if each["too_slow"]):
        yield f"The link from {link['from']} to {link['to']} is slower than the prefill"
    for name, pool in cluster["pools"].items():
        if pool["hindrance"]:
            yield f"The {name} pool is {pool['hindrance']}"
    yield "Routers: " + ", ".join(f"{each['id']} {each['state']}" for each in cluster["routers"])
    if nodes := cluster["drained_nodes"]:
        yield f"Drained nodes: {', '.join(nodes)}"
    yield from (f"{each['id']}: {each['phase']}" for each in cluster["workers"] if each["phase"])


def _pool(item: tuple[str, dict[str, Any]]) -> dict[str, Any]:
    name, pool = item
    least, most = pool["min_replicas"], pool["max_replicas"]
    return {
        "pool": name,
        "size": pool["replicas"],
        "range": f"{least} to {most}" if least < most else "fixed",
        **{key: pool[key] for key in ("needed", "ready", "starting", "draining")},
    }


def _decision(decision: dict[str, Any]) -> dict[str, Any]:
    return {
        "resized": decision["at"],
        "pool": decision["pool"],
        "size": f"{decision['from']} to {decision['to']}",
        "why": decision["reason"],
    }


def _ending(ending: dict[str, Any]) -> dict[str, Any]:
    return {
        "ended": ending["at"],
        "id": ending["id"],
        "pool": ending["pool"],
        "why": ending["reason"],
    }


def _load(worker: dict[str, Any]) -> dict[str, Any]:
    return {
        "worker": worker["id"],
        **{name: worker[name] for name in ("pool", "state", "node", "pid", "running", "waiting")},
        "KV blocks": f"{worker['blocks_held']} / {worker['blocks_total']}",
    }


def _costs(worker: dict[str, Any]) -> dict[str, Any]:
    costs = worker["cost_model"]
    return {
        "cost model": worker["id"],
        "a step": f"{1e3 * costs['step_s']:.3g} ms",
        "a token": f"{1e3 * costs['token_s']:.3g} ms",
        "per 1K of context": f"{1e6 * costs['pair_s']:.3g} ms",
        "p99 margin": f"{costs['margin']:.2f}",
        "median error": _percent(costs["median_error"]),
    }


def _link(link: dict[str, Any]) -> dict[str, Any]:
    costs = link["cost_model"]
    return {
        "link": f"{link['from']} to {link['to']}",
        "backend": link["backend"],
        "transfers": link["transfers"],
        "speed": link["bytes_per_s"] and f"{link['bytes_per_s'] / 1e9:.3g} GB/s",
        "a transfer": f"{1e3 * costs['transfer_s']:.3g} ms",
        "median error": _percent(costs["median_error"]),
    }


def _percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.0%}"
