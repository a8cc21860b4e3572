"""Validates TOML files and call arguments with pydantic, with errors that say what to change."""

import tomllib
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, model_validator

lazy from tramlab import TramlabError
lazy from tramlab.toolkit import suggest_name

MAX_TOML_MEGABYTES = 4  # A DAG at the limit of 5,000 nodes takes less than one.


class StrictModel(BaseModel):
    """An immutable model that coerces no value and rejects unknown keys.

    A field with `exclude=True` is never stored, and cannot be set by a file.
    """

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, content: Any, info: ValidationInfo) -> Any:
        is_from_file = info.context != "arguments"
        names = [n for n, field in cls.model_fields.items() if not (is_from_file and field.exclude)]
        for key in content if isinstance(content, dict) else ():
            if key not in names:
                raise ValueError(f"unknown key {key!r}. {suggest_name(key, names)}")
        return content

    @classmethod
    def from_content(cls, content: Any, source: str = "") -> Self:
        """Validate the parsed `content` of the file `source`, or without one a call's arguments.

        Raises `TramlabError`, which names `source` and the first invalid key.
        """
        try:
            return cls.model_validate(content, context=None if source else "arguments")
        except ValidationError as failure:
            error = failure.errors()[0]
        message = error["msg"].removeprefix("Value error, ")
        if error["type"] in ("dict_type", "model_type"):
            message = 'it must be a table, as in { name = "value" }'
        if error["type"] not in ("value_error", "missing"):
            message += f", got {error['input']!r:.80}"
        key = ".".join(map(str, error["loc"]))
        raise TramlabError(": ".join(filter(None, (source, key, message))))


def read_toml(path: Path) -> dict[str, Any]:
    """Parse the TOML file at `path`. Raises `TramlabError` if it is too large or malformed."""
    if path.stat().st_size > MAX_TOML_MEGABYTES * 2**20:
        raise TramlabError(
            f"{path} is larger than {MAX_TOML_MEGABYTES} MB, so it cannot be a mission or a DAG."
        )
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise TramlabError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hint = "Text, and names with spaces or dots, go in straight quotes."
        raise TramlabError(f"{path} is not valid TOML: {error}. {hint}") from None
