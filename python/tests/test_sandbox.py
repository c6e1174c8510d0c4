"""`Sandbox` and its change set."""

from __future__ import annotations

import asyncio
import gc
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import agentbox
from support import World, is_running


class Named(World):
    def start_sleep(self, box: agentbox.Sandbox) -> None:
        box.run(f"sleep {self.marker} >/dev/null 2>&1 &", shell=True, check=True)
        self.await_sleep()

    def test_state_lasts_until_the_block_is_left(self) -> None:
        with self.assertRaises(ZeroDivisionError), agentbox.Sandbox() as box:
            box.run("cat > /tmp/note", shell=True, input=b"kept", check=True)
            self.start_sleep(box)
            with self.assertRaises(subprocess.TimeoutExpired):
                box.run(["sleep", "60"], timeout=0.2, capture_output=True)
            script = "cat note; echo $A"
            read = box.run(
                script, shell=True, cwd="/tmp", env={"A": "!"}, capture_output=True, text=True
            )
            self.assertEqual(read.stdout, "kept!\n")
            self.assertTrue(box.is_running and is_running(self.marker))
            raise ZeroDivisionError
        self.assertFalse(box.is_running or is_running(self.marker))
        self.assertIsNotNone(box.report)
        with self.assertRaisesRegex(agentbox.SetupError, "not running"):
            box.run("true")

    def test_a_call_cannot_widen_it(self) -> None:
        wider: dict[str, Any] = {"workspace": "rw"}
        with agentbox.Sandbox(timeout=10) as box:
            with self.assertRaisesRegex(TypeError, "workspace"):
                box.run("true", **wider)
            with self.assertRaisesRegex(agentbox.SetupError, "timeout"):
                box.run("true", timeout=11, capture_output=True)
            box.run("true", timeout=10, check=True)

    def test_bad_names_and_options_are_set_up_errors(self) -> None:
        with agentbox.Sandbox("taken") as first:
            for name in ("taken", "../up", "--workspace=rw"):
                with self.assertRaisesRegex(agentbox.SetupError, name):
                    agentbox.Sandbox(name).start()
            with self.assertRaisesRegex(agentbox.SetupError, "--lifetime"):
                agentbox.Sandbox(lifetime="soon").start()
            first.run("true", check=True)
        with self.assertRaisesRegex(agentbox.SandboxError, "unknown"):
            agentbox.ChangeSet("unknown").diff()

    def test_it_ends_with_its_object(self) -> None:
        box = agentbox.Sandbox().start()
        self.start_sleep(box)
        del box
        gc.collect()
        self.await_no_sleep()

    def test_it_ends_with_a_killed_program(self) -> None:
        program = f"import agentbox; agentbox.Sandbox().start().run(['sleep', '{self.marker}'])"
        with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.DEVNULL) as owner:
            try:
                self.await_sleep()
            finally:
                owner.kill()
        self.await_no_sleep()

    def test_changes_are_reviewed_then_applied_or_discarded(self) -> None:
        for name in ("edited", "removed", "contested"):
            Path(name).write_text("old\n")
        with agentbox.Sandbox(workspace="cow") as box:
            box.run("echo new | tee edited contested ./-added >/dev/null; rm removed", shell=True)
            self.assertIn(b"-old\n+new\n", box.changes.diff("edited"))
        summary = box.changes.summary()
        self.assertEqual(
            (summary.added, summary.modified, summary.deleted),
            (["-added"], ["contested", "edited"], ["removed"]),
        )

        Path("contested").write_text("the user's\n")
        with self.assertRaisesRegex(agentbox.ConflictError, "contested"):
            box.changes.apply()
        self.assertEqual(Path("edited").read_text(), "old\n")
        box.changes.apply("edited", Path("-added"))
        box.changes.discard()
        files = {name: Path(name).read_text() for name in os.listdir()}
        expected = {"edited": "new\n", "-added": "new\n", "removed": "old\n"}
        self.assertEqual(files, {**expected, "contested": "the user's\n"})

    def test_no_changes_are_an_empty_set(self) -> None:
        with agentbox.Sandbox(workspace="cow") as box:
            self.assertEqual(box.changes.summary().count, 0)
        self.assertEqual((box.changes.diff(), box.changes.apply().applied), (b"", []))
        box.changes.discard()
        self.assertIsNone(agentbox.run("true", workspace="cow").changes)

    async def test_tasks_share_it_and_cancelling_ends_only_one(self) -> None:
        async with agentbox.Sandbox() as box:
            task = asyncio.ensure_future(box.run_async(self.stubborn, shell=True))
            await asyncio.to_thread(self.await_sleep)
            await box.run_async(["touch", "/tmp/meanwhile"], check=True)
            task.cancel()
            with self.assertRaises(asyncio.CancelledError):
                await task
            self.await_no_sleep()
            await box.run_async(["test", "-e", "/tmp/meanwhile"], check=True)

    async def test_cancelling_ends_what_has_left_the_commands_group(self) -> None:
        async with agentbox.Sandbox() as box:
            script = f"timeout 60 sleep {self.marker}; true"
            task = asyncio.ensure_future(box.run_async(script, shell=True))
            await asyncio.to_thread(self.await_sleep)
            task.cancel()
            with self.assertRaises(asyncio.CancelledError):
                await task
            self.await_no_sleep()

    async def test_cancelling_the_block_ends_it(self) -> None:
        async def work(box: agentbox.Sandbox) -> None:
            async with box:
                await box.run_async(f"sleep {self.marker} >/dev/null 2>&1 &", shell=True)
                await asyncio.Event().wait()

        for has_started in (False, True):
            box = agentbox.Sandbox("again")
            task = asyncio.ensure_future(work(box))
            await (asyncio.to_thread(self.await_sleep) if has_started else asyncio.sleep(0))
            task.cancel()
            with self.assertRaises(asyncio.CancelledError):
                await task
            self.assertFalse(box.is_running or is_running(self.marker))
