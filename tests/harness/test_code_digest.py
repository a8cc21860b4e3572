"""The digest of a recipe without a file changes with each edit to its code, and only then."""

import pickle
import sys
import threading
from types import ModuleType

import pytest

from tramlab import TramlabError
from tramlab_harness.execution.recipes import pack_recipe

CELL = """
from dataclasses import dataclass
from typing import Annotated
import numpy as np, torch, tramlab
lazy import colorsys

type Rate = Annotated[float, tramlab.LogUniform(1e-4, 0.1)]
SCALE, TABLE, WEIGHTS, NAMES = 1.0, np.array([1, 2]), torch.tensor([3.0]), {"a", "b"}
UNUSED, UNSET = 5, sentinel("UNSET")

def make_shift(offset):
    return lambda value: value + offset
shift = make_shift(0.25)

def scale_rate(rate, power=2):
    return shift(rate * SCALE * TABLE[0] * WEIGHTS[0].item() * len(NAMES)) ** power

class CellOptimizer(torch.optim.Optimizer):
    def __init__(self, parameters, lr=0.1):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=UNSET):
        return colorsys.ONE_THIRD + 7

@dataclass(frozen=True, kw_only=True)
class CellRecipe(tramlab.TorchOptimizer):
    lr: Rate = 0.01

    @property
    def rate(self):
        return scale_rate(self.lr)

    def build(self, parameters):
        return CellOptimizer(parameters, lr=self.rate)
"""


@pytest.fixture
def execute_cell(monkeypatch):
    def execute_source(source, filename="first"):
        monkeypatch.setitem(sys.modules, "cell", module := ModuleType("cell"))
        exec(compile(source, filename, "exec"), vars(module))
        return module

    return execute_source


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("= 1.0,", "= 2.0,"),
        ("[1, 2]", "[1, 3]"),
        ("[3.0]", "[4.0]"),
        ('"b"', '"c"'),
        ("0.25", "0.5"),
        ("power=2", "power=3"),
        ("** power", "* power"),
        ("+ 7", "+ 8"),
        ("= 0.01", "= 0.02"),
        ("1e-4", "1e-3"),
    ],
)
def test_edit_changes_digest(execute_cell, old, new):
    before = pack_recipe(execute_cell(CELL).CellRecipe)
    after = pack_recipe(execute_cell(CELL.replace(old, new)).CellRecipe)
    assert before.text == after.text == "cell.CellRecipe"
    assert before.digest != after.digest


def test_digest_ignores_layout_unused_names_and_prior_use(execute_cell):
    expected = pack_recipe(execute_cell(CELL).CellRecipe).digest
    module = execute_cell("# A comment.\n\n" + CELL.replace("= 5,", "= 6,"), "second")
    assert pack_recipe(module.CellRecipe).digest == expected
    module.CellRecipe().build([module.WEIGHTS]).step()
    assert pack_recipe(module.CellRecipe).digest == expected


def test_recipe_unpickles_without_its_module(execute_cell):
    module = execute_cell(CELL)
    packed, expected_rate = pack_recipe(module.CellRecipe), module.CellRecipe().rate
    del sys.modules["cell"]
    assert pickle.loads(packed.pickled).rate == expected_rate


def test_error_names_unpicklable_object(execute_cell):
    module = execute_cell(CELL)
    module.SCALE = threading.Lock()
    with pytest.raises(TramlabError, match="cell.CellRecipe cannot be sent.*lock"):
        pack_recipe(module.CellRecipe)
