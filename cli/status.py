"""`twinpool status`."""

import json
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from rich.console import RenderableType

_TIMEOUT_S = 10
_WATCH_S = 1


def status(
    url: Annotated[str, typer.Option(help="The cluster's address.")] = "http://127.0.0.1:8000",
    as_json: Annotated[bool, typer.Option("--json", help="Print /admin/status as it is.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second.")] = False,
    api_key: Annotated[
        str | None, typer.Option(envvar="TWINPOOL_API_KEY", help="If the cluster has one.")
    ] = None,
) -> None:
    """Show a running cluster's workers, queues and cache use."""
    from rich.console import Console

    console = Console(width=None if sys.stdout.isatty() else 200)
    with suppress(KeyboardInterrupt):
        while True:
            cluster = _fetch(url, api_key)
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


def _fetch(url: str, api_key: str | None) -> dict[str, Any]:
    from http.client import HTTPException
    from urllib.error import HTTPError
    from urllib.request import ProxyHandler, Request, build_opener

    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    try:
        request = Request(f"{base}/admin/status", headers=headers)
        with build_opener(ProxyHandler({})).open(request, timeout=_TIMEOUT_S) as response:
            cluster = json.load(response)
        if isinstance(cluster, dict) and "workers" in cluster:
            return cluster
    except HTTPError as error:
        if error.code == 401:
            sys.exit(f"twinpool: {base} needs its key: give --api-key or set TWINPOOL_API_KEY")
    except OSError as error:
        sys.exit(f"twinpool: cannot reach {base}: {getattr(error, 'reason', error)}")
    except (ValueError, HTTPException):
        pass
    sys.exit(f"twinpool: {base} is not a Twinpool cluster")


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
    for rows in (map(_load, workers), map(_costs, workers), map(_link, cluster["links"])):
        if listed := list(rows):
            parts += ["", table(listed)]
    return Group(*parts)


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
        "a transfer": f"{1e3 * costs['transfer_s']:.3g} ms",
        "a MB": f"{1e9 * costs['byte_s']:.3g} ms",
        "median error": _percent(costs["median_error"]),
    }


def _percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.0%}"
