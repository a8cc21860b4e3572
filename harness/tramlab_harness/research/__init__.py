"""The autoresearch loop: propose, screen, confirm, record.

This module is the interface for proposers. Plugins import it, so it stays light.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tramlab import hookimpl

lazy from .command_proposer import CommandProposer
lazy from .mission import ResearchMission
lazy from .optuna_proposer import OptunaProposer

__all__ = ["Proposal", "Proposer", "tramlab_proposers"]

type JsonObject = dict[str, Any]


@dataclass(frozen=True)
class Proposal:
    """An experiment that a proposer requests.

    Attributes
    ----------
    hypothesis
        Why the recipe should be faster than the champion.
    recipe
        The recipe's text.
    predicted_speedup
        The expected speedup over the champion.
    plugin_source
        The content of one Python file that defines the optimizers which `recipe` names.
    notes
        JSON data that is returned to the proposer in the `attempts` of each later brief.
    screen_only
        Whether to stop after the screen, and spend no time or alpha on a confirmation.
    module_sources
        The local modules that `recipe` or `plugin_source` imports, by path such as "helper.py".
        By default, they are read from the mission's directory and `sys.path`.
    """

    hypothesis: str
    recipe: str
    predicted_speedup: float | None = None
    plugin_source: str | None = None
    notes: JsonObject = field(default_factory=dict)
    screen_only: bool = False
    module_sources: dict[str, str] = field(default_factory=dict)


class InvalidProposalError(Exception):
    """A proposer's output is unusable. The ledger records a rejection, and the loop continues."""


class Proposer:
    """The base class of proposers. Keep no state outside the brief, so that a mission can resume.

    Parameters
    ----------
    mission
        The settings of the mission file.
    folder
        The directory of the mission file.
    """

    def __init__(self, mission: ResearchMission, folder: Path) -> None:
        self.mission = mission
        self.folder = folder

    def propose(self, brief: JsonObject) -> Proposal | None:
        """Return the next experiment, or None to end the mission.

        Parameters
        ----------
        brief
            The mission's goal, champion and earlier attempts, as JSON data.
        """
        raise NotImplementedError


@hookimpl
def tramlab_proposers() -> dict[str, type]:
    """Return the built-in proposers by name."""
    return {"optuna": OptunaProposer, "command": CommandProposer}
