"""Plugins can declare their fields and hooks in any form that Python allows."""

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

import pytest
import torch

from support import LINEAR, fit_flow, make_data
from tramlab import Choice, LogUniform, Recipe, TramlabError, Uniform, plugins
from tramlab.toolkit import find_explicit_settings, get_search_spaces
from tramlab_plugins import Adam

if TYPE_CHECKING:
    from decimal import Decimal
    from typing import Annotated as TypeCheckingAnnotated

type Eps = Annotated[float, LogUniform(1e-9, 1e-5)]
type Ranged[T] = Annotated[T, Uniform(1, 8)]
type Real = float
type EpsAlias = Eps
type Tree = int | tuple[Tree, ...]
AUTO = sentinel("AUTO")


@dataclass(frozen=True, kw_only=True)
class AnnotatedAdam(Adam):
    unit: ClassVar[Decimal | None] = None

    eps: Eps = 1e-8
    aliased: EpsAlias = 1e-8
    count: Ranged[int] = 2
    fraction: Ranged[Real] = 2.0
    ratio: Annotated[Real, Uniform(0, 1)] = 0.5
    optional: Eps | None = None
    mode: Annotated[Literal["a", "b"], Choice("a", "b")] = "a"
    unresolved: Decimal | None = None
    rates: frozendict[str, Real] = frozendict()
    limit: float | AUTO = AUTO
    tree: Tree = 0


def test_search_spaces_expand_aliases_with_their_number_type():
    spaces = get_search_spaces(AnnotatedAdam)
    assert spaces["eps"] == spaces["aliased"] == spaces["optional"] == LogUniform(1e-9, 1e-5)
    number_types = {
        name: type(spaces[name].low) for name in ("count", "fraction", "ratio", "epochs")
    }
    assert number_types == {"count": int, "fraction": float, "ratio": float, "epochs": int}
    assert spaces["mode"] == Choice("a", "b")
    assert "tree" not in spaces


def test_search_space_defined_only_for_type_checking_is_rejected():
    @dataclass(frozen=True, kw_only=True)
    class UnresolvedAdam(Adam):
        eps: TypeCheckingAnnotated[float, Uniform(0, 1)] = 0.5

    with pytest.raises(TramlabError, match="outside TYPE_CHECKING"):
        get_search_spaces(UnresolvedAdam)


def test_annotated_fields_accept_valid_values_and_round_trip():
    recipe = AnnotatedAdam(eps=1e-7, unresolved=3, rates={"a": 2.0}, limit=2.0, tree=(1, (2,)))
    assert recipe.rates == frozendict(a=2.0)
    assert hash(recipe)
    assert Recipe.parse(str(recipe)) == recipe
    assert AnnotatedAdam(limit="AUTO").limit is AUTO


@pytest.mark.parametrize(
    "settings", [{"eps": "x"}, {"count": 1.5}, {"rates": {"a": "x"}}, {"limit": "x"}, {"tree": "x"}]
)
def test_annotated_fields_reject_invalid_values(settings):
    with pytest.raises(TramlabError, match="is not valid"):
        AnnotatedAdam(**settings)


def test_local_torch_class_with_unresolved_annotation_fits():
    class AnnotatedSGD(torch.optim.SGD):
        def __init__(self, params, lr: float = 0.1, unit: Decimal | None = None):
            super().__init__(params, lr=lr)

    local_nll, torch_nll = (
        fit_flow(LINEAR, make_data(), None, recipe, epochs=2)[1].nll
        for recipe in (AnnotatedSGD, "torch.optim.SGD(lr=0.1)")
    )
    assert local_nll == torch_nll


def test_registry_resolves_lazily_imported_hook(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    (tmp_path / "lazy_impl.py").write_text(
        "import tramlab, tramlab_plugins\n"
        "tramlab_optimizers = tramlab.hookimpl(lambda: {'mine': tramlab_plugins.Lion})"
    )
    (tmp_path / "lazy_face.py").write_text("lazy from lazy_impl import tramlab_optimizers")
    registry = type(plugins())()
    registry.register(__import__("lazy_face"))
    assert list(registry.get_classes("optimizers")) == ["mine"]


def test_explicit_settings_depend_only_on_the_text():
    assert Recipe.parse("adam(lr=0.01)") == Recipe.parse("adam")
    assert (find_explicit_settings("adam(lr=0.01)"), find_explicit_settings("adam")) == (
        {("lr",)},
        set(),
    )
    assert find_explicit_settings(
        "mix(nodes={'x': handoff(adam(schedule=plateau(patience=3)))})"
    ) == {
        ("nodes",),
        ("nodes", "x", "stages"),
        ("nodes", "x", "stages", 0, "schedule"),
        ("nodes", "x", "stages", 0, "schedule", "patience"),
    }
