"""The model file format: safetensors, with the spec as JSON in the header."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from .errors import TramlabError
from .model.node import from_json_tensor, to_json_tensor
from .model.outcomes import Spec
from .spec import spec_from_dict, spec_to_dict

FORMAT_VERSION = 3

_CORRUPTION_ERRORS = (
    SafetensorError,
    KeyError,
    ValueError,
    TypeError,
    RuntimeError,
    AttributeError,
)


class StoredModel(NamedTuple):
    """The contents of a model file."""

    spec: Spec
    state: Mapping[str, Tensor]
    history: dict[str, Any]


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` so that `path` holds all the old or all the new bytes, even after a crash."""
    temporary_path = path.with_name(f".{uuid4().hex}.partial")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)


def write_model(path: Path, model: StoredModel) -> None:
    """Write `model` in the current format. An existing `path` must be a model, or empty."""
    if path.is_file() and path.stat().st_size and not _is_model_file(path):
        raise TramlabError(
            f"{path} exists and is not a tramlab model. Remove it, or save elsewhere."
        )
    tensors = {key: tensor.cpu() for key, tensor in model.state.items()}
    # A long history would exceed the header's size limit.
    tensors["history"] = to_json_tensor(model.history)
    header = {"tramlab_model": str(FORMAT_VERSION), "spec": json.dumps(spec_to_dict(model.spec))}
    write_atomically(path, save(tensors, header))


def _is_model_file(path: Path) -> bool:
    """Return whether `path` is a safetensors file with tramlab's header."""
    try:
        with safe_open(path, "pt") as file:
            return "tramlab_model" in (file.metadata() or {})
    except SafetensorError:
        return False


def _migrate_v1_supports(tables: dict[str, dict[str, Any]]) -> None:
    """Set `support="real"` on the continuous nodes in `tables`, as format 1 had no other."""
    for table in tables.values():
        if table["kind"] == "continuous":
            table["support"] = "real"


def _migrate_v2_networks(tables: dict[str, dict[str, Any]]) -> None:
    """Set `main_effects=False` on the nodes in `tables`, as formats 1 and 2 had none."""
    for table in tables.values():
        table["main_effects"] = False


@contextmanager
def open_model(path: Path) -> Iterator[StoredModel]:
    """Yield the model stored at `path`, migrated to the current format.

    Errors while it is read, or used within the context, are reported as a corrupt file.
    """
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            version = int(header["tramlab_model"])
            if version > FORMAT_VERSION:
                raise TramlabError(
                    f"{path} was saved by a newer tramlab (format {version}). Upgrade to read it."
                )
            state = {key: tensor.clone() for key, tensor in file.get_tensors().items()}
        history = from_json_tensor(state.pop("history"))
        tables = json.loads(header["spec"])
        if version == 1:
            _migrate_v1_supports(tables)
        if version <= 2:
            _migrate_v2_networks(tables)
        yield StoredModel(spec_from_dict(tables), state, history)
    except TramlabError:
        raise
    except _CORRUPTION_ERRORS as error:
        raise TramlabError(f"{path} is not a tramlab model, or it is damaged ({error}).") from error
