"""tramlab overwrites only the files that it wrote and that nobody has edited since."""

import errno
import io
import json
from hashlib import sha256
from pathlib import Path

import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from harness_support import copy_fixture, read_contents
from support import run_cli
from tramlab import TramlabError
from tramlab_harness.storage import ownership
from tramlab_harness.storage.directory import Manifest, open_directory
from tramlab_harness.storage.ownership import ForeignFileError, write_owned_files


def encode_png(software=None):
    """Return a tiny PNG file, with `software` as a text chunk as release 0.2 wrote it."""
    buffer, info = io.BytesIO(), PngInfo()
    if software:
        info.add_text("Software", software)
    Image.new("RGB", (2, 2)).save(buffer, "png", pnginfo=info)
    return buffer.getvalue()


def assert_report_is_refused(capsys, name, directory, *options):
    contents = read_contents(directory)
    exit_code, _, stderr = run_cli(capsys, "report", "out", "--out", directory, *options)
    assert exit_code == 2
    assert f"{name} was not written by tramlab, or was edited" in stderr
    assert read_contents(directory) == contents


@pytest.mark.parametrize(
    ("fixture", "name"),
    [("ledger-1", "report.html"), ("ledger-1", "plots/progress.png"), ("grid-1", "report.html")],
)
def test_report_keeps_foreign_file(capsys, fixture, name):
    copy_fixture(fixture)
    Path("user/plots").mkdir(parents=True)
    Path("user", name).write_bytes(encode_png())
    assert_report_is_refused(capsys, name, "user")


@pytest.mark.parametrize("name", ["report.html", "plots/sensitivity.png"])
def test_report_keeps_edited_file_until_it_is_removed(capsys, name):
    path = copy_fixture("grid-1") / name
    assert run_cli(capsys, "report", "out")[0] == 0
    path.write_bytes(path.read_bytes() + b"\n")
    assert_report_is_refused(capsys, name, "out")
    path.unlink()
    assert run_cli(capsys, "report", "out")[0] == 0


def test_paper_export_replaces_own_files_but_keeps_edited_one(capsys):
    copy_fixture("ledger-1")
    for _ in range(2):
        assert run_cli(capsys, "report", "out", "--paper")[0] == 0
    assert b"<svg" in Path("out/paper/progress.svg").read_bytes()
    table = next(Path("out/paper").glob("*.tex"))
    table.write_text("edited")
    assert_report_is_refused(capsys, table.name, "out", "--paper")


def test_report_adopts_files_of_first_release(capsys):
    plot = copy_fixture("fusion-1") / "plots/fusion-map.png"
    released_plot = plot.read_bytes()
    assert run_cli(capsys, "report", "out")[0] == 0
    hashes = json.loads(Path("out/.written.json").read_text())
    assert hashes["plots/fusion-map.png"] == sha256(plot.read_bytes()).hexdigest()
    Path("out/report.html").unlink()
    assert run_cli(capsys, "report", "out")[0] == 0
    assert plot.read_bytes() != released_plot


@pytest.mark.parametrize("software", ["tramlab", "another program"])
def test_unrecorded_plot_is_adopted_only_with_marker_of_earlier_release(software):
    Path("plots").mkdir()
    Path("plots/a.png").write_bytes(encode_png(software))
    if software == "tramlab":
        write_owned_files(Path(), {"plots/a.png": b"new"})
        assert Path("plots/a.png").read_bytes() == b"new"
    else:
        with pytest.raises(ForeignFileError, match="a.png"):
            write_owned_files(Path(), {"plots/a.png": b"new"})


@pytest.mark.parametrize("next_content", [b"second", b"third"])
def test_interrupted_write_can_be_repeated(monkeypatch, next_content):
    original_write = ownership.write_atomically

    def write_until_full(path, content):
        if path.name == "b":
            raise OSError(errno.ENOSPC, "No space left on device")
        original_write(path, content)

    write_owned_files(Path(), dict.fromkeys("ab", b"first"))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(ownership, "write_atomically", write_until_full)
        write_owned_files(Path(), dict.fromkeys("ab", b"second"))
    assert [Path(name).read_bytes() for name in "ab"] == [b"second", b"first"]

    paths = write_owned_files(Path(), dict.fromkeys("ab", next_content))
    assert [path.read_bytes() for path in paths] == [next_content] * 2
    Path("a").write_bytes(b"first")  # Only the latest hash remains valid.
    with pytest.raises(ForeignFileError):
        write_owned_files(Path(), {"a": b""})


def test_references_command_keeps_foreign_file(capsys):
    arguments = ["references", "stroke-ls", "--out", "."]
    for _ in range(2):
        assert run_cli(capsys, *arguments)[0] == 0
    Path("stroke-ls.json").write_text('{"user": 1}')
    assert run_cli(capsys, *arguments)[0] == 2
    assert Path("stroke-ls.json").read_text() == '{"user": 1}'


@pytest.mark.parametrize("name", ["mission.json", ".lock", "runs.parquet", "report.html"])
def test_mission_keeps_foreign_file(name):
    Path(name).write_text("user")
    manifest = Manifest(mission={}, code="", command="", baseline="")
    with pytest.raises(TramlabError, match=name), open_directory(Path(), manifest):
        pass
    assert Path(name).read_text() == "user"
