import os
import signal
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from xml.etree import ElementTree

import pytest

from harness_support import CLI_COMMAND, write_mission
from support import run_cli
from tramlab_harness.cli import main
from tramlab_harness.cli.terminal import print_reply
from tramlab_harness.commands import Reply
from tramlab_harness.console import show_progress
from tramlab_harness.report.formatting import Table
from tramlab_harness.report.page import Section, render_paper_files, write_page
from tramlab_harness.report.plotting import ReportFigure, add_legend, create_figure, use_style

ESCAPE_CODES = "\x1b]0;title\x07\x9b2J"
FAILING_WORKLOAD = """
import sys, tramlab, tramlab_missions

class FailingWorkload(tramlab_missions.Workload):
    def spec(self):
        {}

tramlab_workloads = tramlab.hookimpl(lambda: dict(failing=FailingWorkload))
"""
INTERRUPTED_IMPORT = """
import os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)

class InterruptingFinder:
    def find_spec(self, name, *_):
        if name == {module!r}:
            sys.meta_path.remove(self)
            try:
                os.killpg(0, signal.SIGINT)  # As a terminal does, so the workers receive it too.
                sum(index for index in range(10_000))
            except KeyboardInterrupt:
                {reaction}

sys.meta_path.insert(0, InterruptingFinder())
from tramlab_harness.cli import main
sys.exit(main(["compare", "irls"]))
"""
PRINT_MODULES = "print(*sys.modules, file=sys.stderr, flush=True)"
WORKER_START_PROBE = f"""
import os
from tramlab_harness.cli import main
from tramlab_harness.execution import pool

pool.SubprocessWorker = lambda: ({PRINT_MODULES}, os._exit(0))
sys.exit(main({{}}) or "No worker was started.")
"""


def list_imported_modules(source):
    """Return the modules that a new interpreter has imported after it executes `source`."""
    arguments = [sys.executable, "-c", f"import sys\n{source}\n{PRINT_MODULES}"]
    return set(subprocess.run(arguments, capture_output=True, text=True, check=True).stderr.split())


def test_help_imports_no_heavy_module():
    modules = list_imported_modules("from tramlab_harness.cli import main; main(['--help'])")
    assert not modules & {"numpy", "torch", "pydantic", "tramlab"}


def test_listing_optimizers_imports_little_of_harness():
    modules = list_imported_modules("import tramlab; tramlab.plugins().get_classes('optimizers')")
    assert not modules & {"optuna", "matplotlib", "tramlab_harness.execution"}


@pytest.mark.parametrize(
    "command",
    ["run", "compare x", "tune x", "rank x", "grid x", "worth", "calibrate", "research"],
)
def test_command_starts_workers_before_importing_torch(command):
    modules = list_imported_modules(WORKER_START_PROBE.format(command.split()))
    assert f"tramlab_harness.commands.{command.split()[0]}" in modules
    assert not modules & {"torch", "pandas", "matplotlib"}


def test_importing_python_calls_does_not_import_numpy():
    modules = list_imported_modules("from tramlab_harness import compare, run, tune, worth")
    assert "tramlab_harness.commands.compare" in modules
    assert not modules & {"numpy", "torch"}


def test_version_option_prints_installed_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out.strip() == metadata.version("tramlab")


@pytest.mark.parametrize("failure", ["sys.exit(0)", "sys.exit(3)", "1 / 0"])
def test_plugin_crash_exits_with_error_code(capsys, failure):
    Path("plugin.py").write_text(FAILING_WORKLOAD.format(failure))
    exit_code, output, stderr = run_cli(capsys, "references", "failing", "--plugin", "plugin.py")
    assert (exit_code, output) == (2, None)
    assert "plugin.py" in stderr
    assert "without a result" in stderr


def test_closed_pipe_exits_with_error_code(capsys, monkeypatch):
    def write_to_closed_pipe(text):
        if text:
            raise BrokenPipeError(32, "Broken pipe")

    with monkeypatch.context() as patch:
        patch.setattr(sys.stdout, "write", write_to_closed_pipe)
        assert main(["list"]) == 2
    assert capsys.readouterr().err == "Error: [Errno 32] Broken pipe\n"


