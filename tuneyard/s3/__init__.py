"""Files and folders on S3, or on a server that speaks its protocol."""

from tuneyard.s3.connection import S3Error
from tuneyard.s3.path import Place, S3Path, is_s3, place
from tuneyard.s3.transfer import download, local_copy, local_folder, upload, upload_file

__all__ = [
    "Place",
    "S3Error",
    "S3Path",
    "download",
    "is_s3",
    "local_copy",
    "local_folder",
    "place",
    "upload",
    "upload_file",
]
