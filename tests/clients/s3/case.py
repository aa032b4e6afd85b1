"""An appliance for each test, in a network namespace that has nothing but loopback."""

import http.client
import itertools
import json
import os
import signal
import ssl
import subprocess
import sys
import unittest
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import boto3
from botocore.config import Config
from botocore.exceptions import ClientError

from ..appliance import Appliance

MIB = 1 << 20
SECRET = "a-secret-for-tests"
CONFIG = """
data_dirs = ["data"]
listener = [
    {{ name = "s3", protocol = "s3", address = "{ip}:9000" }},
    {{ protocol = "direct", address = "{ip}:4430" }},
    {https}
]
bucket = [{{ name = "models", path = "models" }}, {{ name = "private", path = "private" }}]
access_key = [
    {{ id = "writer", secret_file = "secret", buckets = {{ models = "read-write" }} }},
    {{ id = "reader", secret_file = "secret", buckets = {{ models = "read", private = "read-write" }} }},
]
"""
HTTP_PORT, HTTPS_PORT = 9000, 9443
HTTPS = '{{ protocol = "s3", address = "{ip}:9443", tls_cert_file = "cert.pem", tls_key_file = "key.pem" }}'
addresses = (f"127.0.0.{host}" for host in itertools.count(2))


def certify(directory: Path, ip: str, issuer: str = "a CA") -> Path:
    """Makes `cert.pem` and `key.pem`, and returns the certificate of the new CA that signed them."""
    request = ["openssl", "req", "-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    authority = ["-subj", f"/CN={issuer}", "-keyout", "ca.key", "-out", "ca.pem"]
    server = [
        "-subj",
        "/CN=server",
        "-keyout",
        "key.pem",
        "-out",
        "cert.pem",
        "-CA",
        "ca.pem",
        "-CAkey",
        "ca.key",
    ]
    server += ["-addext", f"subjectAltName=IP:{ip}", "-addext", "basicConstraints=CA:FALSE"]
    for options in authority, server:
        subprocess.run([*request, *options], cwd=directory, check=True, capture_output=True)
    return directory / "ca.pem"


class S3Case(unittest.TestCase):
    # The one that its clients use.
    port = HTTP_PORT

    def setUp(self):
        self.ip = next(addresses)
        is_https = self.port == HTTPS_PORT
        config = CONFIG.format(ip=self.ip, https=HTTPS.format(ip=self.ip) if is_https else "")
        self.appliance = Appliance(self.enterContext(ExitStack()), self.ip, config)
        self.directory, self.command = self.appliance.directory, self.appliance.command
        self.endpoint = f"{'https' if is_https else 'http'}://{self.ip}:{self.port}"
        self.ca = certify(self.directory, self.ip) if is_https else None
        (self.directory / "data").mkdir()
        (self.directory / "secret").write_text(SECRET + "\n")
        self.start()
        self.addCleanup(self.kill)
        self.s3 = self.client("writer")

    def start(self):
        self.appliance.start()
        self.processes = self.manage("status")["processes"]

    def is_healthy(self):
        return self.command("status").returncode == 0 and self.manage("status")["healthy"]

    def kill(self):
        """All three processes, with no chance to finish anything."""
        self.assertEqual(self.manage("status")["processes"], self.processes, self.appliance.log())
        for pid in self.processes.values():
            os.kill(pid, signal.SIGSTOP)
        for pid in self.processes.values():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.appliance.process.wait()

    def manage(self, *words):
        result = self.command(*words)
        self.assertEqual(result.returncode, 0, result.stderr)
        return json.loads(result.stdout or "null")

    def assert_command_fails(self, cause, *words):
        result = self.command(*words)
        self.assertNotEqual(result.returncode, 0, result.stdout)
        self.assertIn(cause, result.stderr)

    def run_program(self, *words: str, endpoint: str = "", **settings: str) -> str:
        environment = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": str(self.directory),
            "LANG": "C.UTF-8",
            "AWS_ACCESS_KEY_ID": "writer",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": endpoint or self.endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
            "RCLONE_S3_PROVIDER": "Other",
            "RCLONE_S3_ENDPOINT": endpoint or self.endpoint,
            "RCLONE_S3_ACCESS_KEY_ID": "writer",
            "RCLONE_S3_SECRET_ACCESS_KEY": SECRET,
            "RCLONE_S3_UPLOAD_CUTOFF": "8M",
            "BOTO_DISABLE_CRT": "true",
            **settings,
        }
        result = subprocess.run(
            words, cwd=self.directory, env=environment, capture_output=True, text=True, timeout=600
        )
        self.assertEqual(result.returncode, 0, result.stderr)
        return result.stdout

    def client(self, key, secret=SECRET, endpoint=None, ca=None, **options):
        options = {"signature_version": "s3v4", "retries": {"total_max_attempts": 1}} | options
        return boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=endpoint or self.endpoint,
            verify=str(ca or self.ca) if self.ca else None,
            aws_access_key_id=key,
            aws_secret_access_key=secret,
            config=Config(**options),
        )

    def put(self, key, body=b"old", **options):
        return self.s3.put_object(Bucket="models", Key=key, Body=body, **options)

    def get(self, key, **options):
        return self.s3.get_object(Bucket="models", Key=key, **options)["Body"].read()

    def presigned(self, operation, key, seconds=600):
        return self.s3.generate_presigned_url(operation, {"Bucket": "models", "Key": key}, seconds)

    def connect(self) -> http.client.HTTPConnection:
        if self.ca:
            context = ssl.create_default_context(cafile=self.ca)
            connection = http.client.HTTPSConnection(self.ip, self.port, timeout=120, context=context)
        else:
            connection = http.client.HTTPConnection(self.ip, self.port, timeout=120)
        self.addCleanup(connection.close)
        return connection

    def begin(self, method, url, headers):
        connection = self.connect()
        connection.putrequest(method, "{0.path}?{0.query}".format(urlsplit(url)))
        for name, value in headers.items():
            connection.putheader(name, value)
        connection.endheaders()
        return connection

    def request(self, method, url, body=b"", headers=None):
        connection = self.connect()
        connection.request(method, "{0.path}?{0.query}".format(urlsplit(url)), body, headers or {})
        return connection.getresponse()

    def stored_bytes(self):
        return sum(path.stat().st_size for path in self.directory.glob("models/data/*/*"))

    @contextmanager
    def refused(self, code):
        with self.assertRaises(ClientError) as caught:
            yield
        self.assertEqual(caught.exception.response["Error"]["Code"], code, caught.exception)
