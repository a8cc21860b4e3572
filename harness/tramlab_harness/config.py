"""`Config`: all that a command is asked to do, from the command line, Python or a mission file."""

import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, model_validator

lazy import tramlab_missions
lazy from tramlab import Recipe, TramlabError, plugins
lazy from tramlab.toolkit import suggest_name
lazy from tramlab_missions import Workload, suites

from .provenance import PluginFile
from .validation import StrictModel, read_toml

MAX_RUNS = 100_000  # Days of work. Rejects a mistyped `seeds` or `trials`.

type FilePath = str | Path
type Metric = Literal["time", "work"]
type Positive = Annotated[float, Field(gt=0)]
type Count = Annotated[int, Field(gt=0, le=MAX_RUNS)]
# Text, a recipe, its class, or a class or function that creates a torch optimizer.
type RecipeSource = str | Recipe | Callable[..., Any]
# The name of a workload or suite, a workload, its class, or a table as in a mission file.
type WorkloadSource = str | Workload | type[Workload] | Mapping[str, Any]


def to_list(value: object) -> list[Any]:
    """Return an argument that takes one item or several as a list."""
    is_collection = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    return list(value) if is_collection else [value]  # type: ignore[call-overload]


def format_recipe(source: RecipeSource) -> str:
    """Return the text by which results name a recipe. An optimizer class gives its import path."""
    if isinstance(source, str):
        return source
    recipe = Recipe.parse(source)
    if isinstance(source, type | FunctionType) and type(recipe) is not source:
        return f"{source.__module__}.{source.__qualname__}"
    return str(recipe)


def _validate_recipe(source: Any) -> Any:
    format_recipe(source)
    return source


type _RecipeField = Annotated[Any, AfterValidator(_validate_recipe), PlainSerializer(format_recipe)]


class WorkloadConfig(StrictModel):
    """A registered workload or suite by `name`, or the user's `data` and `dag` files."""

    name: str | None = None
    data: str | None = None
    dag: str | None = None
    decimal: Literal[".", ","] = "."
    options: dict[str, Any] = Field(default_factory=dict)
    practical: Positive | None = None
    tight: Positive | None = None
    budget_s: Positive | None = None
    budget_work: Positive | None = None
    # From Python: a `Workload`, or the keyword arguments of a `TableWorkload`.
    source: Any = Field(default=None, exclude=True)

    @model_validator(mode="after")
    def _validate_complete(self) -> Self:
        if (self.data is None) != (self.dag is None) or not (self.name or self.data):
            raise ValueError("a workload needs a name, or both a data file and a DAG file")
        return self

    @property
    def label(self) -> str:
        """The workload's name in results, with its options."""
        name = self.name or Path(self.data or "").stem
        options = ", ".join(f"{key}={value}" for key, value in self.options.items())
        return f"{name}({options})" if options else name

    def to_stored(self) -> dict[str, Any]:
        """Return the keys for `mission.json`. A path may hold a user name, so it is cut short."""
        stored = self.model_dump(exclude_defaults=True)
        return stored | {key: Path(stored[key]).name for key in ("data", "dag") if key in stored}


def _to_workload_table(source: Any) -> Any:
    """Return the keys of a `WorkloadConfig` for any `WorkloadSource`."""
    if isinstance(source, str):
        return {"name": source}
    if isinstance(source, type) and issubclass(source, Workload):
        source = source()
    if not isinstance(source, Workload):
        return source
    cls = type(source)
    names = (name for name, listed in plugins().get_classes("workloads").items() if listed is cls)
    # A suite's workload fills in its targets on construction, so its field defaults do not apply.
    default = cls() if isinstance(source, suites.SuiteWorkload) else None
    options = {
        field.name: value
        for field in fields(source)
        if isinstance(value := getattr(source, field.name), int | float | str)
        and value != getattr(default, field.name, field.default)
    }
    return {"name": next(names, cls.__name__), "options": options, "source": source}


def _expand_suite_names(names: list[Any]) -> list[Any]:
    return [*suites.SUITES.get(name, [name]) for name in names]


def _expand_suites(workloads: list[WorkloadConfig]) -> list[WorkloadConfig]:
    """Replace each suite by its workloads, which inherit the other keys of its table."""
    return [
        workload.model_copy(update={"name": name})
        for workload in workloads
        for name in ([workload.name] if workload.data else _expand_suite_names([workload.name]))
    ]


type WorkloadConfigs = Annotated[
    list[Annotated[WorkloadConfig, BeforeValidator(_to_workload_table)]],
    Field(min_length=1),
    AfterValidator(_expand_suites),
]


def default_to_suite(name: str) -> Any:
    """Return a `WorkloadConfigs` field whose default is the workloads of the suite `name`."""
    return Field(default_factory=lambda: [name], validate_default=True)


