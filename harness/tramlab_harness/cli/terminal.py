"""Prints a command's reply on standard output, as text or as JSON."""

import json
import sys

lazy import rich.box
lazy import rich.console
lazy import rich.table
lazy import rich.text

from ..commands import Reply
from ..console import escape_control_characters
from ..report.formatting import Table
lazy from ..storage.serialization import to_jsonable

_WIDTH_WITHOUT_TERMINAL = 160


def print_reply(reply: Reply, as_json: bool) -> None:
    """Print the `data` of `reply` as JSON, or its `parts` with control characters escaped."""
    if as_json:
        print(json.dumps(to_jsonable(reply.data), indent=1))
        return
    width = None if sys.stdout.isatty() else _WIDTH_WITHOUT_TERMINAL
    console = rich.console.Console(highlight=False, width=width)
    with console.capture() as capture:  # On a closed pipe, Rich itself would exit with 1.
        for part in reply.parts:
            if isinstance(part, str):
                console.print(_to_rich_text(part), soft_wrap=True)
            else:
                console.print(_to_rich_text(part.title, "bold"), soft_wrap=True)
                console.print(_to_rich_table(part), "")
    print(capture.get(), end="", flush=True)


def _to_rich_text(text: str, style: str = "") -> rich.text.Text:
    return rich.text.Text(escape_control_characters(text), style)


def _to_rich_table(table: Table) -> rich.table.Table:
    rich_table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in table.columns:
        rich_table.add_column(_to_rich_text(name), overflow="fold")
    for row in table.rows:
        rich_table.add_row(*map(_to_rich_text, row))
    return rich_table
