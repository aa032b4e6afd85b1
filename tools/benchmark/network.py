"""Loopback, plain or made worse in a network namespace of our own."""

import ctypes
import os
import random
import shutil
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from .system import LIBC, Failure, run, sysctl

CLONE_NEWNET = 0x40000000
LOOPBACK_MTU = 65536
ROCE_PORT = 4791
STOCK_RECEIVE_BUFFER = 212992


@dataclass(frozen=True)
class Link:
    mtu: int = LOOPBACK_MTU
    # Loopback carries a GSO batch as one packet, which nftables would drop whole.
    split_batches: bool = False
    loss_percent: int = 0
    stock_buffer: bool = False

    def __str__(self) -> str:
        traits = {
            f"MTU {self.mtu}": self.mtu != LOOPBACK_MTU,
            "no GSO": self.split_batches,
            f"{self.loss_percent}% loss": self.loss_percent > 0,
            "stock buffer": self.stock_buffer,
        }
        return ", ".join(text for text, holds in traits.items() if holds)

    def obstacle(self) -> str | None:
        if self == Link():
            return None
        if os.geteuid() != 0:
            return "needs root"
        tools = ["ip", *(["nft"] if self.loss_percent else []), *(["setpriv"] if self.stock_buffer else [])]
        return next((f"needs {tool}" for tool in tools if not shutil.which(tool)), None)


class Network:
    """A link that exists. Its namespace has no name, so it ends with the last process in it."""

    def __init__(self, link: Link, cleanup: ExitStack) -> None:
        self.link = link
        self.namespace: int | None = None
        # Without CAP_NET_ADMIN a process cannot force a buffer beyond rmem_max.
        self.prefix = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if link.stock_buffer else []
        if link != Link():
            with returning():
                check(LIBC.unshare(CLONE_NEWNET), "make a network namespace")
                self.namespace = current_namespace()
                cleanup.callback(os.close, self.namespace)
                configure(link)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Sockets opened and processes started in this block are on the link."""
        with ExitStack() as stack:
            if self.link.stock_buffer:
                limit_buffers(stack)
            if self.namespace is not None:
                stack.enter_context(returning())
                check(LIBC.setns(self.namespace, CLONE_NEWNET), "enter a network namespace")
            yield


def limit_buffers(stack: ExitStack) -> None:
    """The limits hold for the whole machine, and only its own namespace may set them."""
    for name in ("net.core.rmem_max", "net.core.wmem_max"):
        stack.enter_context(sysctl(name, STOCK_RECEIVE_BUFFER))


def configure(link: Link) -> None:
    segments = ["gso_max_segs", 1] if link.split_batches else []
    run(["ip", "link", "set", "lo", "up", "mtu", link.mtu, *segments])
    if link.loss_percent:
        rule = f"udp dport {ROCE_PORT} numgen random mod 100 < {link.loss_percent} drop"
        run(["nft", f"table inet loss {{ chain input {{ type filter hook input priority 0; {rule}; }}; }}"])


def current_namespace() -> int:
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


@contextmanager
def returning() -> Iterator[None]:
    home = current_namespace()
    try:
        yield
    finally:
        check(LIBC.setns(home, CLONE_NEWNET), "leave a network namespace")
        os.close(home)


def check(result: int, what: str) -> None:
    if result:
        raise Failure(f"cannot {what}: {os.strerror(ctypes.get_errno())}")


def loopback_address() -> str:
    """An address to itself: each soft RoCE endpoint needs one, and other runs may be under way."""
    return ".".join(["127", *(str(random.randint(1, 254)) for _ in range(3))])


def free_port(address: str) -> int:
    with socket.socket() as probe:
        probe.bind((address, 0))
        return int(probe.getsockname()[1])


def free_ports(address: str) -> tuple[int, int]:
    first = free_port(address)
    return first, next(other for other in iter(lambda: free_port(address), None) if other != first)
