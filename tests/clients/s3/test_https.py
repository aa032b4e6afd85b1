"""Stock clients over HTTPS: that they work, what the network sees, and what a bad connection costs."""

import filecmp
import os
import socket
import ssl
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from botocore.exceptions import BotoCoreError, SSLError

from ..appliance import wait_for
from . import test_objects
from .case import HTTP_PORT, HTTPS_PORT, MIB, S3Case, certify
from .relay import Alteration, Relay

MARKER = b"a line of the user's data"
SIZE = 9 * MIB
# In a ClientHello: the extension supported_versions, with TLS 1.3 and 1.2; and the same with 1.2 twice.
BOTH_VERSIONS, ONLY_THE_OLDER = bytes.fromhex("002b00050403040303"), bytes.fromhex("002b00050403030303")


class ObjectsByHttps(test_objects.Objects):
    """Here boto3 leaves bodies unsigned, and sends their checksums in trailers."""

    port = HTTPS_PORT


class Programs(S3Case):
    port = HTTPS_PORT

    def transfer(self, program: str, endpoint: str, part_size: int = 8 * MIB) -> None:
        """Uploads the file `file`, and downloads it as `copy`."""
        script = str(Path(__file__).with_name("transfer.py"))
        steps = {
            "classic": [[sys.executable, script, "classic", str(part_size), "file", "copy"]],
            "crt": [[sys.executable, script, "crt", str(part_size), "file", "copy"]],
            "awscli": [
                ["aws", "s3", "cp", "file", "s3://models/a"],
                ["aws", "s3", "cp", "s3://models/a", "copy"],
            ],
            "rclone": [
                ["rclone", "copyto", "file", ":s3:models/r"],
                ["rclone", "moveto", ":s3:models/r", "copy"],
            ],
        }
        # The SDK in Debian's rclone fails if AWS_CA_BUNDLE is set.
        trust = "SSL_CERT_FILE" if program in ("crt", "rclone") else "AWS_CA_BUNDLE"
        settings = {trust: str(self.ca), "BOTO_DISABLE_CRT": str(program != "crt")}
        for words in steps[program]:
            self.run_program(*words, endpoint=endpoint, **settings)
        self.assertTrue(filecmp.cmp(self.directory / "file", self.directory / "copy", shallow=False))
        (self.directory / "copy").unlink()

    def test_each_program_works_and_a_capture_shows_its_data_only_without_tls(self) -> None:
        lines = SIZE // 1024
        (self.directory / "file").write_bytes(b"".join(MARKER + os.urandom(1024) for _ in range(lines)))
        for program in ["classic", "crt", "awscli", "rclone"]:
            with self.subTest(program), Relay(self.ip, HTTPS_PORT) as relay:
                self.transfer(program, f"https://{self.ip}:{relay.port}")
                self.assertGreater(relay.size(), 2 * SIZE)
                self.assertEqual([relay.count(text) for text in (MARKER, b"models", b"writer")], [0, 0, 0])
        with Relay(self.ip, HTTP_PORT) as relay:
            self.transfer("classic", f"http://{self.ip}:{relay.port}")
            self.assertGreaterEqual(relay.count(MARKER), 2 * lines - 1, "a part's end may divide one")
            self.assertTrue(relay.count(b"models") and relay.count(b"writer"))

    def test_the_crt_sends_a_large_part_as_one_chunk(self) -> None:
        (self.directory / "file").write_bytes(os.urandom(33 * MIB))
        self.transfer("crt", self.endpoint, part_size=32 * MIB)
        self.assertEqual(
            self.s3.head_object(Bucket="models", Key="crt", PartNumber=1)["ContentLength"], 32 * MIB
        )

    def test_a_trailer_that_is_wrong_or_missing_stores_nothing(self) -> None:
        self.put("key")
        for code, ending in [
            ("BadDigest", b"0\r\nx-amz-checksum-crc32:AAAAAA==\r\n\r\n"),
            ("IncompleteBody", b""),
        ]:

            def replace_body(request: object, ending: bytes = ending, **_: object) -> None:
                self.assertEqual(
                    request.headers["X-Amz-Content-SHA256"], b"STREAMING-UNSIGNED-PAYLOAD-TRAILER"
                )
                request.body = iter([b"3\r\nnew\r\n" + ending])

            client = self.client("writer")
            client.meta.events.register("before-send.s3.PutObject", replace_body)
            with self.refused(code):
                client.put_object(Bucket="models", Key="key", Body=b"new")
        self.assertEqual((self.get("key"), self.stored_bytes()), (b"old", 0))


