"""Tables and JSON go to standard output; progress, logs and errors go to standard error."""

import errno
import json
import logging
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from ..errors import UserError, one_line, printable
from ..server.keys import hide_from_ps
from ..utils.files import write_atomically
from ..utils.processes import unwind_on_sigterm
from ..utils.redaction import hide, secrets_in

_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)


def reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def run(*args: Any, **kwargs: Any) -> None:
        hide_from_ps()
        logging.basicConfig(format="%(message)s")
        logging.getLogger("sglang_amd_layers").setLevel(logging.INFO)
        unwind_on_sigterm()
        secrets = [kwargs.get("api_key") or "", *secrets_in(kwargs["context"].args if "context" in kwargs else [])]

        def stop(message: str) -> NoReturn:
            typer.echo(hide(message, secrets), err=True)
            raise typer.Exit(2) from None

        try:
            command(*args, **kwargs)
        except UserError as error:
            stop(f"error: {error}")
        except BrokenPipeError:
            raise  # As under `| head`. Typer ends quietly.
        except OSError as error:
            fix = " Free some space, or name a folder that you can write to." if error.errno in _CANNOT_WRITE else ""
            stop(f"error: {printable(one_line(error))}.{fix}")
        except (typer.Exit, typer.Abort):
            raise
        except Exception:
            # Python would exit 1, which here means that a check failed.
            stop("\n  ".join(map(printable, traceback.format_exc().splitlines())))

    return run


def new_folder(given: Path | None, default_parent: str) -> Path:
    """For a report. By default it is named after the time."""
    try:
        if given is None:
            Path(default_parent).mkdir(exist_ok=True)
            return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=default_parent))
        given.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=given).close()
    except OSError as error:
        raise UserError(f"Cannot write to the report's folder: {error}. Pass another as --output.") from error
    if any(given.iterdir()):
        raise UserError(f"{given} is not empty. Pass a new folder as --output, so that no report is overwritten.")
    return given


def save_and_print(folder: Path, report: Any, markdown: str, as_json: bool) -> None:
    write_atomically(folder / "report.json", msgspec.json.format(msgspec.json.encode(report)))
    write_atomically(folder / "report.md", markdown.encode())
    if as_json:
        print_json(report)
    else:
        typer.echo(markdown)


def print_line(text: str) -> None:
    """For a line that quotes a file or a server."""
    typer.echo(printable(text))


def print_json(report: Any) -> None:
    # In ASCII, since a terminal also obeys control characters that JSON need not escape.
    typer.echo(json.dumps(msgspec.json.decode(msgspec.json.encode(report)), indent=2))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*columns, box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*map(printable, row))
    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 160)
    with console.capture() as captured:
        console.print(table)
    typer.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


@contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the number done so far."""
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as progress:
        task = progress.add_task(title, total=total)
        yield lambda done: progress.update(task, completed=done)
