"""S3 GETs by HTTPS, against MinIO. Each server has one cpu, the same kind of key and the same client."""

import os
import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from .lab import Lab, Probe, Sample, Server, Settings, Target
from .network import free_port, loopback_address
from .objects import CURL, ENVIRONMENT, KEY, SECRET
from .results import Metric, Peer, Row
from .rocewell import ARENA, figures
from .system import KIB, MIB, Child, run
from .work import Work

OBJECTS_A_THREAD = 4


@dataclass
class HttpsServer(Server):
    certificate: Path

    def request(self, method: str, path: str) -> None:
        url = f"https://{self.address}:{self.port}{path}"
        run([*CURL, "--cacert", self.certificate, "--request", method, url])


def certify(directory: Path, address: str) -> tuple[Path, Path]:
    """A certificate and its key, under the names that MinIO looks for."""
    certificate, key = directory / "public.crt", directory / "private.key"
    command: list[object] = ["openssl", "req", "-x509", "-nodes", "-subj", "/CN=bench", "-days", 30]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-keyout", key, "-out", certificate]
    run([*command, "-addext", f"subjectAltName=IP:{address}"])
    return certificate, key


class HttpsTarget(Target):
    def obstacle(self, settings: Settings) -> str | None:
        return next((f"needs {tool}" for tool in ("curl", "openssl") if not shutil.which(tool)), None)


@dataclass(frozen=True)
class Ours(HttpsTarget):
    def __str__(self) -> str:
        return "Rocewell"

    def start(self, lab: Lab, cleanup: ExitStack) -> Server:
        home, address = lab.directory(), loopback_address()
        port, (certificate, key) = free_port(address), certify(home, address)
        (home / "secret").write_text(SECRET)
        (home / "rocewell.toml").write_text(f"""
            state_dir = "state"
            admin = {{ listen = "127.0.0.1:{free_port("127.0.0.1")}" }}
            bucket = [{{ name = "bench", path = "bucket" }}]
            access_key = [{{ id = "{KEY}", secret_file = "secret", buckets.bench = "read-write" }}]
            dataplane = {{ cores = [{lab.settings.target_cpu}] }}
            [[listener]]
            protocol = "s3"
            address = "{address}:{port}"
            rdma = false
            tls_cert_file = "{certificate.name}"
            tls_key_file = "{key.name}"
        """)
        lab.reserve(ARENA)
        command = [lab.settings.binary, "serve", "--config", home / "rocewell.toml"]
        child = cleanup.enter_context(Child(command, lab.settings.target_cpu))
        server = HttpsServer(child, address, port, certificate)
        child.wait_until(lambda: server.request("GET", "/bench"))
        return server


@dataclass(frozen=True)
class Minio(HttpsTarget):
    """With one drive, on loopback, and with all turned off that would reach another machine."""

    def __str__(self) -> str:
        return "MinIO"

    @staticmethod
    def program() -> str | None:
        return shutil.which(os.environ.get("MINIO", "minio"))

    def obstacle(self, settings: Settings) -> str | None:
        absent = "needs minio, from conda-forge's minio-server, in PATH or named by MINIO"
        return super().obstacle(settings) if self.program() else absent

    def start(self, lab: Lab, cleanup: ExitStack) -> Server:
        home, address = lab.directory(), loopback_address()
        port, (certificate, _) = free_port(address), certify(home, address)
        environment = {
            "HOME": str(home),
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            # Or it would read from the disk, and we from the page cache.
            "MINIO_API_ODIRECT": "off",
        }
        command = [self.program(), "server", "--quiet", "--address", f"{address}:{port}", "--certs-dir", home]
        child = cleanup.enter_context(Child([*command, home / "drive"], lab.settings.target_cpu, environment))
        server = HttpsServer(child, address, port, certificate)
        child.wait_until(lambda: server.request("PUT", "/bench"))
        return server


@dataclass(frozen=True)
class Gets(Probe):
    """Of whole objects that are in the page cache, on connections that are already made."""

    target: HttpsTarget
    work: Work

    def __str__(self) -> str:
        return f"{self.target}, HTTPS: {self.work}"

    def obstacle(self, settings: Settings) -> str | None:
        return self.target.obstacle(settings)

    def sample(self, lab: Lab) -> Sample:
        size, depth, seconds = self.work.size, self.work.depth, lab.settings.seconds / 2
        with lab.awake(self.target) as server:
            assert isinstance(server, HttpsServer)
            url = f"s3+https://{server.address}:{server.port}/bench"
            command: list[object] = [lab.settings.binary, "bench", url, "--ca-bundle", server.certificate]
            command += ["--json", "--size", size, "--depth", depth, "--span", size * depth * OBJECTS_A_THREAD]
            command += ["--warmup", seconds / 5, "--seconds", seconds]
            lab.reserve(size * depth)
            with Child(command, lab.settings.initiator_cpu, ENVIRONMENT) as load:
                return figures(load, lab)


def https_rows() -> list[Row]:
    def row(key: str, title: str, metric: Metric, work: Work) -> Row:
        peers = [Peer("MinIO", [Gets(Minio(), work)])]
        return Row(f"tls-s3-{key}", "S3 by HTTPS", title, metric, Gets(Ours(), work), peers)

    rate = Metric("iops", "k a second", 1e3, higher_is_better=True)
    throughput = Metric("bytes_per_second", " GB/s", 1e9, higher_is_better=True)
    return [
        row("small", "4 KiB GETs, depth 32", rate, Work("read", 4 * KIB, 32)),
        row("large", "4 MiB GETs, depth 8", throughput, Work("read", 4 * MIB, 8)),
    ]
