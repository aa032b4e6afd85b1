"""The loads of the `clients` rows. It runs in the Python that has the package, and prints a sample.

Its arguments: a bucket's URL, the seconds to run for, a load, and what that needs.
"""

import io
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import numpy
import rocewell
import rocewell.safetensors
import safetensors.numpy

MODEL_KEY = "model.safetensors"


def timings(work: Callable[[], object], seconds: float) -> list[float]:
    """Freeing a result is not timed."""
    times, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        result = work()
        times.append(time.perf_counter() - start)
        del result
    return times


def get_into(url: str, seconds: float, size: int, count: int) -> dict[str, float]:
    """Reads the objects of `rocewell bench`, at random as it does."""
    bucket, buffer = rocewell.Bucket(url, require_rdma=True), numpy.ones(size, numpy.uint8)
    gets, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        if bucket.get_into(f"rocewell-bench/{size}/{random.randrange(count)}", buffer) != size:
            sys.exit("an object is short")
        gets += 1
    bucket.close()
    return {"bytes_per_second": gets * size / elapsed}


def by_boto3(client: Any, bucket: str, way: str) -> Any:
    if way == "get_object":
        return safetensors.numpy.load(client.get_object(Bucket=bucket, Key=MODEL_KEY)["Body"].read())
    if way == "download_fileobj":
        client.download_fileobj(bucket, MODEL_KEY, memory := io.BytesIO())
        return safetensors.numpy.load(memory.getvalue())
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        client.download_file(bucket, MODEL_KEY, f"{directory}/model")
        return safetensors.numpy.load_file(f"{directory}/model")


def load_model(url: str, seconds: float, way: str, original: str) -> dict[str, float]:
    load: Callable[[], Any]
    if way == "rocewell":
        load = partial(rocewell.safetensors.load, rocewell.Bucket(url, require_rdma=True), MODEL_KEY)
    else:
        import boto3
        from botocore.config import Config

        # It checks no checksum, as ours does not.
        config, parts = Config(proxies={}, response_checksum_validation="when_required"), urlsplit(url)
        client = boto3.client("s3", "us-east-1", endpoint_url=f"http://{parts.netloc}", config=config)
        load = partial(by_boto3, client, parts.path.strip("/"), way)
    # This also makes the connections.
    numpy.testing.assert_equal(load(), safetensors.numpy.load_file(original))
    return {"seconds": statistics.median(timings(load, seconds))}


def main(url: str, seconds: str, load: str, first: str, second: str) -> dict[str, float]:
    if load == "get_into":
        return get_into(url, float(seconds), int(first), int(second))
    return load_model(url, float(seconds), first, second)


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
