"""What a mission file may set, and what belongs to the invocation alone."""

from pathlib import Path

import pytest

from harness_support import write_mission
from support import run_cli

RECIPES = 'recipes = ["irls"]\n'


@pytest.mark.parametrize(
    ("line", "key"),
    [
        ('out = "elsewhere"', "out"),
        ('storage = "sqlite:///elsewhere.db"', "storage"),
        ("minutes = 1", "minutes"),
        ('base_directory = "elsewhere"', "base_directory"),
        ("plugin_files = []", "plugin_files"),
        ('reproduce_command = "ls"', "reproduce_command"),
        ('workloads = [{ name = "mine", source = { data = "a.csv", dag = "a.toml" } }]', "source"),
    ],
)
def test_mission_file_cannot_set_invocation_field(capsys, line, key):
    exit_code, _, stderr = run_cli(capsys, "run", write_mission(RECIPES + line))
    assert exit_code == 2
    assert "mission.toml" in stderr
    assert f"unknown key {key!r}" in stderr
    assert list(Path().iterdir()) == [Path("mission.toml")]


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("recipes = [1]", "recipes.0"),
        ('recipes = [{ name = "adam" }]', "recipes.0"),
        ('recipes = "adam"', "recipes"),
        (RECIPES + "baseline = true", "baseline"),
        (RECIPES + "workloads = [3]", "workloads.0"),
        (RECIPES + 'seeds = "2"', "seeds"),
    ],
)
def test_mission_value_of_wrong_type_is_named(capsys, text, key):
    exit_code, _, stderr = run_cli(capsys, "run", write_mission(text))
    assert exit_code == 2
    assert stderr.startswith(f"Error: mission.toml: {key}: ")
