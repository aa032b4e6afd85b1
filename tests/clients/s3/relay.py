"""A relay to one of the appliance's ports. It records both directions, and can alter what a client sends."""

import socket
import socketserver
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Self

# What to pass on, given a client's TLS record and its offset. Less than all of it ends the connection.
Alteration = Callable[[bytes, int], bytes]
HEADER_BYTES = 5


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, ip: str, port: int, alter: Alteration | None = None) -> None:
        super().__init__((ip, 0), Connection)
        self.target, self.port, self.alter = (ip, port), self.server_address[1], alter
        # One for each direction of each connection.
        self.recordings: list[bytearray] = []

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def count(self, wanted: bytes) -> int:
        return sum(recording.count(wanted) for recording in self.recordings)

    def size(self) -> int:
        return sum(map(len, self.recordings))


class Connection(socketserver.BaseRequestHandler):
    server: Relay

    def handle(self) -> None:
        with socket.create_connection(self.server.target) as appliance:
            answers = threading.Thread(target=self.copy, args=[appliance, self.request, None], daemon=True)
            answers.start()
            self.copy(self.request, appliance, self.server.alter)
            answers.join()

    def copy(self, source: socket.socket, sink: socket.socket, alter: Alteration | None) -> None:
        self.server.recordings.append(recording := bytearray())
        with suppress(OSError), source.makefile("rb") as reader:
            while data := reader.read(HEADER_BYTES) if alter else reader.read1(1 << 20):
                if alter:
                    data += reader.read(int.from_bytes(data[3:]))
                passed = alter(data, len(recording)) if alter else data
                recording += passed
                sink.sendall(passed)
                if len(passed) < len(data):
                    break
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
