"""S3 by HTTP and HTTPS, against MinIO. Each server has one cpu, the same disk and the same client."""

import os
import shutil
import uuid
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from .lab import Lab, Probe, Sample, Server, Settings, Target
from .network import free_port, loopback_address
from .objects import CURL, ENVIRONMENT, KEY, SECRET
from .results import Metric, Peer, Row
from .rocewell import ARENA, configure, figures
from .system import GIB, KIB, MIB, Child, Failure, run
from .work import Work

Scheme = Literal["http", "https"]
OBJECTS_A_THREAD = 4
COPIES = 3
RATE = Metric("iops", "k a second", 1e3, higher_is_better=True)
THROUGHPUT = Metric("bytes_per_second", " GB/s", 1e9, higher_is_better=True)


@dataclass
class S3Server(Server):
    """It has the buckets `bench` and `copies`, each in the directory of that name in `drive`."""

    drive: Path
    certificate: Path | None

    def url(self, path: str) -> str:
        return f"{'https' if self.certificate else 'http'}://{self.address}:{self.port}/{path}"

    def request(self, method: str, path: str, *options: object) -> str:
        trust = ["--cacert", self.certificate] if self.certificate else []
        return run([*CURL, *trust, "--request", method, *options, self.url(path)], 600)

    def bench(self, lab: Lab, bucket: str, work: Work, *options: object) -> Child:
        trust = ["--ca-bundle", self.certificate] if self.certificate else []
        command = [lab.settings.binary, "bench", f"s3+{self.url(bucket)}", "--json", *trust, *options]
        command += ["--pattern", f"rand{work.direction}", "--size", work.size, "--depth", work.depth]
        lab.reserve(work.size * work.depth)
        return Child(command, lab.settings.initiator_cpu, ENVIRONMENT)


@dataclass(frozen=True)
class S3Target(Target):
    scheme: Scheme

    def obstacle(self, settings: Settings) -> str | None:
        return next((f"needs {tool}" for tool in ("curl", "openssl") if not shutil.which(tool)), None)

    def certify(self, directory: Path, address: str) -> Path | None:
        """For HTTPS, makes a certificate and its key, under the names that MinIO looks for."""
        if self.scheme == "http":
            return None
        certificate, key = directory / "public.crt", directory / "private.key"
        command: list[object] = ["openssl", "req", "-x509", "-nodes", "-subj", "/CN=bench", "-days", 30]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        run([*command, "-keyout", key, "-out", certificate, "-addext", f"subjectAltName=IP:{address}"])
        return certificate


@dataclass(frozen=True)
class Ours(S3Target):
    def __str__(self) -> str:
        return "Rocewell"

    def start(self, lab: Lab, cleanup: ExitStack) -> Server:
        home, address = lab.directory(), loopback_address()
        port, certificate = free_port(address), self.certify(home, address)
        tls = 'tls_cert_file = "public.crt"\ntls_key_file = "private.key"' if certificate else ""
        (home / "secret").write_text(SECRET)
        config = f"""
            bucket = [{{ name = "bench", path = "bench" }}, {{ name = "copies", path = "copies" }}]
            dataplane = {{ cores = [{lab.settings.target_cpu}] }}
            [[access_key]]
            id = "{KEY}"
            secret_file = "secret"
            buckets = {{ bench = "read-write", copies = "read-write" }}
            [[listener]]
            protocol = "s3"
            address = "{address}:{port}"
            rdma = false
            {tls}
        """
        command = configure(lab, home, free_port("127.0.0.1"), config)
        lab.reserve(ARENA)
        child = cleanup.enter_context(Child(command, lab.settings.target_cpu))
        server = S3Server(child, address, port, home, certificate)
        child.wait_until(lambda: [server.request("GET", bucket) for bucket in ("bench", "copies")])
        return server


@dataclass(frozen=True)
class Minio(S3Target):
    """With one drive, on loopback, and with all turned off that would reach another machine."""

    # As it comes, it reads from the disk, where we read from the page cache.
    is_direct: bool = False

    def __str__(self) -> str:
        return "MinIO" + " (O_DIRECT)" * self.is_direct

    def variant(self) -> str:
        return "O_DIRECT" * self.is_direct

    @staticmethod
    def program() -> str | None:
        return shutil.which(os.environ.get("MINIO", "minio"))

    def obstacle(self, settings: Settings) -> str | None:
        absent = "needs minio, from conda-forge's minio-server, in PATH or named by MINIO"
        return super().obstacle(settings) if self.program() else absent

    def start(self, lab: Lab, cleanup: ExitStack) -> Server:
        home, address = lab.directory(), loopback_address()
        port, certificate = free_port(address), self.certify(home, address)
        environment = {
            "HOME": str(home),
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_API_ODIRECT": "on" if self.is_direct else "off",
        }
        command = [self.program(), "server", "--quiet", "--address", f"{address}:{port}", "--certs-dir", home]
        child = cleanup.enter_context(Child([*command, home / "drive"], lab.settings.target_cpu, environment))
        server = S3Server(child, address, port, home / "drive", certificate)
        child.wait_until(lambda: server.request("PUT", "bench"))
        server.request("PUT", "copies")
        return server


