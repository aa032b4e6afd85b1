"""What counts as a buffer."""

import array
import ctypes
import mmap
import os

import numpy as np
import rocewell
import torch

from .case import Case


class OnlyDLPack:
    def __init__(self, inner):
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__


class OldDLPack(OnlyDLPack):
    def __init__(self, inner):
        super().__init__(inner)
        self.__dlpack__ = lambda: inner.__dlpack__()


class CudaTensor:
    """There is no GPU here. These two stand in for buffers on one."""

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, **_):
        raise AssertionError("it must not be exported")


class CudaArray:
    @property
    def __cuda_array_interface__(self):
        return {"shape": (4096,), "typestr": "|u1", "data": (0x7000_0000, False), "version": 3}


class Buffers(Case):
    def setUp(self):
        super().setUp()
        self.disk = self.enterContext(rocewell.Disk(self.disk_url))

    def assert_refused(self, buffer, kind, cause, as_source=True):
        calls = [
            lambda: self.bucket.get_into("key", buffer),
            lambda: self.bucket.get_many([("key", buffer)]),
            lambda: self.disk.read_into(buffer, 0),
        ]
        if as_source:
            calls += [lambda: self.bucket.put("key", buffer), lambda: self.disk.write_at(buffer, 0)]
        for call in calls:
            self.assertRaisesRegex(kind, cause, call)

    def test_every_kind_is_filled_and_read(self):
        # Each has 4096 bytes, and what its own library says that they are.
        def of_tensor(tensor):
            return tensor.detach().view(torch.uint8).numpy().tobytes()

        plain = np.zeros(1024, np.int32)
        kinds = [
            (bytearray(4096), bytes),
            (memoryview(bytearray(5000))[3:4099], bytes),
            (mmap.mmap(-1, 4096), bytes),
            (array.array("d", [0] * 512), bytes),
            ((ctypes.c_uint16 * 2048)(), bytes),
            (np.zeros((4, 16, 16), np.float32), np.ndarray.tobytes),
            (np.zeros(512, "datetime64[s]"), np.ndarray.tobytes),
            (np.zeros(512, [("Open", "f4"), ("Close", "f4")]), np.ndarray.tobytes),
            (OnlyDLPack(plain), lambda _: plain.tobytes()),
            (OldDLPack(plain), lambda _: plain.tobytes()),
            (torch.zeros(32, 64, dtype=torch.bfloat16), of_tensor),
            (torch.zeros(3, 1, 1024)[1], of_tensor),
            (torch.nn.Parameter(torch.zeros(1024)), of_tensor),
        ]
        for buffer, content in kinds:
            with self.subTest(type(buffer)):
                first, second = os.urandom(4096), os.urandom(4096)
                self.bucket.put("in", first)
                self.assertEqual(self.bucket.get_into("in", buffer), 4096)
                self.assertEqual(content(buffer), first)
                self.assertEqual(self.disk.write_at(buffer, 0), 4096)
                self.assertEqual(self.disk.read_at(4096, 0), first)

                self.disk.write_at(second, 0)
                self.assertEqual(self.disk.read_into(buffer, 0), 4096)
                self.bucket.put("out", buffer)
                self.assertEqual((content(buffer), self.bucket.get("out")), (second, second))

    def test_scalars_and_empty_arrays(self):
        for buffer, size in (
            (np.array(7, np.int16), 2),
            (torch.tensor(7), 8),
            (np.zeros((0, 3)), 0),
            (torch.zeros(0), 0),
        ):
            self.assertEqual(self.bucket.put("key", buffer).size, size)
            self.assertEqual(self.bucket.get("key"), (7).to_bytes(8, "little")[:size])

    def test_read_only_memory_is_only_a_source(self):
        frozen = np.zeros(4096, np.uint8)
        frozen.flags.writeable = False
        for buffer in bytes(4096), mmap.mmap(-1, 4096, prot=mmap.PROT_READ), frozen, OnlyDLPack(frozen):
            self.assertEqual(
                (self.bucket.put("key", buffer).size, self.disk.write_at(buffer, 0)), (4096, 4096)
            )
            self.assert_refused(buffer, BufferError, "read-only", as_source=False)

    def test_what_is_not_plain_bytes_is_refused(self):
        square = np.zeros((64, 64))
        for buffer in (
            square.T,
            square[:, :8],
            square[::-1],
            torch.zeros(64, 64).T,
            torch.zeros(1).expand(1024),
        ):
            self.assert_refused(buffer, BufferError, "not contiguous")
        self.assert_refused(np.array([object()] * 512), BufferError, "Python objects")
        self.assert_refused(np.zeros(256, [("when", "M8[s]"), ("what", "O")]), ValueError, "dtype")
        self.assert_refused(torch.ones(1, dtype=torch.cfloat).conj().imag, BufferError, "neg")
        self.assert_refused("text", TypeError, "str has neither")

    def test_a_gpu_buffer_is_refused(self):
        for buffer in CudaTensor(), CudaArray():
            self.assert_refused(buffer, BufferError, "on a GPU")

    def test_a_buffer_is_let_go_after_each_call(self):
        buffer = bytearray(10)
        self.bucket.put("key", buffer)
        buffer.append(0)
        self.bucket.get_many([("key", buffer)])
        buffer.append(0)
        try:
            self.bucket.get_into("missing", buffer)
        except FileNotFoundError:
            buffer.append(0)
        self.assertEqual(len(buffer), 13)

    def test_a_registered_tensor_cannot_be_freed_by_resizing(self):
        tensor = torch.zeros(2048, dtype=torch.bfloat16)
        with self.bucket.register(tensor):
            self.assertRaisesRegex(RuntimeError, "not resizable", tensor.untyped_storage().resize_, 0)

    def test_a_registration_holds_its_buffer_until_it_is_closed(self):
        pool, data = bytearray(8192), os.urandom(4096)
        with self.bucket.register(pool), self.bucket.register(data):
            self.bucket.put("key", data)
            self.bucket.get_into("key", memoryview(pool)[4096:])
            self.assertRaises(BufferError, pool.append, 0)
        pool.append(0)
        self.assertEqual(pool, bytes(4096) + data + b"\0")
