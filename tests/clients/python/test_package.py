"""The wheel itself."""

import inspect
import subprocess
import sys
import tempfile
import tomllib
import unittest
from importlib import metadata
from pathlib import Path

import rocewell

ROOT = Path(__file__).parents[3]

TYPED_PROGRAM = """
import numpy, rocewell
from typing import assert_type
with rocewell.Bucket("") as bucket:
    assert_type(bucket.get_into("key", numpy.zeros(1)), int)
    assert_type(bucket.submit_gets([("key", bytearray(1), 0)]).results(), list[int])
    assert_type(bucket.list()[0].size, int)
    bucket.put("key", "text")  # type: ignore[arg-type]
"""


class Package(unittest.TestCase):
    def mypy(self, module, *arguments):
        with tempfile.TemporaryDirectory() as directory:
            command = [sys.executable, "-m", module, *arguments]
            result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)

    def test_it_is_an_installed_abi3_wheel(self):
        self.assertTrue(rocewell.__file__.startswith(sys.prefix), rocewell.__file__)
        self.assertIn("Tag: cp311-abi3-", metadata.distribution("rocewell").read_text("WHEEL"))
        self.assertEqual(rocewell.__version__, metadata.version("rocewell"))

    def test_the_stubs_match_the_native_module(self):
        self.mypy("mypy.stubtest", "rocewell._native")

    def test_a_program_is_type_checked(self):
        self.mypy("mypy", "--strict", "-c", TYPED_PROGRAM)

    def test_all_that_is_public_has_a_docstring(self):
        for name in set(rocewell.__all__) - {"Buffer"}:
            public = getattr(rocewell, name)
            members = [it for member, it in vars(public).items() if not member.startswith("_")]
            for it in public, *(it for it in members if inspect.isfunction(it) or isinstance(it, property)):
                self.assertTrue(it.__doc__, it)

    def test_a_panic_is_an_exception(self):
        self.assertRaisesRegex(RuntimeError, "a bug in rocewell: on purpose", rocewell._native._panic)
        # The tests' wheel has another profile than a user's.
        profile = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["maturin"]["profile"]
        self.assertEqual(
            tomllib.loads((ROOT / "Cargo.toml").read_text())["profile"][profile]["panic"], "unwind"
        )