def list_builtin_missions() -> dict[str, Path]:
    """Return the path of each mission file that ships with tramlab, by name."""
    directory = Path(tramlab_missions.__file__).parent / "missions"
    return {path.stem: path for path in sorted(directory.glob("*.toml"))}


class BaseConfig(StrictModel):
    """The settings of both benchmark and research missions."""

    description: str = ""
    workloads: WorkloadConfigs = default_to_suite("standard")
    plugins: list[str] = Field(default_factory=list)  # Relative to the mission file.
    budget_s: Annotated[float, Field(gt=0, le=86_400)] | None = None
    metric: Metric = "time"
    budget_work: Positive | None = None
    memory_gb: Positive = 4.0

    # These belong to one invocation, not to the mission.
    command_name: str = Field(default="", exclude=True)
    reproduce_command: str = Field(default="", exclude=True)
    out: FilePath | None = Field(default=None, exclude=True)
    storage: str | None = Field(default=None, exclude=True)  # An Optuna URL.
    base_directory: Path = Field(default=Path(), exclude=True)  # Of relative paths.
    plugin_files: tuple[PluginFile, ...] = Field(default=(), exclude=True)  # All, loaded.

    @model_validator(mode="after")
    def _validate_budget_metric(self) -> Self:
        if self.budget_work and self.metric != "work":
            raise ValueError(
                f"budget_work={self.budget_work:g} needs the work metric: --metric work, "
                'or metric = "work"'
            )
        return self

    @classmethod
    def from_file(cls, command_name: str, mission: FilePath, arguments: Mapping[str, Any]) -> Self:
        """Read the built-in mission or TOML file `mission`, and load its plugins.

        Of the call's `arguments`, `metric` overrides the file's, and `plugins` add to the file's.
        """
        builtins = list_builtin_missions()
        path = Path(mission) if Path(mission).is_file() else builtins.get(str(mission))
        if path is None:
            raise TramlabError(
                f"{str(mission)!r} is neither a file nor a built-in mission. "
                f"{suggest_name(mission, builtins)}"
            )
        content, directory_name = read_toml(path), path.stem
        if (metric := arguments.get("metric")) not in (None, content.get("metric", "time")):
            content["metric"] = metric
            directory_name += f"-{metric}"
        config = cls.from_content(content, str(path))
        plugin_paths = [path.parent / name for name in config.plugins]
        plugin_paths += map(Path, to_list(arguments.get("plugins", ())))
        return config.model_copy(
            update={
                "command_name": command_name,
                "reproduce_command": _format_command([command_name, Path(mission).name], arguments),
                "out": arguments.get("out") or Path("out", directory_name),
                "storage": arguments.get("storage"),
                "base_directory": path.parent,
                "plugin_files": tuple(map(PluginFile.from_path, plugin_paths)),
            }
        )

    def to_stored(self) -> dict[str, Any]:
        """Return the keys that identify this mission, as `mission.json` stores them."""
        stored = self.model_dump(exclude_defaults=True, exclude={"description", "memory_gb"})
        stored["workloads"] = [workload.to_stored() for workload in self.workloads]
        if self.plugins:
            stored["plugins"] = [Path(name).name for name in self.plugins]
        return stored


class TuningConfig(StrictModel):
    """The tuning effort for each recipe. No `workloads` means all of the mission's."""

    trials: Count = 30
    seeds: Count = 3
    workloads: Annotated[list[str], AfterValidator(_expand_suite_names)] = Field(
        default_factory=list
    )


class FusionConfig(StrictModel):
    """The fits that the fusion study times."""

    batch_sizes: list[Count] = Field(default_factory=lambda: [64, 512, 4096])
    epochs: Count = 10


