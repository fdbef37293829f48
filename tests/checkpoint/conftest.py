import pytest

from tests.checkpoint import s3


@pytest.fixture(scope="package")
def s3_requests():
    with s3.serving() as requests:
        yield requests


@pytest.fixture
def s3_folder(s3_requests, tmp_path):
    return f"{s3.BUCKET}/{tmp_path.name}"
