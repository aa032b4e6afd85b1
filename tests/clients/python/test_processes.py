"""Threads, signals, forks and the interpreter's end."""

import gc
import multiprocessing
import os
import pickle
import signal
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pyarrow as pa
import rocewell
import torch
from torch.utils.data import DataLoader, Dataset

from ..appliance import TIMEOUT, wait_for
from .case import MIB, SECRET, Case
from .test_arrow import TRIPS, as_ipc


class Samples(Dataset):
    def __init__(self, bucket, disk):
        self.bucket, self.disk = bucket, disk

    def __len__(self):
        return 32

    def __getitem__(self, index):
        sample = torch.empty(2, 1024)
        self.bucket.get_into("samples", sample[0], offset=index * 4096)
        self.disk.read_into(sample[1], index * 4096)
        return sample, os.getpid(), self.bucket.transport


class Threads(Case):
    def test_a_call_that_waits_releases_the_gil(self):
        self.bucket.put("key", b"data")
        disk = self.enterContext(rocewell.Disk(self.disk_url))
        calls = [
            lambda: self.bucket.get("key"),
            lambda: self.bucket.put_many([("other", b"data")]),
            lambda: disk.read_at(4096, 0),
            lambda: rocewell.Bucket(self.url),
        ]
        with ThreadPoolExecutor(len(calls)) as pool:
            with self.stalled():
                waiting = [pool.submit(call) for call in calls]
                time.sleep(0.3)
                self.assertEqual([it.running() for it in waiting], [True] * len(calls))
            self.assertTrue(all(it.result() for it in waiting))

    def test_threads_share_a_bucket(self):
        def exchange(number):
            data = os.urandom(100_000)
            self.bucket.put(str(number), data)
            return self.bucket.get(str(number)) == data

        with ThreadPoolExecutor(8) as pool:
            self.assertEqual(list(pool.map(exchange, range(64))), [True] * 64)


class Signals(Case):
    def test_ctrl_c_ends_a_call_and_leaves_its_buffer_alone(self):
        disk, data = self.enterContext(rocewell.Disk(self.disk_url)), b"x" * MIB
        self.bucket.put("key", data)
        disk.write_at(data, 0)
        calls = [
            lambda buffer: self.bucket.get_into("key", buffer),
            lambda buffer: self.bucket.get_many([("key", buffer)]),
            lambda buffer: disk.read_into(buffer, 0),
        ]
        for call in calls:
            abandoned, later, started = bytearray(MIB), bytearray(MIB), time.monotonic()
            with self.stalled(), self.assert_ctrl_c_ends():
                call(abandoned)
            self.assertLess(time.monotonic() - started, 20, "it waited for its time-out")
            call(later)
            self.assertEqual((abandoned.count(0), later == data), (MIB, True))

    def test_ctrl_c_ends_connecting(self):
        opens = {
            rocewell.Bucket: self.url,
            rocewell.Disk: self.disk_url,
            rocewell.arrow: self.arrow_url("table"),
        }
        for open_url, url in opens.items():
            started = time.monotonic()
            with self.subTest(url), self.stalled(), self.assert_ctrl_c_ends():
                open_url(url)
            self.assertLess(time.monotonic() - started, 20, f"{url} waited for its time-out")

    def test_a_handler_that_does_not_raise_fails_no_call(self):
        data = os.urandom(4 * MIB)
        self.addCleanup(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, lambda *_: None))
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        try:
            for url in self.url, self.url.replace("rdma", "http"):
                with rocewell.Bucket(url, require_rdma=url == self.url) as bucket:
                    bucket.put("key", data)
                    self.assertTrue(bucket.get("key") == data)
            for url in self.disk_url, self.disk_url.replace("rdma", "tcp"), f"direct://{self.ip}:4430/db":
                with rocewell.Disk(url, reconnect=0) as disk:
                    disk.write_at(data, 0)
                    self.assertTrue(disk.read_at(len(data), 0) == data)
            self.bucket.put("table", as_ipc(TRIPS, 100))
            self.assertTrue(pa.table(rocewell.arrow(self.arrow_url("table"))).equals(TRIPS))
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


