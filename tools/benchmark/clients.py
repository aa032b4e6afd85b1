"""The libraries: Python against Rust, a model against boto3, and large messages against UCX."""

import json
import os
import sys
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from .lab import Lab, Probe, Sample, Server, Settings
from .objects import CURL, ENVIRONMENT, Buckets, Transfers, bench
from .results import Metric, Peer, Row
from .rows import THROUGHPUT, message_rows
from .schedule import say
from .system import MIB, REPOSITORY, Child, run
from .work import Work

GETS = Work("read", 4 * MIB, 1)
MODEL, MODEL_FILE = "sentence-transformers/all-MiniLM-L6-v2", "model.safetensors"
BOTO3_WAYS = ("get_object", "download_fileobj", "download_file")
PACKAGES = ("boto3==1.45.8", "huggingface_hub==2.8.0", "numpy==2.4.6", "safetensors==0.8.0")
HOME = REPOSITORY / "target/bench-python"


@cache
def build_package() -> Path:
    say(f"Building the Python package, and installing it in {HOME}.")
    run([sys.executable, "-m", "venv", HOME], 300)
    run([HOME / "bin/pip", "install", *PACKAGES], 900)
    run([HOME / "bin/pip", "install", "--force-reinstall", REPOSITORY], 3600)
    return HOME / "bin/python"


def python(settings: Settings) -> Path:
    return settings.python or build_package()


@cache
def model_file(settings: Settings) -> Path:
    directory = Path(os.environ.get("MODEL") or HOME / "model")
    if not (directory / MODEL_FILE).exists():
        run([python(settings).with_name("hf"), "download", "--local-dir", directory, MODEL, MODEL_FILE], 900)
    return directory / MODEL_FILE


def run_load(lab: Lab, server: Server, seconds: float, *load: object) -> Sample:
    command: list[object] = [python(lab.settings), "-B", "-P", Path(__file__).with_name("python_loads.py")]
    command += [f"s3+rdma://{server.address}:{server.port}/bench", seconds, *load]
    environment = {**ENVIRONMENT, "AWS_EC2_METADATA_DISABLED": "true", "AWS_CONFIG_FILE": os.devnull}
    with Child(command, lab.settings.initiator_cpu, environment) as child:
        return dict(json.loads(child.finish(lab.settings.patience)))


@dataclass(frozen=True)
class GetInto(Probe):
    """The same objects as `Transfers` reads, into a numpy array that is not registered."""

    def __str__(self) -> str:
        return f"Rocewell, Python's get_into: {GETS}"

    def sample(self, lab: Lab) -> Sample:
        span = lab.settings.volume
        python(lab.settings)
        with lab.awake(Buckets()) as server:
            with bench(lab, server, "http", GETS, span, "--once") as warming:
                warming.finish(3600)
            return run_load(lab, server, lab.settings.seconds, "get_into", GETS.size, span // GETS.size)


@dataclass(frozen=True)
class ModelLoad(Probe):
    """The median time from nothing to numpy arrays, after one load whose tensors are checked."""

    way: str

    def __str__(self) -> str:
        return f"{'Rocewell' if self.way == 'rocewell' else f'boto3, {self.way}'}: loading a model"

    def variant(self) -> str:
        return self.way

    def sample(self, lab: Lab) -> Sample:
        original = model_file(lab.settings)
        python(lab.settings)
        with lab.awake(Buckets()) as server:
            url = f"http://{server.address}:{server.port}/bench/{MODEL_FILE}"
            if not run([*CURL, "--no-fail", "--head", url]).startswith("HTTP/1.1 200"):
                run([*CURL, "--upload-file", original, url], 600)
            return run_load(lab, server, lab.settings.brief_seconds, "model", self.way, original)


def client_rows() -> list[Row]:
    group, time = "Python, by soft RoCE", Metric("seconds", " ms", 1e-3)
    rust = [Peer("the Rust library", [Transfers("rdma", GETS)])]
    boto3 = [Peer("boto3 and safetensors", list(map(ModelLoad, BOTO3_WAYS)))]
    messages = next(row for row in message_rows() if row.key == "rpc-bandwidth")
    return [
        Row("clients-get", group, "`get_into` of 4 MiB, one at a time", THROUGHPUT, GetInto(), rust),
        Row("clients-model", group, "Loading all-MiniLM-L6-v2, 91 MB", time, ModelLoad("rocewell"), boto3),
        replace(messages, key="clients-messages"),
    ]
