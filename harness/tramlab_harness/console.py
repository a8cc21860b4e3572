"""Log messages and progress bars, on standard error."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

lazy import rich.console
lazy import rich.progress

# All control characters except tab and line feed, the bidirectional overrides, and the other
# code points that XML forbids.
_CONTROL_CHARACTERS = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
_STATUS_INTERVAL_S = 5


def escape_control_characters(text: str) -> str:
    """Return `text` with backslash escapes for the characters that a terminal would interpret."""
    return _CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def log_message(text: str) -> None:
    """Write `text` as one line to standard error."""
    print(escape_control_characters(text), file=sys.stderr)


@contextmanager
def log_status(title: str) -> Iterator[Callable[[str], None]]:
    """Yield a function that sets a task's status. It is logged every 5 s, and on exit.

    An empty `title` logs nothing.
    """
    if not title:
        yield lambda status: None
        return
    logged_time, pending_line = monotonic(), ""

    def set_status(status: str) -> None:
        nonlocal logged_time, pending_line
        pending_line = f"{title}: {status}"
        if monotonic() - logged_time > _STATUS_INTERVAL_S:
            log_message(pending_line)
            logged_time, pending_line = monotonic(), ""

    yield set_status
    if pending_line:
        log_message(pending_line)


@contextmanager
def show_progress(title: str, total: int, completed: int = 0) -> Iterator[Callable[[], None]]:
    """Yield a function that advances a progress bar by one. An empty `title` shows no bar."""
    if not title:
        yield lambda: None
        return
    # A notebook gets plain lines, as a log file does.
    is_terminal = sys.stderr.isatty()
    console = rich.console.Console(stderr=True, force_jupyter=False, force_terminal=is_terminal)
    with rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeElapsedColumn(),
        console=console,
        refresh_per_second=2,
    ) as bar:
        task = bar.add_task(escape_control_characters(title), total=total, completed=completed)
        yield lambda: bar.advance(task)
