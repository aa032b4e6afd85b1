"""The model NIC of tests/model-nic, and the NVMe host behind it, for any target."""

import json
import socket
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from .lab import NQN, Lab, Sample, Server, Target
from .system import KIB, Failure
from .work import READ_PERCENT, Load

FILL_SIZE = 128 * KIB


def attach(lab: Lab, target: Target, cleanup: ExitStack) -> tuple[Path | None, dict[str, str]]:
    """The control socket and the environment that put a target on the model, if it belongs there."""
    if target.fabric != "verbs" or lab.settings.remote:
        return None, {}
    # Not among the scratch files, whose paths may be too long for a socket.
    control = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "control")
    return control, {
        "LD_LIBRARY_PATH": str(lab.model_nic),
        "LD_PRELOAD": str(lab.model_nic / "libibverbs.so.1"),
        "MODEL_NIC_PROFILE": "connectx",
        "MODEL_NIC_CONTROL": str(control),
    }


def request(lab: Lab, server: Server, verb: str, **keys: object) -> Any:
    line = " ".join([verb, *(f"{key}={value}" for key, value in keys.items())])
    with socket.socket(socket.AF_UNIX) as control:
        control.settimeout(lab.settings.patience)
        control.connect(str(server.model))
        control.sendall(f"{line}\n".encode())
        with control.makefile() as replies:
            reply = json.loads(replies.readline() or "{}")
    if not reply.get("ok") or reply.get("failed") or reply.get("mismatches"):
        raise server.child.failure(f"answered the model NIC's `{line}` with {reply}")
    return reply


def load_once(lab: Lab, server: Server, queues: int, depth: int, **keys: object) -> Any:
    request(lab, server, "connect", nqn=NQN, queues=queues, depth=depth)
    reply = request(lab, server, "run", **keys)
    request(lab, server, "disconnect")
    return reply


def fill(lab: Lab, server: Server) -> None:
    count = lab.settings.volume // FILL_SIZE
    load_once(lab, server, 1, 16, size=FILL_SIZE, writes=100, sequential=1, verify=1, ios=count, seconds=3600)


def drive(lab: Lab, server: Server, load: Load) -> Sample:
    work, seconds = load.work, load.seconds(lab.settings)
    writes = 100 - READ_PERCENT[work.direction]
    reply = load_once(lab, server, work.queues, work.depth, size=work.size, writes=writes, seconds=seconds)
    if len(reply["cores"]) != load.target.cores:
        raise Failure(f"{len(reply['cores'])} cores served the load, not {load.target.cores}")
    return {
        "iops": reply["iops"],
        "bytes_per_second": reply["iops"] * work.size,
        "target_ns": 1e9 / reply["target_iops"],
    }