class Config(BaseConfig):
    """Recipes to measure on workloads."""

    recipes: list[_RecipeField] = Field(default_factory=list)
    baseline: _RecipeField = Field(default_factory=lambda: suites.BASELINE)
    seeds: Count = 5
    threads: Annotated[int, Field(gt=0, le=256)] = 1
    device: str = "cpu"
    tuning: TuningConfig | None = None
    study: Literal["freezing", "fusion", "field"] | None = None
    fusion: FusionConfig = Field(default_factory=FusionConfig)
    minutes: Positive | None = Field(default=None, exclude=True)  # For a sequential test.

    @classmethod
    def from_arguments(
        cls, command_name: str, recipes: object, arguments: Mapping[str, Any], /, **overrides: Any
    ) -> Self:
        """Build the config of a call, and load its plugins.

        `arguments` are the call's, named as its command's options. Each sets the field of its name,
        if there is one, unless `overrides` does. None leaves a field at its default.
        """
        recipes, workloads = to_list(recipes), to_list(arguments.get("workloads", ()))
        plugin_paths = list(map(Path, to_list(arguments.get("plugins", ()))))
        arguments = {**arguments, "workloads": workloads, "plugins": plugin_paths}
        values = {name: value for name, value in arguments.items() if name in cls.model_fields}
        values |= {
            "recipes": recipes,
            "workloads": [*workloads, *_describe_user_data(arguments)] or None,
            "plugins": None,
            "plugin_files": tuple(map(PluginFile.from_path, plugin_paths)),
            "command_name": command_name,
            "reproduce_command": _format_command([command_name, *recipes], arguments),
            **overrides,
        }
        return cls.from_content({key: value for key, value in values.items() if value is not None})

    @property
    def fixed_seed_count(self) -> int | None:
        """`seeds` if it was given. Without it, a comparison is sequential."""
        return self.seeds if "seeds" in self.model_fields_set else None

    def to_stored(self) -> dict[str, Any]:
        stored = super().to_stored()
        stored["baseline"] = format_recipe(self.baseline)  # Always, as the default may change.
        if self.fixed_seed_count:
            stored["seeds"] = self.seeds
        if self.study == "field":  # It stays the same mission when a member is added.
            return {key: stored[key] for key in stored if key not in ("recipes", "plugins")}
        return stored

    @model_validator(mode="after")
    def _validate_references(self) -> Self:
        if not self.recipes and self.study != "fusion":
            raise ValueError('recipes must list at least one recipe, as in recipes = ["adam"]')
        labels = [workload.label for workload in self.workloads]
        for name in self.tuning.workloads if self.tuning else ():
            if name not in labels:
                advice = suggest_name(name, labels)
                raise ValueError(f"tuning names {name!r}, which is not a workload here. {advice}")
        return self

    @model_validator(mode="after")
    def _validate_field_study(self) -> Self:
        """A field's table must be valid on other machines."""
        if self.study != "field":
            return self
        if self.metric != "work" or self.tuning is None or self.seeds < 2:
            raise ValueError('a field needs metric = "work", a [tuning] table, and 2 seeds or more')
        has_data_files = any(workload.data for workload in self.workloads)
        if self.baseline != suites.BASELINE or self.budget_work or has_data_files:
            raise ValueError("a field needs listed workloads, their budgets, the default baseline")
        return self

    @model_validator(mode="after")
    def _validate_run_count(self) -> Self:
        seeds, minutes = self.fixed_seed_count, self.minutes
        if seeds and minutes:
            raise ValueError(
                f"seeds and minutes are mutually exclusive, got {seeds=} and {minutes=}."
            )
        tuning_runs = self.seeds + self.tuning.trials * self.tuning.seeds if self.tuning else 0
        run_count = len(self.workloads) * (len(self.recipes) + 1) * (self.seeds + tuning_runs)
        if run_count > MAX_RUNS:
            raise ValueError(f"this mission has {run_count:,} runs, and the limit is {MAX_RUNS:,}")
        return self


def _describe_user_data(arguments: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the workload table for the arguments `data`, `dag` and `decimal`, if they are set."""
    data, dag, decimal = arguments.get("data"), arguments.get("dag"), arguments.get("decimal", ".")
    if (data is None) != (dag is None):
        raise TramlabError("Give both --data and --dag. In Python, these are data= and dag=.")
    if data is None:
        return []
    if isinstance(data, str | Path) and isinstance(dag, str | Path):
        return [{"data": str(data), "dag": str(dag), "decimal": decimal}]
    return [{"name": "data", "source": {"data": data, "dag": dag, "decimal": decimal}}]


# They do not change a result, and may hold a user name or a password.
_UNRECORDED_ARGUMENTS = ("out", "workers", "cluster", "storage")
_PATH_ARGUMENTS = ("data", "dag", "plugins", "field")
_REPEATED_OPTIONS = frozendict(workloads="workload", plugins="plugin")


def _format_command(positional: list[Any], arguments: Mapping[str, Any]) -> str:
    """Return the command line that repeats a call, with file names in place of paths."""
    words = list(positional)
    for name, argument in arguments.items():
        is_unset = argument is None or (name == "decimal" and argument == ".")
        if is_unset or name in _UNRECORDED_ARGUMENTS:
            continue
        option = "--" + _REPEATED_OPTIONS.get(name, name).replace("_", "-")
        for value in to_list(argument) if name in _REPEATED_OPTIONS else [argument]:
            is_path = name in _PATH_ARGUMENTS and isinstance(value, str | Path)
            words += [option, Path(value).name if is_path else value]
    if all(isinstance(word, str | int | float) for word in words):
        return shlex.join(["tramlab", *map(str, words)])
    return format_python_call(positional[0])


def format_python_call(command_name: str) -> str:
    """Return the instruction that repeats a call which has no command line."""
    return f"tramlab_harness.{command_name}(...) in Python, with the same arguments"