class BadConnections(S3Case):
    port = HTTPS_PORT

    @contextmanager
    def harmless(self, logged: str = "") -> Iterator[None]:
        """Another connection is in the middle of a PUT meanwhile, and the object `key` stays as it is."""
        self.put("key")
        bystander = self.begin("PUT", self.presigned("put_object", "other"), {"Content-Length": 4})
        bystander.send(b"ab")
        yield
        wait_for(f"{logged!r} in the log", lambda: logged in self.appliance.log())
        bystander.send(b"cd")
        self.assertEqual(bystander.getresponse().status, 200)
        wait_for("the space", lambda: self.stored_bytes() == 0)
        self.assertEqual((self.get("key"), self.get("other")), (b"old", b"abcd"))

    def put_through(self, alter: Alteration) -> None:
        with Relay(self.ip, HTTPS_PORT, alter) as relay:
            client = self.client("writer", endpoint=f"https://{self.ip}:{relay.port}")
            client.put_object(Bucket="models", Key="key", Body=bytes(3 * MIB))

    def test_a_wrong_ca(self) -> None:
        (other := self.directory / "other").mkdir()
        client = self.client("writer", ca=certify(other, self.ip, "another CA"))
        with self.harmless("does not accept the certificate (UnknownCA)"), self.assertRaises(SSLError):
            client.put_object(Bucket="models", Key="key", Body=b"new")

    def test_plain_http(self) -> None:
        client = self.client("writer", endpoint=f"http://{self.ip}:{HTTPS_PORT}")
        with self.harmless("the request was plain HTTP"):
            with self.assertRaisesRegex(client.exceptions.ClientError, "InvalidRequest.*speaks HTTPS only"):
                client.put_object(Bucket="models", Key="key", Body=bytes(3 * MIB))
            with self.assertRaisesRegex(client.exceptions.ClientError, "400"):
                client.head_object(Bucket="models", Key="key")

    def test_tls_1_2_is_served_and_1_1_is_not(self) -> None:
        def connect(version: ssl.TLSVersion) -> str | None:
            context = ssl.create_default_context(cafile=self.ca)
            context.set_ciphers("DEFAULT:@SECLEVEL=0")
            with warnings.catch_warnings(action="ignore"):
                context.minimum_version = context.maximum_version = version
            with context.wrap_socket(
                socket.create_connection((self.ip, self.port)), server_hostname=self.ip
            ) as tls:
                return tls.version()

        self.assertEqual(
            [connect(ssl.TLSVersion.TLSv1_3), connect(ssl.TLSVersion.TLSv1_2)], ["TLSv1.3", "TLSv1.2"]
        )
        with (
            self.harmless("offers neither TLS 1.2 nor TLS 1.3"),
            self.assertRaisesRegex(ssl.SSLError, "ALERT"),
        ):
            connect(ssl.TLSVersion.TLSv1_1)

    def test_a_hello_from_which_tls_1_3_was_taken(self) -> None:
        with (
            self.harmless("a TLS handshake failed"),
            self.assertRaisesRegex(SSLError, "INAPPROPRIATE_FALLBACK"),
        ):
            self.put_through(lambda record, _: record.replace(BOTH_VERSIONS, ONLY_THE_OLDER))

    def test_a_record_that_is_cut_short(self) -> None:
        with self.harmless(), self.assertRaises((BotoCoreError, self.s3.exceptions.ClientError)):
            self.put_through(lambda record, offset: record[:-1] if offset > 2 * MIB else record)

    def test_a_record_that_is_damaged(self) -> None:
        def damage(record: bytes, offset: int) -> bytes:
            return record[:9] + bytes([record[9] ^ 1]) + record[10:] if offset > 2 * MIB else record

        with self.harmless("a TLS connection failed: cannot decrypt"), self.assertRaises(BotoCoreError):
            self.put_through(damage)
