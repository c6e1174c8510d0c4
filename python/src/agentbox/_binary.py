"""Finds the agentbox binary."""

from __future__ import annotations

import functools
import os
from pathlib import Path

from ._errors import SetupError


def find_binary() -> str:
    """The program that makes the sandboxes: `$AGENTBOX_BIN`, or else the wheel's own.

    `PATH` is never searched, since a command may have written to a directory on it.
    """
    binary = os.environ.get("AGENTBOX_BIN") or _installed()
    if binary is None:
        raise SetupError("cannot find the agentbox binary; install the wheel, or set AGENTBOX_BIN")
    if not (os.path.isabs(binary) and os.path.isfile(binary) and os.access(binary, os.X_OK)):
        raise SetupError(
            f"{binary!r} is not the absolute path of a program; "
            "set AGENTBOX_BIN to that of the agentbox binary"
        )
    return binary


@functools.cache
def _installed() -> str | None:
    # Here, because it takes longer to import than a sandbox takes to start.
    from importlib import metadata

    site = Path(__file__).resolve().parent.parent
    for distribution in metadata.distributions(name="agentbox", path=[str(site)]):
        recorded = [site / file for file in distribution.files or () if file.name == "agentbox"]
        # `pip install --target` moves scripts without correcting the record.
        for path in [site / "bin/agentbox", *recorded]:
            if path.is_file():
                return str(path.resolve())
    return None
