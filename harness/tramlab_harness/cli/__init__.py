"""The `tramlab` command. A subcommand's module is imported only when it is used.

Imports are lazy, so that `main` handles Ctrl-C from the start.
"""

import io
import signal
import sys
from contextlib import redirect_stdout, suppress
from types import FrameType
lazy import re
lazy import traceback
lazy import warnings
lazy from importlib import metadata
lazy from pathlib import Path
lazy from typing import NoReturn

lazy from cyclopts import App, CycloptsError

lazy from tramlab import TramlabError

lazy from ..console import log_message
lazy from .terminal import print_reply

# 0, 1 and 3 are verdicts, so no error may exit with one of those.
EXIT_ERROR = 2
EXIT_INTERRUPTED = 130

# Each command is the function `main` of the module `commands/NAME`.
_COMMANDS = frozendict(
    run="Measure recipes on workloads, and write a leaderboard, Parquet files and a report.",
    list="Show the optimizers, schedulers, workloads, proposers, suites and missions.",
    fit="Fit your own file and show the coefficients. Exit code 1 if a node's result is in doubt.",
    new="Create an installable plugin package with one optimizer.",
    check="Test that a recipe keeps the plugin contract. Exit code 1 if it does not.",
    compare="Give a verdict on a recipe. Exit code 0: confirmed; 1: rejected; 3: inconclusive.",
    tune="Search a recipe's settings with Optuna, and measure the winner on new seeds.",
    rank="Rank a recipe among more than 120 optimizers, by its work to the target.",
    grid="Measure a recipe on a grid over one or two settings, and plot their effect.",
    inspect="Plot one run's loss, gradient norm, update size and learning rate by node.",
    research="Run the autoresearch loop, or submit one experiment to a research mission.",
    report="Write tables, figures and the page again from stored results, merging directories.",
    worth="Test whether the optimizer decides the result on a workload. Exit code 1 if not.",
    calibrate="Measure how often verdicts on this machine are wrong.",
    references="Compute workloads' reference NLLs again.",
    benchmark="Time the library itself.",
)


def _create_app() -> App:
    app = App(
        name="tramlab",
        help="Fit TRAM-DAGs fast, and prove which optimizer is fastest.",
        version=lambda: metadata.version("tramlab"),
        result_action="return_value",
    )
    for index, (name, summary) in enumerate(_COMMANDS.items()):
        app.command(
            f"tramlab_harness.commands.{name}:main", name=name, help=summary, sort_key=index
        )
    return app


def __getattr__(name: str) -> App:
    """Return the attribute `app`, whose creation imports cyclopts."""
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _create_app()


class _InterruptHandler:
    """A SIGINT handler that raises `KeyboardInterrupt`, but after any import in progress.

    Inside an import, a library may swallow that exception, convert it, or abort the process.
    A second signal raises at once, in case the import hangs.
    """

    def __init__(self) -> None:
        self.is_interrupted = False

    def __call__(self, signal_number: int, frame: FrameType | None) -> None:
        was_interrupted, self.is_interrupted = self.is_interrupted, True
        importer = None  # The outermost frame that waits for an import.
        while frame and frame.f_code is not main.__code__:
            if frame.f_code.co_filename.startswith("<frozen importlib._bootstrap"):
                importer = frame.f_back
            frame = frame.f_back
        if importer is None or was_interrupted:
            self._raise_interrupt()
        importer.f_trace = self._raise_interrupt  # It is called when that frame continues.
        sys.settrace(lambda *_: None)  # Enables `f_trace`, and traces no other frame.

    def _raise_interrupt(self, *_: object) -> NoReturn:
        sys.settrace(None)
        raise KeyboardInterrupt


def main(arguments: list[str] | None = None) -> int:
    """Run the command line `arguments`, by default `sys.argv`, and return its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = _InterruptHandler()
    try:
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            with suppress(ValueError):  # Only the main thread may set a handler.
                signal.signal(signal.SIGINT, handler)
        return _run_command(arguments, handler)
    except BaseException as crash:  # A plugin's `sys.exit` too.
        if handler.is_interrupted or isinstance(crash, KeyboardInterrupt):
            log_message("Interrupted. Finished runs are kept: the same command resumes.")
            return EXIT_INTERRUPTED
        log_message("".join(traceback.format_exception(crash)).rstrip())
        log_message(f"Error: the command ended without a result, because of {crash!r:.200}.")
        return EXIT_ERROR
    finally:
        if signal.getsignal(signal.SIGINT) is handler:
            # Without `arguments` the process exits next, where an interrupt prints a traceback.
            is_exiting = arguments is None
            signal.signal(
                signal.SIGINT, signal.SIG_IGN if is_exiting else signal.default_int_handler
            )


def _run_command(arguments: list[str] | None, handler: _InterruptHandler) -> int:
    app = _create_app()
    try:
        command, bound, _ = app.parse_args(arguments, exit_on_error=False, print_error=False)
        if command.__name__ != "main":  # --help or --version.
            return command(*bound.args, **bound.kwargs) or 0
        _enable_local_imports(arguments or sys.argv[1:])
        # Standard output is for the result alone, whatever a plugin prints.
        with redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: log_message(f"Warning: {message}")
            reply = command(*bound.args, **bound.kwargs)
        print_reply(reply, as_json=bound.arguments.get("json", False))
        return reply.exit_code
    except Exception as error:  # Naming `TramlabError` here would import torch after Ctrl-C.
        if handler.is_interrupted or not isinstance(error, CycloptsError | OSError | TramlabError):
            raise
        log_message(f"Error: {error}")
        return EXIT_ERROR


def _enable_local_imports(arguments: list[str]) -> None:
    """Add the working directory to `sys.path` if `arguments` name a module in it, as `myopt.X`."""
    names = re.findall(r"(\w+)\.\w", " ".join(arguments))
    if any(Path(f"{name}.py").is_file() or Path(name, "__init__.py").is_file() for name in names):
        sys.path.append(str(Path.cwd()))
