"""Just enough of a host to register a reservation key over NVMe/TCP, which no command of ours does."""

import socket
import struct

from ..appliance import TIMEOUT

FABRICS, CONNECT, PROPERTY_SET, REGISTER = 0x7F, 0x01, 0x00, 0x0D


def execute(queue, opcode, nsid, dwords, data=b""):
    """Dword 0 of the answer. A fabrics command has its type where others have the NSID."""
    in_capsule = struct.pack("<QI3xB", 0, len(data), 0x01)
    command = struct.pack("<BBHI16x", opcode, 0x40, 1, nsid) + in_capsule + dwords.ljust(24, b"\0")
    queue.sendall(struct.pack("<BBBBI", 4, 0, 72, 72 if data else 0, 72 + len(data)) + command + data)
    result, status = struct.unpack("<8xI10xH", receive(queue, 24))
    assert status >> 1 == 0, f"status {status >> 1:#x}"
    return result


def receive(queue, length):
    with queue.makefile("rb") as stream:
        return stream.read(length)


def connect(stack, subsystem, host, queue_id, controller):
    queue = stack.enter_context(socket.create_connection(("127.0.0.1", 4420), TIMEOUT))
    queue.sendall(struct.pack("<BBBBI120x", 0, 0, 128, 0, 128))
    receive(queue, 128)
    data = struct.pack(
        "<16sH238x256s256s256x", b"a host of a test", controller, subsystem.encode(), host.encode()
    )
    return queue, execute(queue, FABRICS, CONNECT, struct.pack("<HHH", 0, queue_id, 31), data) & 0xFFFF


def register(stack, subsystem, host, key):
    """On NSID 1. The host stays connected for as long as `stack` lasts."""
    admin, controller = connect(stack, subsystem, host, 0, 0xFFFF)
    execute(admin, FABRICS, PROPERTY_SET, struct.pack("<IIQ", 0, 0x14, 0x460001))
    queue, _ = connect(stack, subsystem, host, 1, controller)
    execute(queue, REGISTER, 1, b"", struct.pack("<QQ", 0, key))
