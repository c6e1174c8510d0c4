"""A named sandbox, which lasts from one command to the next."""

from __future__ import annotations

import json
import os
import subprocess
import threading
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, overload

from ._call import Call
from ._changes import ChangeSet, note_end
from ._errors import SandboxError, SetupError
from ._launch import Launch, read_report, starting
from ._options import Args, CallOptions, Duration, Options, refuse_unknown
from ._report import Report
from ._result import Result

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class Sandbox:
    """Keeps scratch files, background servers and a change set across commands.

        with agentbox.Sandbox(policy="dev", workspace="cow") as box:
            box.run("make check", shell=True)
        print(box.changes.diff().decode())

    It ends when the block is left, when `lifetime` has passed, when it runs out of memory, and
    when this program dies. `async with` works too. Any number of threads or tasks may run
    commands in it at once, and `timeout` is the limit of each.
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        lifetime: Duration | None = None,
        **options: Unpack[Options],
    ) -> None:
        refuse_unknown(options, Options, "Sandbox")
        self.name: str = f"py-{os.urandom(6).hex()}" if name is None else name
        """What `agentbox ps` and `agentbox exec --in` call it."""
        self.warnings: list[str] = []
        """What agentbox had to say when it started."""
        self.report: Report | None = None
        """The result of its whole life, once it has been stopped."""
        self._options = {**options, "lifetime": lifetime}
        self._process: subprocess.Popen[bytes] | None = None
        self._changes: ChangeSet | None = None
        self._is_ready = False
        self._reading = threading.Lock()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    async def __aenter__(self) -> Self:
        import asyncio

        process = self._spawn()
        try:
            await asyncio.to_thread(self._await_ready, process)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        import asyncio

        # At once, so that it ends even if the wait is cancelled.
        self._ask_to_end()
        await asyncio.to_thread(self.stop)

    def start(self) -> Self:
        """Starts it, for use without `with`. Raises `SetupError` if that cannot be done."""
        process = self._spawn()
        try:
            self._await_ready(process)
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self) -> None:
        """Ends every process in it, and keeps the change set. It may be called again."""
        self._ask_to_end()
        with self._reading:
            process = self._process
            if process is None or process.stdout is None or process.stdout.closed:
                return
            was_ready, self._is_ready = self._is_ready, False
            with process:
                last_line = process.stdout.readline()
            if was_ready:
                self.report = read_report(last_line, process.returncode)
                if self._changes is not None:
                    note_end(self._changes, self.report.changes)

    @property
    def is_running(self) -> bool:
        """Whether it has started, and has not ended for any reason."""
        return self._is_ready and self._process is not None and self._process.poll() is None

    @property
    def changes(self) -> ChangeSet:
        """The change set of `workspace="cow"`. Raises `ValueError` if there is none."""
        if self._changes is None:
            raise ValueError('there is no change set; start a sandbox with workspace="cow"')
        return self._changes

    @overload
    def run(
        self,
        args: Args,
        *,
        text: Literal[True],
        encoding: str | None = None,
        **options: Unpack[CallOptions],
    ) -> Result[str]: ...
    @overload
    def run(
        self, args: Args, *, text: bool = False, encoding: str, **options: Unpack[CallOptions]
    ) -> Result[str]: ...
    @overload
    def run(
        self,
        args: Args,
        *,
        text: Literal[False] = False,
        encoding: None = None,
        **options: Unpack[CallOptions],
    ) -> Result[bytes]: ...
    def run(
        self,
        args: Args,
        *,
        text: bool = False,
        encoding: str | None = None,
        **options: Unpack[CallOptions],
    ) -> Result[Any]:
        """Runs a command in it, as `agentbox.run` does, except that `cwd` is a directory inside.

        A time-out or an exception ends this command's processes, and not the sandbox.
        """
        return self._call(args, options, text, encoding).run()

    @overload
    async def run_async(
        self,
        args: Args,
        *,
        text: Literal[True],
        encoding: str | None = None,
        **options: Unpack[CallOptions],
    ) -> Result[str]: ...
    @overload
    async def run_async(
        self, args: Args, *, text: bool = False, encoding: str, **options: Unpack[CallOptions]
    ) -> Result[str]: ...
    @overload
    async def run_async(
        self,
        args: Args,
        *,
        text: Literal[False] = False,
        encoding: None = None,
        **options: Unpack[CallOptions],
    ) -> Result[bytes]: ...
    async def run_async(
        self,
        args: Args,
        *,
        text: bool = False,
        encoding: str | None = None,
        **options: Unpack[CallOptions],
    ) -> Result[Any]:
        """As `run`, under asyncio. Cancelling it ends this command's processes."""
        return await self._call(args, options, text, encoding).run_async()

    def _call(
        self, args: Args, options: Mapping[str, Any], text: bool, encoding: str | None
    ) -> Call:
        refuse_unknown(options, CallOptions, "Sandbox.run")
        # Its name may be another sandbox's by now.
        if not self.is_running:
            raise SetupError(f"the sandbox {self.name} is not running")
        inside = {**options, "cwd": None, "workdir": options.get("cwd")}
        return Call([f"--in={self.name}"], args, inside, text, encoding)

    def _spawn(self) -> subprocess.Popen[bytes]:
        if self._process is not None:
            raise RuntimeError("a Sandbox starts only once; make another")
        cwd: Any = self._options.get("cwd")
        with Launch(["start", "--attach", "--json"], self._options) as launch, starting():
            process = subprocess.Popen(
                [*launch.argv, "--", self.name],
                # When this closes it ends, even if this program was killed.
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                cwd=cwd,
                pass_fds=launch.fds,
                # A Ctrl-C that this program survives must not end it.
                start_new_session=True,
            )
        self._process = process
        weakref.finalize(self, _abandon, process, os.getpid())
        return process

    def _await_ready(self, process: subprocess.Popen[bytes]) -> None:
        with self._reading:
            line = process.stdout.readline() if process.stdout else b""
            started = json.loads(line) if line.endswith(b"\n") else {}
            if "pid" not in started:
                report = read_report(line, process.wait())
                raise SandboxError(f"the sandbox ended as it started: {report.outcome}", report)
            self.warnings = started["warnings"]
            if started["changes"]:
                self._changes = ChangeSet(started["changes"])
            self._is_ready = True

    def _ask_to_end(self) -> None:
        # Closing its stdin would not do, since a fork of this program may hold that too.
        if self._process is not None:
            self._process.terminate()


def _abandon(process: subprocess.Popen[bytes], owner: int) -> None:
    """Ends a sandbox that was never stopped, unless this is only a fork of its owner."""
    if os.getpid() == owner:
        with process:
            process.terminate()
