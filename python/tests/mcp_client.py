"""The official MCP client drives the real server. It checks each result against its schema."""

from __future__ import annotations

import asyncio
import os
import subprocess
from pathlib import Path
from typing import Any

from mcp import Client, MCPError, StdioServerParameters

from support import World

BUGGY = "def add(a, b):\n    return a - b\n"
TEST = """\
import unittest
from calc import add

class Add(unittest.TestCase):
    def test_add(self):
        self.assertEqual(add(2, 2), 4)
"""


def server(*options: str) -> StdioServerParameters:
    binary = os.environ["AGENTBOX_BIN"]
    return StdioServerParameters(command=binary, args=["mcp", *options], env=dict(os.environ))


async def call(client: Client, tool: str, **arguments: Any) -> Any:
    result = await client.call_tool(tool, arguments)
    assert not result.is_error, result
    return result.structured_content


class OfficialClient(World):
    async def edit_test_and_diff(self, mode: str) -> None:
        Path("calc.py").write_text(BUGGY)
        Path("test_calc.py").write_text(TEST)
        run_tests = "python3 -B -m unittest"

        async with Client(server("--workspace", "cow"), mode=mode) as client:
            names = [tool.name for tool in (await client.list_tools()).tools]
            self.assertEqual(
                names, ["exec", "read_file", "write_file", "list_changes", "diff_changes"]
            )
            failed = await client.call_tool("exec", {"command": run_tests})
            self.assertTrue(failed.is_error)
            self.assertIn("0 != 4", failed.structured_content["stderr"])

            source = (await call(client, "read_file", path="calc.py"))["content"]
            await call(client, "write_file", path="calc.py", content=source.replace("-", "+"))
            self.assertIn("OK", (await call(client, "exec", command=run_tests))["stderr"])

            changes = await call(client, "list_changes")
            self.assertEqual((changes["added"], changes["modified"]), ([], ["calc.py"]))
            diff = (await call(client, "diff_changes"))["diff"]
            self.assertIn("-    return a - b\n+    return a + b\n", diff)
            with self.assertRaises(MCPError):
                await client.call_tool("apply_changes", {})

        self.assertEqual(Path("calc.py").read_text(), BUGGY)
        apply = [os.environ["AGENTBOX_BIN"], "changes", "apply", changes["name"]]
        await asyncio.to_thread(subprocess.check_output, apply)
        self.assertEqual(Path("calc.py").read_text(), BUGGY.replace("-", "+"))

    async def test_edit_test_and_diff(self) -> None:
        await self.edit_test_and_diff("auto")

    async def test_edit_test_and_diff_after_a_handshake(self) -> None:
        await self.edit_test_and_diff("legacy")

    async def test_cancelling_a_call_ends_its_processes(self) -> None:
        async with Client(server()) as client:
            task = asyncio.ensure_future(call(client, "exec", command=self.stubborn))
            await asyncio.to_thread(self.await_sleep)
            task.cancel()
            await asyncio.to_thread(self.await_no_sleep)
            self.assertEqual((await call(client, "exec", command="echo on"))["stdout"], "on\n")
