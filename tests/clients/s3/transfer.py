"""A program that uploads a file and downloads it again, by one of boto3's two transfer managers.

Its arguments are `crt` or `classic`, the size of a part, the file and the copy. The CRT's manager ignores
a client's endpoint and CA, so those come from AWS_ENDPOINT_URL and SSL_CERT_FILE.
"""

import sys

import boto3
from boto3.s3.transfer import TransferConfig, create_transfer_manager
from botocore.compat import HAS_CRT

kind, part_size, source, copy = sys.argv[1:]
config = TransferConfig(preferred_transfer_client=kind, multipart_chunksize=int(part_size))
with create_transfer_manager(boto3.client("s3"), config) as manager:
    # boto3 falls back to the classic one without a word.
    assert (type(manager).__name__ == "CRTTransferManager") == HAS_CRT == (kind == "crt")
    manager.upload(source, "models", kind).result()
    manager.download("models", kind, copy).result()
