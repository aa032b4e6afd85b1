"""Keeps the benchmark's Python rows working, with no judgement of speed."""

import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path


class Benchmark(unittest.TestCase):
    def test_each_contender_gives_a_sample(self):
        # conda-forge's Python lacks calls that the tool needs.
        system = shutil.which("python3", path=os.defpath)
        command = [system, Path(__file__).parents[3] / "tools/bench", "clients-get", "clients-model"]
        command += ["--binary", os.environ["ROCEWELL"], "--python", sys.executable, "--no-hugepages"]
        command += [
            "--rounds=1",
            "--seconds=0.1",
            "--volume=16",
            "--cpus",
            *map(str, sorted(os.sched_getaffinity(0))[:2]),
        ]
        command += ["--output", self.enterContext(tempfile.TemporaryDirectory())]
        result = subprocess.run(command, capture_output=True, text=True, timeout=600)
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertNotIn("FAILED", result.stderr)
        for peer in "the Rust library", "boto3 and safetensors":
            self.assertRegex(result.stdout, rf"{peer}.*\| \d+\.\d\d \(")
