"""The least of an NVMe/TCP host, for what a load generator cannot do: connect and then be idle."""

import socket
import struct
import time
import uuid
from contextlib import ExitStack, suppress

from .lab import NQN, Server
from .system import Failure

HOST_NQN = "nqn.2026-12.io.rocewell:bench-host"
BLOCK = 4096

# NVMe/TCP transport specification, section 3.6.
IC_REQUEST, IC_RESPONSE, COMMAND, RESPONSE, C2H_DATA = 0, 1, 4, 5, 7
SUCCESS_FLAG = 0x08
COMMON_HEADER = struct.Struct("<BBBBI")
COMMAND_PDU_BYTES, IC_PDU_BYTES = 72, 128
SGL_IN_CAPSULE, SGL_TRANSPORT = 0x01, 0x5A

# NVMe base specification, section 6.
READ, FABRICS = 0x02, 0x7F
PROPERTY_SET, CONNECT, PROPERTY_GET = 0, 1, 4
CONFIGURATION, STATUS = 0x14, 0x1C
ENABLE, READY = 0x460001, 1
ANY_CONTROLLER = 0xFFFF
QUEUE_ENTRIES = 32

PATIENCE_SECONDS = 10


class Queue:
    def __init__(self, server: Server, cleanup: ExitStack) -> None:
        address = (server.address, server.port)
        self.socket = cleanup.enter_context(socket.create_connection(address, PATIENCE_SECONDS))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.setblocking(False)
        request = COMMON_HEADER.pack(IC_REQUEST, 0, IC_PDU_BYTES, 0, IC_PDU_BYTES)
        self.socket.sendall(request.ljust(IC_PDU_BYTES, b"\0"))
        if self._receive_pdu()[0] != IC_RESPONSE:
            raise Failure("the target refused the NVMe/TCP handshake")

    def connect(self, queue: int, controller: int, host: uuid.UUID) -> int:
        """Returns the controller's id. No keep-alive is agreed."""
        data = struct.pack("<16sH238x256s256s256x", host.bytes, controller, NQN.encode(), HOST_NQN.encode())
        return self.execute(FABRICS, CONNECT, struct.pack("<HHH", 0, queue, QUEUE_ENTRIES - 1), data) & 0xFFFF

    def execute(self, opcode: int, word1: int, tail: bytes, data: bytes = b"", to_read: int = 0) -> int:
        """Sends a command whose dwords from 10 on are `tail`; returns its completion's first dword."""
        sgl = (len(data), SGL_IN_CAPSULE) if data else (to_read, SGL_TRANSPORT)
        offset = COMMAND_PDU_BYTES if data else 0
        header = COMMON_HEADER.pack(COMMAND, 0, COMMAND_PDU_BYTES, offset, COMMAND_PDU_BYTES + len(data))
        self.socket.sendall(
            header + struct.pack("<BBHI24xI3xB24s", opcode, 0x40, 0, word1, *sgl, tail) + data
        )
        while (pdu := self._receive_pdu())[0] == C2H_DATA:
            if pdu[1] & SUCCESS_FLAG:
                return 0
        if pdu[0] != RESPONSE:
            raise Failure(f"the target sent a PDU of type {pdu[0]}")
        result, status = struct.unpack_from("<I10xH", pdu, COMMON_HEADER.size)
        if status >> 1:
            raise Failure(f"command {opcode:#x} failed with status {status >> 1:#x}")
        return int(result)

    def _receive_pdu(self) -> bytes:
        header = self._receive(COMMON_HEADER.size)
        return header + self._receive(COMMON_HEADER.unpack(header)[-1] - len(header))

    def _receive(self, size: int) -> bytes:
        """Polls, so that the time this process takes to wake is no part of a latency."""
        data = b""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while len(data) < size:
            with suppress(BlockingIOError):
                if not (part := self.socket.recv(size - len(data))):
                    raise ConnectionResetError("the target closed the connection")
                data += part
            if time.monotonic() > deadline:
                raise TimeoutError("the target did not answer")
        return data


class Host:
    """An enabled controller with one I/O queue."""

    def __init__(self, server: Server, cleanup: ExitStack) -> None:
        identity = uuid.uuid4()
        admin = Queue(server, cleanup)
        controller = admin.connect(0, ANY_CONTROLLER, identity)
        admin.execute(FABRICS, PROPERTY_SET, struct.pack("<IIQ", 0, CONFIGURATION, ENABLE))
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not admin.execute(FABRICS, PROPERTY_GET, struct.pack("<II", 0, STATUS)) & READY:
            if time.monotonic() > deadline:
                raise Failure("the controller did not become ready")
        self.io = Queue(server, cleanup)
        self.io.connect(1, controller, identity)

    def read(self) -> float:
        """Reads the first block, and returns the seconds that it took."""
        start = time.perf_counter()
        self.io.execute(READ, 1, b"", to_read=BLOCK)
        return time.perf_counter() - start


def read_once(server: Server) -> None:
    with ExitStack() as cleanup:
        Host(server, cleanup).read()
