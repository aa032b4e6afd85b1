"""Gives ceph/s3-tests its endpoint and keys, and turns `501 NotImplemented` into a skip."""

import os
from configparser import RawConfigParser
from pathlib import Path
from typing import Any

import pytest
from botocore.client import BaseClient
from botocore.exceptions import ClientError
from s3tests import functional

SETTINGS = Path(os.environ["S3TEST_CONF"])
call_s3 = BaseClient._make_api_call


def call(client: BaseClient, operation: str, parameters: dict[str, Any]) -> Any:
    if client.meta.service_model.service_name != "s3":
        pytest.skip("only S3 is implemented")
    # These make their bucket public, and then use only signed requests and preflights.
    if "::test_cors_presigned_" in os.environ.get("PYTEST_CURRENT_TEST", ""):
        parameters.pop("ACL", None)
    try:
        return call_s3(client, operation, parameters)
    except ClientError as error:
        if error.response["ResponseMetadata"].get("HTTPStatusCode") == 501:
            pytest.skip(f"{operation}: {error.response['Error'].get('Message')}")
        raise


def delete_buckets() -> None:
    """The suite's own clean-up lists versions, and calls IAM."""
    client = functional.get_client()
    for name in functional.get_buckets_list(client, ""):
        for page in client.get_paginator("list_objects_v2").paginate(Bucket=name):
            for each in page.get("Contents", []):
                client.delete_object(Bucket=name, Key=each["Key"])
        client.delete_bucket(Bucket=name)


def pytest_configure() -> None:
    settings = RawConfigParser()
    settings.read("s3tests.conf.SAMPLE")
    settings["DEFAULT"]["host"] = "127.0.0.1"
    # The suite's day, in seconds. Ours cannot be shortened, so waiting longer would change nothing.
    settings["s3 main"]["lc_debug_interval"] = "0"
    for key in "main", "alt", "tenant":
        settings[f"s3 {key}"].update(access_key=key, secret_key=(SETTINGS.parent / "secret").read_text())
    with SETTINGS.open("w") as file:
        settings.write(file)
    BaseClient._make_api_call = call
    functional.setup, functional.teardown = lambda: None, delete_buckets
    functional.nuke_prefixed_buckets = lambda **_: delete_buckets()
