"""The S3 service against boto3, awscli and rclone. `tools/test s3` runs this."""

import os

# botocore signs with the CRT wherever that is installed. Only `transfer.py` is to use it.
os.environ["BOTO_DISABLE_CRT"] = "true"
