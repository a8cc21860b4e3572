"""A proposer that runs an external program, with JSON on its standard input and output."""

import json
import subprocess
from typing import Annotated

from pydantic import Field

from tramlab import TramlabError

from ..config import Positive
from ..execution.processes import kill_process_tree
from ..provenance import read_local_modules
from ..validation import StrictModel
from . import InvalidProposalError, JsonObject, Proposal, Proposer


class _ProposalMessage(StrictModel):
    """The program's output: a `Proposal`, whose plugin may also be given as a path."""

    hypothesis: Annotated[str, Field(min_length=1)]
    recipe: str
    predicted_speedup: Positive | None = None
    plugin_source: str | None = None
    plugin_file: str | None = None
    notes: JsonObject = Field(default_factory=dict)
    screen_only: bool = False


class CommandProposer(Proposer):
    """Runs any program, which reads the brief as JSON and prints a proposal."""

    def propose(self, brief: JsonObject) -> Proposal | None:
        stdout = self._run_command(json.dumps(brief).encode())
        try:
            return self._parse_proposal(stdout)
        except (ValueError, OSError) as error:
            cause = (
                getattr(error, "strerror", None) or error
            )  # Keeps local paths out of the ledger.
            raise InvalidProposalError(
                f"the command's output is invalid: {cause}. It began with {stdout[:80]!r}"
            ) from None

    def _run_command(self, stdin: bytes) -> bytes:
        """Run the mission's `command` on the input `stdin`, and return its standard output.

        Unless it exits with 0 within `command_timeout_s`, its whole process tree is killed.
        """
        timeout_s = self.mission.command_timeout_s
        with subprocess.Popen(
            self.mission.command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=self.folder,
            process_group=0,
        ) as process:
            try:
                stdout, _ = process.communicate(stdin, timeout=timeout_s)
            except subprocess.TimeoutExpired:
                message = f"the command did not finish within command_timeout_s = {timeout_s:g}"
                raise InvalidProposalError(message) from None
            finally:
                if process.returncode != 0:
                    kill_process_tree(process.pid)
        if process.returncode:
            raise TramlabError(
                f"The proposer command exited with code {process.returncode}. "
                "Fix it and run this again to resume."
            )
        return stdout

    def _parse_proposal(self, stdout: bytes) -> Proposal | None:
        """Return the proposal in the JSON `stdout`, or None if that is empty or `null`."""
        content = json.loads(stdout.strip() or "null")
        if content is None:
            return None
        message = _ProposalMessage.from_content(content, "the proposal")
        values = message.model_dump(exclude={"plugin_file"})
        if message.plugin_file:
            path = self.folder / message.plugin_file
            values["plugin_source"] = source = path.read_text("utf-8-sig")
            values["module_sources"] = read_local_modules(message.recipe, source, path.parent)
        return Proposal(**values)
