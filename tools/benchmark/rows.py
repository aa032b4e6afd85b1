"""What is compared with what."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from .ceilings import Bare, Fio
from .ceph import Gateway, RbdBench
from .footprint import Idle, QueueMemory, Start, Wake
from .lab import Fabric, Target
from .messages import ArrowStream, Calls, Ucx
from .network import Link
from .objects import LargeObject, Listing, Transfers
from .results import Metric, Peer, Row
from .rocewell import Rocewell, RocewellBench
from .spdk import CommonHost, Device, Spdk
from .system import KIB, MIB
from .work import DIRECTIONS, Backend, Direction, Load, Transport, Work

IOPS = Metric("iops", "k IOPS", 1e3, higher_is_better=True)
THROUGHPUT = Metric("bytes_per_second", " GB/s", 1e9, higher_is_better=True)
TARGET_TIME = Metric("target_ns", " ns an I/O")
MEAN = Metric("mean_us", " µs")
MEMORY = Metric("memory", " MiB", MIB)

ONE_AT_A_TIME = Work("read", 4 * KIB, 1)
SOFT_ROCE = "Soft RoCE on loopback"
DEVICES: dict[Backend, tuple[Device, ...]] = {"null": ("null",), "ram": ("malloc",), "file": ("aio", "uring")}
VOLUMES: dict[Backend, str] = {"null": "Null", "ram": "RAM", "file": "File"}


def small(direction: Direction) -> Work:
    return Work(direction, 4 * KIB, 128)


def large(direction: Direction) -> Work:
    return Work(direction, 128 * KIB, 32)


def rate(work: Work) -> Metric:
    return IOPS if work.size == 4 * KIB else THROUGHPUT


def key(work: Work) -> str:
    return f"{work.size // KIB}k-{work.direction}"


def common(target: Target, work: Work) -> Load:
    return Load(target, CommonHost(), "rdma" if target.fabric == "verbs" else "tcp", work)


def load(transport: Transport, work: Work, link: Link | None = None) -> Load:
    return Load(Rocewell(link=link or Link()), RocewellBench(), transport, work)


def is_likely_best(setting: Spdk, work: Work) -> bool:
    """The default run has time and memory only for these. The others did no better in short trials."""
    if setting.fabric == "verbs":
        return setting.device in ("null", "malloc") or setting.shared_receives
    if setting.device != "malloc":
        return setting.receive_pipe and not setting.uring_sockets
    if not setting.zero_copy:
        # As SPDK comes.
        return setting.receive_pipe and not setting.uring_sockets and work.size == 4 * KIB
    if setting.uring_sockets:
        return setting.receive_pipe and work.direction == "read" and work.depth > 1
    return setting.in_capsule == 4 * KIB if setting.receive_pipe else work.size > 4 * KIB


def spdk(fabric: Fabric, backend: Backend, work: Work) -> Peer:
    """Every combination of settings that bears on the work."""
    both, devices = (False, True), DEVICES[backend]
    if fabric == "verbs":
        settings = [Spdk(fabric, device, shared_receives=shared) for device in devices for shared in both]
    else:
        capsules = sorted({4 * KIB, work.size if work.direction == "write" else 4 * KIB})
        zero_copy = both if backend == "ram" else (False,)
        settings = [Spdk(fabric, *choice) for choice in product(devices, zero_copy, both, both, capsules)]
    settings.sort(key=lambda setting: not is_likely_best(setting, work))
    return Peer(
        "SPDK", [common(replace(it, long_shot=not is_likely_best(it, work)), work) for it in settings]
    )


def volume_rows(prefix: str, group: str, fabric: Fabric, in_memory: Metric) -> Iterator[Row]:
    """4 KiB I/O on each kind of volume, against SPDK."""
    backends: tuple[Backend, ...] = ("null", "ram", "file") if fabric == "verbs" else ("ram", "file")
    for backend, work in product(backends, map(small, DIRECTIONS)):
        is_file, is_write = backend == "file", work.direction == "write"
        if backend == "null" and is_write:
            continue
        title, peers = f"{VOLUMES[backend]}, {work.kind}", [spdk(fabric, backend, work)]
        ours = common(Rocewell(fabric, backend, write_cache=is_file), work)
        metric, cache = IOPS if is_file else in_memory, " with write_cache" * (is_file and is_write)
        yield Row(f"{prefix}-{backend}-{work.direction}", group, title + cache, metric, ours, peers)
        if cache:
            durable, unsynced = (
                common(Rocewell(fabric, backend), work),
                replace(peers[0], name="SPDK, unsynced"),
            )
            yield Row(f"{prefix}-file-durable", group, f"{title}, durable", IOPS, durable, [unsynced])


def nic_rows(is_remote: bool) -> Iterator[Row]:
    group, metric = ("NVMe on an RDMA NIC", IOPS) if is_remote else ("NVMe on the model NIC", TARGET_TIME)
    yield from volume_rows("nic", group, "verbs", metric)
    one, two = (common(Rocewell("verbs", cores=count), replace(small("mixed"), queues=2)) for count in (1, 2))
    yield Row("nic-cores", group, "RAM, 4 KiB mixed, two cores", metric, two, [Peer("one core", [one])])


def tcp_row(name: str, title: str, metric: Metric, work: Work, is_remote: bool) -> Row:
    ours = common(Rocewell("tcp"), work)
    return Row(name, tcp_group(is_remote), title, metric, ours, [spdk("tcp", "ram", work)])


def tcp_group(is_remote: bool) -> str:
    return "NVMe/TCP between two machines" if is_remote else "NVMe/TCP on loopback"


def roce_row(name: str, title: str, metric: Metric, work: Work) -> Row:
    return Row(name, SOFT_ROCE, title, metric, load("rdma", work), [Peer("bare UDP", [Bare("udp", work)])])


def published_rows(is_remote: bool = False) -> list[Row]:
    rows = [*nic_rows(is_remote), *volume_rows("tcp", tcp_group(is_remote), "tcp", IOPS)]
    rows.append(tcp_row("tcp-latency", "RAM, 4 KiB read, latency at depth 1", MEAN, ONE_AT_A_TIME, is_remote))
    for work in map(large, DIRECTIONS):
        rows.append(tcp_row(f"tcp-{key(work)}", f"RAM, {work.kind}", THROUGHPUT, work, is_remote))
    rows += [roce_row(f"roce-{key(it)}", f"RAM, {it.kind}", IOPS, it) for it in map(small, DIRECTIONS)]
    for size, direction in product((4 * KIB, 128 * KIB), DIRECTIONS):
        work, group = Work(direction, size, 32), "A Ceph image by NVMe/TCP"
        peers = [Peer("rbd bench", [RbdBench(work)])]
        rows.append(Row(f"rbd-{key(work)}", group, work.kind, rate(work), Gateway(work), peers))
    return rows


def block_rows(is_remote: bool) -> Iterator[Row]:
    for plain in map(large, DIRECTIONS):
        work = replace(plain, digests=True)
        yield tcp_row(f"digests-{key(work)}", f"RAM, {work}", THROUGHPUT, work, is_remote)
    for name in "read", "write", "durable":
        work, is_durable = small("read" if name == "read" else "write"), name == "durable"
        ours = common(Rocewell("tcp", "file", write_cache=not is_durable), work)
        peers = [Peer("local fio", [Fio(work, is_durable)])]
        yield Row(
            f"fio-{name}",
            tcp_group(is_remote),
            f"File, {work.kind}" + ", durable" * is_durable,
            IOPS,
            ours,
            peers,
        )
    yield roce_row("roce-latency", "RAM, 4 KiB read, latency at depth 1", MEAN, ONE_AT_A_TIME)
    for work in map(large, DIRECTIONS):
        yield roce_row(f"roce-{key(work)}", f"RAM, {work.kind}", THROUGHPUT, work)
    for direction, depth in product(DIRECTIONS, (128, 1)):
        work = Work(direction, 4 * KIB, depth)
        name, peers = f"direct-{key(work)}{'-single' * (depth == 1)}", [Peer("NVMe", [load("rdma", work)])]
        yield Row(name, SOFT_ROCE, f"Direct, {work}", IOPS, load("direct", work), peers)


def bad_link_rows() -> Iterator[Row]:
    mtu, unbatched = Link(mtu=1500), Link(split_batches=True)
    for work in small("read"), large("write"):
        conditions = {
            "mtu1500": (mtu, Peer("bare UDP", [Bare("udp", work, mtu)])),
            "loss": (replace(unbatched, loss_percent=1), Peer("no loss", [load("rdma", work, unbatched)])),
            "buffer": (Link(stock_buffer=True), Peer("a large buffer", [load("rdma", work)])),
        }
        for name, (link, peer) in conditions.items():
            ours = load("rdma", work, link)
            yield Row(f"{name}-{key(work)}", SOFT_ROCE, f"{work.kind}, {link}", rate(work), ours, [peer])


def queue_rows() -> Iterator[Row]:
    memory, work = Metric("queue_memory", " KiB", KIB), small("read")
    fairness = Metric("fairness", "%", 0.01, higher_is_better=True)
    transports: dict[Transport, str] = {"tcp": "tcp", "rdma": "roce"}
    for transport, name in transports.items():
        group, one = f"Many queues ({name})", [Peer("one queue", [load(transport, work)])]
        idle = load(transport, replace(work, idle_queues=1000))
        busy = load(transport, replace(work, depth=32, queues=64))
        yield Row(f"queues-{name}-idle", group, "1,000 idle queues beside a busy one", IOPS, idle, one)
        yield Row(f"queues-{name}-memory", group, "An idle queue", memory, QueueMemory(transport, 1000))
        yield Row(f"queues-{name}-busy", group, "64 busy queues of depth 32", IOPS, busy, one)
        yield Row(
            f"queues-{name}-fairness", group, "The slowest of those, against their mean", fairness, busy
        )


def footprint_rows() -> Iterator[Row]:
    group, spinning = "Footprint", [Peer('idle = "spin"', [Wake(Rocewell(idle="spin"))])]
    yield Row("idle-cpu", group, "Idle with hosts connected", Metric("idle_percent", "% of a core"), Idle())
    title = "A read after 50 ms of silence, by a slow host"
    yield Row("idle-wake", group, title, Metric("wake_us", " µs"), Wake(Rocewell()), spinning)
    start, peers = Start(Rocewell()), [Peer("SPDK", [Start(Spdk())])]
    yield Row("start-time", group, "Start to first read", Metric("start_seconds", " s"), start, peers)
    yield Row("start-memory", group, "Memory beyond the volume", MEMORY, start, peers)


def object_rows() -> Iterator[Row]:
    group, gets, puts = "Objects by soft RoCE", Work("read", 4 * MIB, 8), Work("write", 4 * MIB, 8)
    for name, title, metric, work in (
        ("get", "4 MiB GETs, depth 8", THROUGHPUT, gets),
        ("get-cpu", "The server's processor time for those", Metric("cpu_per_byte", " s/GB", 1e-9), gets),
        ("put", "4 MiB PUTs, depth 8", THROUGHPUT, puts),
    ):
        http = Peer("HTTP", [Transfers("http", work)])
        yield Row(f"s3-{name}", group, title, metric, Transfers("rdma", work), [http])
    yield Row("s3-large-rdma", group, "Memory for 5 GiB", MEMORY, LargeObject("rdma"))
    yield Row("s3-large-http", group, "Memory for 5 GiB by HTTP", MEMORY, LargeObject("http"))
    peers = [Peer("among 10,000", [Listing(10_000)])]
    yield Row("s3-listing", group, "A page of 1,000 keys among 100,000", MEAN, Listing(100_000), peers)
    for name, is_lent in ("inline", False), ("lent", True):
        title, peers = f"Arrow batches of 2 MiB, {name}", [Peer("4 MiB GETs", [Transfers("rdma", gets)])]
        yield Row(f"arrow-{name}", group, title, THROUGHPUT, ArrowStream(is_lent), peers)


def message_rows() -> Iterator[Row]:
    def ucx(kind: str, size: int, iterations: int) -> list[Peer]:
        return [Peer("UCX on TCP", [Ucx(f"{style}_{kind}", size, iterations) for style in ("tag", "ucp_am")])]

    group, messages = "Messages by soft RoCE", replace(IOPS, unit="k a second")
    yield Row("rpc-latency", group, "8 bytes there and back", MEAN, Calls(8, 1), ucx("lat", 8, 50_000))
    yield Row("rpc-rate", group, "Messages of 8 bytes", messages, Calls(8, 512), ucx("bw", 8, 200_000))
    yield Row("rpc-bandwidth", group, "Messages of 1 MiB", THROUGHPUT, Calls(MIB, 4), ucx("bw", MIB, 2500))


def unpublished_rows(is_remote: bool) -> list[Row]:
    others = (bad_link_rows, queue_rows, footprint_rows, object_rows, message_rows)
    return [*block_rows(is_remote), *(row for rows in others for row in rows())]
