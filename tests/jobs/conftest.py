import uuid

import fsspec
import pytest

from tests.jobs.support import s3_server


@pytest.fixture(scope="session")
def s3():
    with s3_server() as options:
        yield options


@pytest.fixture
def bucket(s3, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", s3)
    name = f"bucket-{uuid.uuid4().hex}"
    fsspec.filesystem("s3").mkdir(name)
    return f"s3://{name}"


@pytest.fixture(params=["local", "memory", pytest.param("s3", marks=pytest.mark.slow)])
def root(request, tmp_path):
    """An empty place on each kind of store."""
    if request.param == "s3":
        return request.getfixturevalue("bucket")
    return str(tmp_path) if request.param == "local" else f"memory://{uuid.uuid4().hex}"