def test_escape_codes_never_reach_terminal(capsys):
    text = ESCAPE_CODES
    reply = Reply({text: text}, [text, Table(text, [text], [[text]])])
    print_reply(reply, as_json=False)
    print_reply(reply, as_json=True)
    with show_progress(text, 1) as advance:
        advance()
    assert main(["report", text]) == 2
    assert main(["report", f"--{text}"]) == 2
    stdout, stderr = capsys.readouterr()
    assert stdout.count("\\x1b]0;title") == 4
    assert stderr.count("\\x1b]0;title") == 3
    assert not set(stdout + stderr) & set("\x1b\x07\x9b")


@pytest.mark.parametrize(
    ("warning_action", "command", "exit_code"),
    [
        ("always", "run mission.toml", 0),
        pytest.param(
            "error",
            "compare torch.optim.NAdam(epochs=2) --baseline irls --workload anes96 --seeds 1",
            1,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_command_causes_no_warning_or_resource_leak(warning_action, command, exit_code):
    text = 'workloads = ["anes96"]\nrecipes = ["irls"]\nbaseline = "irls"\nseeds = 1\n'
    write_mission(text + "[tuning]\ntrials = 1\nseeds = 1")
    process = subprocess.run(
        [*CLI_COMMAND, *command.split()],
        env=os.environ | {"PYTHONWARNINGS": warning_action, "PYTHONDEVMODE": "1"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    lines = process.stderr.splitlines()
    assert [line for line in lines if "━" not in line and "pairs in" not in line] == []
    assert process.returncode == exit_code
    assert " error " not in process.stdout


def test_user_text_is_escaped_in_latex_and_csv():
    table = Table("a\nb", ["x_1", "y"], [["[\\input{x} 5% ≥", "=1+1"]])
    files = render_paper_files([Section("", tables=[table])])
    latex = files["table-a-b.tex"].decode()
    assert latex.startswith("% a b\n")
    assert r"x\_1" in latex
    assert r"{[}\textbackslash input\{x\} 5\% $\geq$" in latex
    assert files["table-a-b.csv"].decode().endswith(",'=1+1\n")


@pytest.mark.parametrize(
    ("module", "reaction"),
    [
        ("cyclopts", "raise"),
        ("tramlab_harness.commands.compare", "pass"),
        pytest.param("torch._C", "raise ImportError", marks=pytest.mark.slow),
    ],
)
def test_interrupt_during_import_exits_with_130(module, reaction):
    source = INTERRUPTED_IMPORT.format(module=module, reaction=reaction)
    process = subprocess.run(
        [sys.executable, "-c", source], capture_output=True, text=True, process_group=0, timeout=60
    )
    assert process.stderr == "Interrupted. Finished runs are kept: the same command resumes.\n"
    assert process.returncode == 130


def test_main_restores_interrupt_handler():
    previous_handler = signal.getsignal(signal.SIGINT)
    main(["--version"])
    assert signal.getsignal(signal.SIGINT) is previous_handler


def test_control_characters_are_escaped_in_svg_and_html():
    name = "a\x01\x1b\uffffb"
    with use_style():
        figure = create_figure(4, 3)
        axes = figure.subplots()
        axes.bar([name], [1], label=name)
        axes.set_yticks([1], [name])
        axes.set_title(name)
        add_legend(figure)
        report_figure = ReportFigure("figure", name, figure)
    svg = report_figure.encode_vector("svg")
    ElementTree.fromstring(svg)
    assert svg.count(rb"a\x01\x1b\uffffb") == 4
    section = Section(name, name, [Table(name, [name], [[name]])], [report_figure], name)
    write_page(Path(), name, [name], [section])
    html = Path("report.html").read_text()
    assert not set(html) & set(name[1:-1])
    assert r"<td>a\x01\x1b\uffffb</td>" in html
