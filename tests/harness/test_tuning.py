import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import optuna
import pytest

from harness_support import load_runs
from support import run_cli
from tramlab import Choice, LogUniform, Recipe, TramlabError, Uniform
from tramlab.toolkit import RecipeTemplate
from tramlab_harness import tune
from tramlab_harness.tuning.search_space import RecipeSearchSpace, find_fixed_settings
from tramlab_harness.tuning.tuner import RecipeTuner
from tramlab_plugins import IRLS, Adam, Handoff

CREATE_STUDIES = """
import sys, time
from pathlib import Path
from optuna.study import StudyDirection
from tramlab_harness.tuning.tuner import _open_storage

for index in range(3):
    Path(f"ready-{index}-{sys.argv[1]}").touch()
    while len(list(Path().glob(f"ready-{index}-*"))) < 2:
        time.sleep(0.001)
    with _open_storage(f"sqlite:///shared-{index}.db", Path()) as storage:
        storage.create_new_study([StudyDirection.MINIMIZE], sys.argv[1])
"""


def test_template_finds_nested_search_spaces():
    template = RecipeTemplate(
        "handoff(adam(epochs=uniform(2, 9), schedule=choice(None, cosine(final=0.1))), "
        "torch.optim.Adam(lr=loguniform(1e-4, 1), betas=(uniform(0, 1), 0.99)))"
    )
    assert template.spaces == {
        "0.epochs": Uniform(2, 9),
        "0.schedule": Choice("None", "cosine(final=0.1)"),
        "1.lr": LogUniform(1e-4, 1.0),
        "1.betas.0": Uniform(0.0, 1.0),
    }
    assert template.substitute(template.get_midpoint()) == (
        "handoff(adam(epochs=6, schedule=None), torch.optim.Adam(lr=0.01, betas=(0.5, 0.99)))"
    )


@pytest.mark.parametrize(
    "space", ["uniform(2, 1)", "loguniform(0, 1)", "uniform(1)", "uniform(a, b)"]
)
def test_template_rejects_invalid_range(space):
    with pytest.raises(TramlabError, match="needs a lower and a higher number"):
        RecipeTemplate(f"adam(lr={space})")


def test_search_space_varies_any_argument_and_keeps_explicit_settings():
    space = RecipeSearchSpace(
        "torch.optim.NAdam(lr=loguniform(1e-4, 0.1), momentum_decay=uniform(0, 0.02), epochs=7)"
    )
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    recipes = [space.suggest_recipe(study.ask()) for _ in range(10)]
    decays = {recipe.options["momentum_decay"] for recipe in recipes}
    assert len(decays) == 10
    assert all(0 <= decay <= 0.02 for decay in decays)
    assert all(1e-4 <= recipe.lr <= 0.1 for recipe in recipes)
    assert {recipe.epochs for recipe in recipes} == {7}
    assert len({recipe.batch_size for recipe in recipes}) > 1
    assert space.get_initial_params()["momentum_decay"] == 0.01


def test_changed_settings_of_object_are_fixed():
    assert find_fixed_settings(Handoff((Adam(lr=0.5),))) == {("stages",), ("stages", 0, "lr")}
    assert find_fixed_settings(Adam) == set()


@pytest.mark.slow
def test_tune_resumes_interrupted_trial_and_measures_winner_on_new_seeds(capsys, monkeypatch):
    arguments = ["tune", "handoff(adam(epochs=2, schedule=cosine), irls)", "--out", "out"]
    arguments += ["--workload", "stroke-ls", "--trials", 6, "--seeds", 2, "--minutes", 0.02]
    original_run_seed, interrupted_recipes = RecipeTuner._run_seed, []

    def interrupt_fourth_trial(tuner, run_config, *others):
        if len(tuner.study.trials) == 4:
            interrupted_recipes.append(run_config.recipe.text)
            raise KeyboardInterrupt
        return original_run_seed(tuner, run_config, *others)

    with monkeypatch.context() as patch:
        patch.setattr(RecipeTuner, "_run_seed", interrupt_fourth_trial)
        assert run_cli(capsys, *arguments)[0] == 130
    exit_code, output, _ = run_cli(capsys, *arguments)
    trials = optuna.load_study(study_name=None, storage="sqlite:///out/study.sqlite3").trials
    assert exit_code == 0
    assert len(trials) == 6
    assert trials[3].user_attrs["recipe"] == interrupted_recipes[0]
    assert all(trial.state.is_finished() for trial in trials)
    assert "stages0.adam.schedule.cosine.final" in trials[1].params
    assert Recipe.parse(output["winner"]).stages[0].epochs == 2
    assert not set(load_runs().seed) & set(load_runs("out/trials").seed)
    assert Path("out/plots/tuning-history.png").exists()


@pytest.mark.slow
def test_two_processes_can_create_one_storage_concurrently():
    processes = [subprocess.Popen([sys.executable, "-c", CREATE_STUDIES, name]) for name in "ab"]
    try:
        assert [process.wait(60) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    assert sorted(optuna.get_all_study_names("sqlite:///shared-2.db")) == ["a", "b"]


@pytest.mark.usefixtures("skip_report")
@pytest.mark.parametrize("out", ["why?", "a%20b"])
def test_study_is_in_output_directory_and_records_only_values_that_ran(out):
    @dataclass(frozen=True, kw_only=True)
    class LocalIRLS(IRLS):
        epochs: Annotated[int, Uniform(20, 40)] = 50
        unused: Annotated[float, Uniform(0.0, 1.0)] = 0.5

    result = tune(LocalIRLS, "anes96", trials=5, seeds=1, minutes=0.001, out=out)
    assert [path.name for path in Path().iterdir()] == [out]
    shutil.copy(Path(out, "study.sqlite3"), "copy.db")
    first, *others = optuna.load_study(study_name=None, storage="sqlite:///copy.db").trials
    assert first.params == {"curvature": "newton", "unused": 0.5}
    assert all(f"epochs={trial.params['epochs']}" in trial.user_attrs["recipe"] for trial in others)
    (summary,) = result.summary.tuning.values()
    assert summary.importance.keys() == {"curvature", "epochs", "unused"}
