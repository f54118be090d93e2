import typer

from ..errors import UserError
from ..settings import FLAG
from . import options
from .output import print_json, print_line, print_table


def routes(
    host: options.Host = "127.0.0.1", port: options.Port = 30000, json: options.Json = False,
    api_key: options.ApiKey = None,
) -> None:  # fmt: skip
    """Show the routes that a running server has really used, per rank."""
    from ..server.client import Client, base_url, rank_reports

    url = base_url(host, port)
    ranks = rank_reports(Client(url, api_key).get("/server_info"))
    if not ranks:
        raise UserError(f"The server at {url} reports no routes. Start it with {FLAG}.")
    if json:
        return print_json({"format": 1, "ranks": ranks})
    for rank in ranks:
        print_line(
            f"DP {rank['dp_rank']}, TP {rank['tp_rank']}: routed for {rank['target']}, run on {rank['device']}, "
            f"attention backend {rank['attention_backend']}"
        )
        rows = [
            (
                used["op"],
                used["route"],
                used["calls"],
                " ".join(mark for mark in ("fallback", "copies") if used[mark]),
                used["why"],
            )
            for used in rank["routes"]
        ]
        print_table(["op", "route", "calls", "note", "why"], rows)
    typer.echo("A call inside a graph counts when it is captured, not at each replay.")
