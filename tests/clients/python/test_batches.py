"""Batches: waited for, polled, and awaited."""

import asyncio
import errno
import os
import select
from unittest import mock

import rocewell

from ..appliance import TIMEOUT, wait_for
from .case import MIB, Case


class Batches(Case):
    def setUp(self):
        super().setUp()
        self.objects = {f"key-{number}": os.urandom(1000 + number) for number in range(40)}
        self.buffers = {key: bytearray(len(data)) for key, data in self.objects.items()}
        self.sizes = [len(data) for data in self.objects.values()]

    def test_results_are_in_the_order_of_submission(self):
        stored = self.bucket.put_many(self.objects.items())
        self.assertEqual([it[:2] for it in stored], list(zip(self.objects, self.sizes, strict=True)))
        self.assertEqual(self.bucket.get_many(self.buffers.items()), self.sizes)
        self.assertEqual(self.buffers, self.objects)
        self.assertEqual(self.bucket.get_many([]), [])

    @mock.patch("rocewell._bucket._STEP", 30)
    def test_a_call_that_waits_takes_more_than_one_step(self):
        data, pieces = os.urandom(100), memoryview(bytearray(100))
        etag = self.bucket.put("key", data).etag
        self.bucket.get_many((("key", pieces[at : at + 1], at) for at in range(100)), etag=etag)
        self.assertEqual(pieces, data)

    def test_each_request_has_its_own_outcome(self):
        self.bucket.put("key", b"data")
        items = [("missing", bytearray(4)), ("key", bytearray(4), 1), ("key", bytearray(4), 0, "stale")]
        batch = self.bucket.submit_gets(items)
        found = batch.results(return_exceptions=True)
        self.assertEqual([type(it) for it in found], [FileNotFoundError, int, rocewell.ObjectChangedError])
        self.assertEqual(items[1][1], b"ata\0")
        self.assertEqual([found[0].filename, found[2].filename], ["missing", "key"])
        self.assertRaisesRegex(FileNotFoundError, "'missing'", batch.results)
        self.assertRaisesRegex(FileNotFoundError, "'missing'", self.bucket.get_many, items[1::-1])
        self.assertRaises(rocewell.ObjectChangedError, self.bucket.get_many, items[1:2], etag="stale")
        self.assertEqual(self.bucket.submit_exists(["key", "missing"]).results(), [True, False])

    def test_the_descriptor_is_readable_once_the_batch_is_done(self):
        with self.stalled():
            batch, empty = self.bucket.submit_puts(self.objects.items()), self.bucket.submit_puts([])
            self.assertEqual(select.select([batch, empty], [], [], 0)[0], [empty])
            self.assertFalse(batch.done())
        self.assertEqual(select.select([batch], [], [], TIMEOUT)[0], [batch])
        self.assertTrue(batch.done())
        self.assertEqual([it.size for it in batch.results()], self.sizes)

    def test_a_batch_outlives_its_handle_and_its_bucket(self):
        with rocewell.Bucket(self.url) as bucket:
            bucket.submit_puts(self.objects.items())
        wait_for("the puts", lambda: len(self.bucket.list()) == len(self.objects))

    def test_a_batch_that_does_not_fit_is_refused_whole(self):
        self.assertRaises(BlockingIOError, self.bucket.submit_puts, [("key", b"")] * 65537)
        self.assertRaises(TypeError, self.bucket.submit_puts, [("key", b""), ("other", None)])
        self.assertEqual(self.bucket.list(), [])

    def test_cancelling_one_batch_leaves_the_others(self):
        self.bucket.put("key", b"data")
        with self.stalled("control"):
            kept, cancelled = (self.bucket.submit_gets([("key", bytearray(4))]) for _ in range(2))
            cancelled.cancel()
        self.assertEqual(cancelled.results(return_exceptions=True)[0].errno, errno.ECANCELED)
        self.assertEqual(kept.results(), [4])

    def test_asyncio_runs_batches_side_by_side(self):
        async def main():
            await asyncio.gather(*(self.bucket.put_many_async([item]) for item in self.objects.items()))
            self.assertEqual(await self.bucket.get_many_async(self.buffers.items()), self.sizes)
            with self.assertRaises(FileNotFoundError):
                await self.bucket.get_many_async([("missing", bytearray(1))])

        asyncio.run(main())
        self.assertEqual(self.buffers, self.objects)

    def test_a_cancelled_task_has_let_go_of_its_buffer(self):
        self.bucket.put("key", b"x" * MIB)

        async def main(buffer, cancellations):
            task = asyncio.create_task(self.bucket.get_many_async([("key", buffer)]))
            await asyncio.sleep(0.2)
            for _ in range(cancellations):
                task.cancel()
                await asyncio.sleep(0)
            with self.assertRaises(asyncio.CancelledError):
                await task

        for cancellations in 1, 3:
            buffer = bytearray(MIB)
            with self.stalled():
                asyncio.run(main(buffer, cancellations))
            self.assertEqual(len(self.bucket.get("key")), MIB)
            self.assertEqual(buffer.count(0), MIB)
            buffer.append(0)
