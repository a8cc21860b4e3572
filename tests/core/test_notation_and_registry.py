"""The text form of recipes, and plugin discovery."""

import sys
from types import SimpleNamespace

import pytest

from support import ROOT
from tramlab import PluginWarning, Recipe, TramlabError, hookimpl
from tramlab.registry import discovery, hooks
from tramlab_plugins import LBFGS, Adam, Handoff, Lion, Mix, Plateau


@pytest.mark.parametrize(
    "text",
    [
        "adam",
        "adam(lr=0.03, schedule=plateau(patience=10))",
        "handoff(adam(epochs=20), lbfgs)",
        "mix(classical=irls, flexible=kfac, "
        "nodes={'x3': handoff(mix(default=lion), lbfgs), 'a \"b\"': sgd})",
        "irls(curvature='fisher')",
        "torch.optim.NAdam(lr=0.01, schedule=cosine, betas=(0.8, 0.9))",
    ],
)
def test_text_round_trips(text):
    assert str(Recipe.parse(text)) == text


def test_text_and_classes_agree():
    expected = Mix(
        default=Handoff((Adam(schedule=Plateau(patience=3)), LBFGS())), nodes={"x": "lion"}
    )
    assert (
        Recipe.parse(
            'mix(nodes={"x": lion}, default=handoff(adam(schedule="plateau(patience=3)"), lbfgs()))'
        )
        == expected
    )
    assert expected.nodes["x"] == Lion()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("adamm", "Did you mean 'adam'"),
        ("adam(lrr=1)", "Did you mean 'lr'"),
        ("adam(0.1)", "by name"),
        ("adam(lr=1, lr=2)", "twice"),
        ("adam(lr='fast')", "valid number"),
        ("adam(lr=1", "Cannot read"),
        ("adam(lr=1+1)", "not a plain value"),
        ("adam(schedule=lion)", "no scheduler 'lion'"),
        ("plateau", "no optimizer"),
        ("handoff()", "lacks a setting"),
        ("__import__('os').getcwd()", "Cannot read"),
        ("os.getcwd()", "not a recipe"),
        ("torch.optim.Adam(beta=1)", "Did you mean 'betas'"),
        ("handoff(" * 17 + "adam" + ")" * 17, "at most 16 deep"),
    ],
)
def test_parse_rejects_invalid_text(text, message):
    with pytest.raises(TramlabError, match=message):
        Recipe.parse(text)


def install_package(directory, name, source):
    (directory / f"{name}.py").write_text(source)
    (info := directory / f"{name}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[tramlab]\n{name} = {name}\n")


def test_faulty_packages_warn_and_others_still_load(tmp_path, monkeypatch):
    hook = "import tramlab, tramlab_plugins\n@tramlab.hookimpl\ndef tramlab_{}(): return {}"
    install_package(tmp_path, "a_broken", "import nowhere")
    install_package(tmp_path, "b_misspelt", hook.format("optimisers", "{}"))
    install_package(tmp_path, "c_raises", hook.format("optimizers", "1 / 0"))
    install_package(
        tmp_path,
        "d_twin",
        hook.format("optimizers", "dict.fromkeys(['adam', 'mine'], tramlab_plugins.Lion)"),
    )
    monkeypatch.syspath_prepend(tmp_path)
    registry = discovery.PluginRegistry()
    with pytest.warns(PluginWarning) as caught:
        registry.load_installed()
        classes = registry.get_classes("optimizers")
    assert (classes["adam"], classes["mine"]) == (Adam, Lion)
    expected = (
        "'a_broken'",
        "Did you mean 'tramlab_optimizers'",
        "'c_raises'",
        "Both 'tramlab' and 'd_twin'",
    )
    assert [
        text in str(warning.message) for text, warning in zip(expected, caught, strict=True)
    ] == [True] * 4
    assert "a_broken" not in sys.modules


def test_plugin_can_be_registered_in_code():
    registry = discovery.PluginRegistry()
    registry.register(SimpleNamespace(tramlab_schedulers=hookimpl(lambda: {"mine": Plateau})))
    assert registry.get_classes("schedulers") == {"mine": Plateau}


@pytest.mark.parametrize("hook", [name for name in vars(hooks) if name.startswith("tramlab_")])
def test_every_hook_has_docs_and_built_ins(hook):
    assert hook in (ROOT / "docs/plugins.md").read_text()
    assert discovery.plugins().get_classes(hook.removeprefix("tramlab_"))
