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
    from rich.live import Live

    with suppress(KeyboardInterrupt), Live(auto_refresh=False, transient=as_json) as live:
        while True:
            cluster = _fetch(url, api_key)
            if as_json:
                print(json.dumps(cluster), file=sys.__stdout__, flush=True)
            else:
                live.update(_render(cluster), refresh=True)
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
    from rich.table import Column, Table
    from rich.text import Text

    figures = (Column(name, justify="right") for name in ("pid", "running", "waiting", "KV blocks"))
    table = Table("worker", "pool", "state", "node", *figures, box=None, pad_edge=False)
    for worker in cluster["workers"]:
        names = ("id", "pool", "state", "node", "pid", "running", "waiting")
        cells = ["" if worker[name] is None else str(worker[name]) for name in names]
        table.add_row(*map(Text, cells), f"{worker['blocks_held']} / {worker['blocks_total']}")
    return Group(Text(f"{cluster['model']}: {cluster['requests_in_flight']} in flight"), table)