class Processes(Case):
    def connections(self):
        return {it["id"] for it in self.manage("connections") if it["state"] == "live"}

    def test_forked_data_loader_workers(self):
        samples, disk = torch.rand(32, 1024), self.enterContext(rocewell.Disk(self.disk_url, reconnect=0))
        self.bucket.put("samples", samples)
        disk.write_at(-samples, 0)
        dataset, before = Samples(self.bucket, disk), self.connections()
        loader = DataLoader(dataset, 4, num_workers=4, multiprocessing_context="fork", timeout=TIMEOUT)
        for _ in range(2):
            found, pids, transports = zip(*loader, strict=True)
            self.assertTrue(torch.equal(torch.cat(found), torch.stack([samples, -samples], dim=1)))
            self.assertEqual(len(set(torch.cat(pids).tolist()) - {os.getpid()}), 4)
            self.assertEqual({it for batch in transports for it in batch}, {"rdma"})
            self.assertTrue(torch.equal(dataset[5][0][1], -samples[5]))
        # Sooner than any would expire.
        wait_for("only the parent's connections", lambda: self.connections() == before)

    def test_a_child_that_closes_and_drops_everything_leaves_the_parent_alone(self):
        self.bucket.put("table", as_ipc(TRIPS, 100))
        held = {
            "disk": rocewell.Disk(self.disk_url, reconnect=0),
            "reader": pa.RecordBatchReader.from_stream(rocewell.arrow(self.arrow_url("table"))),
            "writer": self.bucket.writer("key"),
            "registration": self.bucket.register(bytearray(10)),
            "batch": self.bucket.submit_exists(["table"]),
        }
        held["writer"].write(bytes(17 * MIB))
        before = self.connections()

        def child():
            self.assertRaisesRegex(RuntimeError, "parent", held["batch"].results)
            self.assertRaisesRegex(RuntimeError, "parent", held["writer"].finish)
            self.assertRaisesRegex(OSError, "parent", held["reader"].read_all)
            for it in held["disk"], held["registration"], self.bucket:
                it.close()
            held.clear()
            vars(self.bucket).clear()
            gc.collect()

        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        process.join(TIMEOUT)
        self.assertEqual(process.exitcode, 0)
        self.assertEqual(self.connections(), before)
        self.assertTrue(held["reader"].read_all().equals(TRIPS))
        self.assertEqual(held["writer"].finish().size, 17 * MIB)
        self.assertEqual(held["batch"].results(), [True])
        self.assertEqual(held["disk"].read_at(4096, 0), bytes(4096))

    def test_a_spawned_process_connects_for_itself(self):
        disk = self.enterContext(rocewell.Disk(self.disk_url))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(self.bucket.put, "key", b"data").result()
            pool.submit(disk.write_at, b"x" * 4096, 0).result()
            self.assertRaises(
                rocewell.ObjectChangedError, pool.submit(self.bucket.get, "key", etag="0").result
            )
        self.assertEqual((self.bucket.get("key"), disk.read_at(4096, 0)), (b"data", b"x" * 4096))
        self.assertNotIn(SECRET.encode(), pickle.dumps(self.bucket))

    def test_the_interpreter_ends_cleanly_with_calls_in_flight(self):
        program = """if True:
            import sys, threading, time, rocewell
            bucket, disk = rocewell.Bucket(sys.argv[1]), rocewell.Disk(sys.argv[2])
            idle = rocewell.Bucket(sys.argv[1]), rocewell.Disk(sys.argv[2]), bucket.writer("unfinished")
            def repeat(call):
                while True:
                    call()
            for call in lambda: bucket.get("key"), lambda: disk.read_at(4096, 0):
                threading.Thread(target=repeat, args=[call], daemon=True).start()
            time.sleep(0.2)
            batch = bucket.submit_gets([("key", bytearray(1 << 20)) for _ in range(100)])
            print("the end")
        """
        self.bucket.put("key", bytes(MIB))
        self.assertEqual(
            self.run_python(program, self.url, self.disk_url.replace("rdma", "tcp")), "the end\n"
        )