@dataclass(frozen=True)
class S3Probe(Probe):
    target: S3Target

    def obstacle(self, settings: Settings) -> str | None:
        return self.target.obstacle(settings)

    def variant(self) -> str:
        return self.target.variant()


@dataclass(frozen=True)
class Requests(S3Probe):
    """For whole objects, on connections that are already made. Those that are read are in the page cache."""

    work: Work

    def __str__(self) -> str:
        return f"{self.target}, {self.target.scheme.upper()}: {self.work}"

    def sample(self, lab: Lab) -> Sample:
        span, seconds = self.work.size * self.work.depth * OBJECTS_A_THREAD, lab.settings.brief_seconds
        options = ["--span", span, "--warmup", seconds / 5, "--seconds", seconds]
        with lab.awake(self.target) as server:
            assert isinstance(server, S3Server)
            with server.bench(lab, "bench", self.work, *options) as load:
                return figures(load, lab)


@dataclass(frozen=True)
class Copy(S3Probe):
    """One CopyObject, of an object as large as a volume. curl signs and times it."""

    def __str__(self) -> str:
        return f"{self.target}: a copy"

    def is_last(self) -> bool:
        return True

    def samples_wanted(self, settings: Settings) -> int:
        return min(settings.rounds, COPIES)

    def sample(self, lab: Lab) -> Sample:
        size = lab.settings.volume
        source = f"copies/rocewell-bench/{size}/0"
        with lab.awake(self.target) as server:
            assert isinstance(server, S3Server)
            if allocated(server) < size:
                with server.bench(lab, "copies", Work("write", size, 1), "--once") as upload:
                    upload.finish(600)
            options = ["--header", f"x-amz-copy-source: /{source}", "--write-out", "\\n%{time_total}"]
            before, key = allocated(server), uuid.uuid4()
            answer, _, seconds = server.request("PUT", f"copies/{key}", *options).rpartition("\n")
            if f"<Size>{size}<" not in server.request("GET", f"copies?prefix={key}"):
                raise Failure(f"the copy was not made: {answer}")
            return {"seconds": float(seconds), "bytes": max(0, allocated(server) - before)}


def allocated(server: S3Server) -> int:
    return int(run(["du", "--summarize", "--block-size=1", server.drive / "copies"]).split()[0])


def requests_row(key: str, scheme: Scheme, work: Work) -> Row:
    is_small, is_read = work.size == 4 * KIB, work.direction == "read"
    title = f"{'4 KiB' if is_small else '4 MiB'} {'GETs' if is_read else 'PUTs'}, depth {work.depth}"
    # MinIO writes only large objects with O_DIRECT.
    settings = [False] if is_small or is_read else [False, True]
    peer = Peer("MinIO", [Requests(Minio(scheme, is_direct), work) for is_direct in settings])
    metric = RATE if is_small else THROUGHPUT
    return Row(key, f"S3 by {scheme.upper()}", title, metric, Requests(Ours(scheme), work), [peer])


def https_rows() -> list[Row]:
    return [
        requests_row("tls-s3-small", "https", Work("read", 4 * KIB, 32)),
        requests_row("tls-s3-large", "https", Work("read", 4 * MIB, 8)),
    ]


def object_rows(volume: int = GIB) -> list[Row]:
    ours, peers = Copy(Ours("http")), [Peer("MinIO", [Copy(Minio("http"))])]
    group, space = f"Copying {volume // MIB:,} MiB", Metric("bytes", " MiB", MIB, is_worst=True)
    return [
        requests_row("objects-small-put", "http", Work("write", 4 * KIB, 16)),
        requests_row("objects-small-get", "http", Work("read", 4 * KIB, 16)),
        requests_row("objects-large-put", "http", Work("write", 4 * MIB, 8)),
        requests_row("objects-large-get", "http", Work("read", 4 * MIB, 8)),
        Row("objects-copy-time", group, "Time", Metric("seconds", " ms", 1e-3), ours, peers),
        Row("objects-copy-space", group, "Space, at most", space, ours, peers),
    ]
