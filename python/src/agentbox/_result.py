"""What a finished command returns."""

from __future__ import annotations

import subprocess
from typing import TypeVar, Union

from ._changes import ChangeSet
from ._errors import CalledProcessError
from ._options import Args
from ._report import Report

Output = TypeVar("Output", bound=Union[str, bytes])


class Result(subprocess.CompletedProcess[Output]):
    """A `subprocess.CompletedProcess`, with agentbox's report.

    As there, `returncode` is -N for a command that signal N ended.
    """

    def __init__(
        self, args: Args, report: Report, stdout: Output | None, stderr: Output | None
    ) -> None:
        signal = report.signal if report.outcome == "signaled" else None
        super().__init__(args, -signal if signal else report.exit_code, stdout, stderr)
        self.report: Report = report
        self.changes: ChangeSet | None = ChangeSet(report.changes.name) if report.changes else None
        """The change set of a run with `workspace="cow"`, if that changed anything."""

    def check_returncode(self) -> None:
        """Raises `CalledProcessError` unless the command succeeded."""
        if self.returncode:
            error = CalledProcessError(self.returncode, self.args, self.stdout, self.stderr)
            error.report = self.report
            raise error
