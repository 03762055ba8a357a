"""`twinpool drain`."""

import json
from typing import Annotated

import typer

from twinpool.cli import admin_client as admin


def drain(
    target: Annotated[
        str, typer.Argument(metavar="WORKER_OR_NODE", help="As `status` shows it: w3, or 10.0.0.7.")
    ],
    url: admin.Url = admin.DEFAULT_URL,
    undo: Annotated[bool, typer.Option("--undo", help="Let a node take workers again.")] = False,
    wait: admin.Wait = True,
    timeout: admin.Timeout = admin.DEFAULT_TIMEOUT_S,
    admin_key: admin.AdminKey = None,
    api_key: admin.ApiKey = None,
) -> None:
    """Move a worker's or a node's work away, and replace its workers."""

    def is_done(status: admin.Status) -> bool:
        """A node is free to go at once, but the next worker's drain should find this replaced."""
        is_left = any(target in (each["id"], each["node"]) for each in status["workers"])
        return not is_left and (target in status["drained_nodes"] or status["settled"])

    client = admin.AdminClient(url, admin_key or api_key)
    status = client.call("drain", json.dumps({"target": target, "undo": undo}).encode())
    if undo:
        print(f"{target} takes workers again")
    elif wait:
        client.follow(status, is_done, timeout)
        print(f"Drained {target}")
    else:
        print(f"Draining {target}")
