"""The safetensors loader, on files that the reference library wrote, and on damaged ones."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import rocewell
import safetensors.numpy
import safetensors.torch
import torch
from rocewell.safetensors import FormatError, describe, load, load_into

from .case import Case

TYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 bfloat16 complex64"
TYPES += " float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"


def file_of(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(begin, end, shape=None, dtype="U8"):
    return {"dtype": dtype, "shape": [end - begin] if shape is None else shape, "data_offsets": [begin, end]}


def summary(tensors):
    def one(tensor):
        data = tensor.reshape(-1).view(torch.uint8).numpy() if torch.is_tensor(tensor) else tensor
        return str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), data.tobytes()

    return {name: one(tensor) for name, tensor in tensors.items()}


class Loading(Case):
    def test_a_real_model_is_what_the_reference_library_loads(self):
        data = (Path(os.environ["MODEL"]) / "model.safetensors").read_bytes()
        self.bucket.put("model.safetensors", data)
        expected = summary(safetensors.numpy.load(data))
        for framework in "numpy", "torch":
            self.assertTrue(summary(load(self.bucket, "model.safetensors", framework=framework)) == expected)

    def test_every_type_and_odd_shape(self):
        tensors = {name: (torch.rand(3, 5) * 9).to(getattr(torch, name)) for name in TYPES.split()}
        tensors |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3)}
        # Its header takes a second read.
        self.bucket.put("key", safetensors.torch.save(tensors, {"note": "x" * 100_000}))
        for framework in "numpy", "torch":
            loaded = load(self.bucket, "key", framework=framework)
            self.assertEqual(summary(loaded), summary(tensors))
            loaded["float32"] += 1
        with mock.patch.dict(sys.modules, ml_dtypes=None):
            self.assertRaisesRegex(
                TypeError, "install ml_dtypes", load, self.bucket, "key", names=["bfloat16"]
            )

    def test_a_choice_from_shards_reads_only_its_own_bytes(self):
        tensors = {name: torch.rand(1000, 100) for name in "abcd"}
        files = {"a": "1.safetensors", "b": "1.safetensors", "c": "1.safetensors", "d": "2.safetensors"}
        for file in set(files.values()):
            shard = {name: tensor for name, tensor in tensors.items() if files[name] == file}
            self.bucket.put(f"m/{file}", safetensors.torch.save(shard))
        self.bucket.put("m/index.json", json.dumps({"metadata": {}, "weight_map": files}).encode())
        self.assertEqual(summary(load(self.bucket, "m/index.json")), summary(tensors))
        self.bucket.delete("m/2.safetensors")
        with mock.patch.object(self.bucket, "get_many", wraps=self.bucket.get_many) as get_many:
            chosen = load(self.bucket, "m/index.json", names=["c", "a"])
        self.assertEqual(summary(chosen), summary({name: tensors[name] for name in "ca"}))
        self.assertEqual([len(get[1]) for get in get_many.call_args.args[0]], [400_000] * 2)
        self.assertRaisesRegex(KeyError, "no tensor 'e'", load, self.bucket, "m/index.json", names=["e"])
        self.assertRaises(FileNotFoundError, load, self.bucket, "m/index.json")

    def test_a_module_is_filled_in_place_if_all_of_it_fits(self):
        source, target = (torch.nn.Linear(64, 32, dtype=torch.bfloat16) for _ in range(2))
        self.bucket.put("key", safetensors.torch.save(source.state_dict()))
        before = summary(target.state_dict())
        for wrong in target.weight.half(), target.weight.reshape(64, 32):
            tensors = {"bias": target.bias, "weight": wrong}
            self.assertRaisesRegex(ValueError, "'weight' is", load_into, self.bucket, "key", tensors)
        self.assertEqual(summary(target.state_dict()), before)
        load_into(self.bucket, "key", target.state_dict())
        self.assertEqual(summary(target.state_dict()), summary(source.state_dict()))

    def test_a_file_that_is_replaced_after_its_header_was_read_is_refused(self):
        self.bucket.put("key", file_of({"a": entry(0, 4)}, b"old!"))
        get_many = self.bucket.get_many

        def replace_first(gets):
            self.bucket.put("key", file_of({"b": entry(0, 4)}, b"new!"))
            return get_many(gets)

        with mock.patch.object(self.bucket, "get_many", replace_first):
            self.assertRaises(rocewell.ObjectChangedError, load, self.bucket, "key")

    def test_damage_is_named(self):
        for data, cause in [
            (b"", "0 bytes"),
            (b"version https://git-lfs", "would have a header of"),
            (file_of(b"{\xff}"), "JSON is wrong"),
            (file_of(b"[" * 100_000), "JSON is wrong"),
            (file_of(b'{"a": 1, "a": 2}'), "twice"),
            (file_of([]), "not an object"),
            (file_of({"a": None}), "'a' lacks"),
            (file_of({"a": entry(0, 4, [-2, -2])}, bytes(4)), "'a' lacks"),
            (file_of({"a": entry(0, 4, [4.0])}, bytes(4)), "'a' lacks"),
            (file_of({"a": entry(0, 4, dtype="F32")}, bytes(4)), "4 bytes for F32"),
            (file_of({"a": entry(0, 4), "b": entry(3, 5)}, bytes(5)), "'b' overlaps"),
            (file_of({"a": entry(0, 1 << 50)}, bytes(4)), "tensors end at"),
            (file_of({"a": entry(0, 4)}, bytes(5)), "tensors end at"),
        ]:
            self.bucket.put("key", data)
            self.assertRaisesRegex(FormatError, f"^key .*{cause}", load, self.bucket, "key")
        self.bucket.put("key", file_of({"a": entry(0, 1, [2], "F4"), "b": entry(1, 2)}, b"ab"))
        self.assertEqual(describe(self.bucket, "key")["a"][:2], ("F4", (2,)))
        self.assertRaisesRegex(TypeError, "F4", load, self.bucket, "key")
        self.assertEqual(load(self.bucket, "key", names=["b"])["b"].tobytes(), b"b")
        for index, cause in ({}, "no weight_map"), ({"weight_map": {"c": "key"}}, "does not have it"):
            self.bucket.put("index.json", json.dumps(index).encode())
            self.assertRaisesRegex(FormatError, cause, load, self.bucket, "index.json")
