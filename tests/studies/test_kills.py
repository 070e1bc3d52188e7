"""The large job under torchrun, killed twenty times on a disk and twenty times on S3."""

import fsspec
import pytest

from tests.jobs.kills import check_kills, under_torchrun
from tests.jobs.support import s3_server

pytestmark = pytest.mark.study


def test_twenty_kills_on_a_disk(tmp_path_factory):
    check_kills(under_torchrun, str(tmp_path_factory.mktemp("root")), tmp_path_factory.mktemp("logs"), 20, {})


def test_twenty_kills_on_s3(tmp_path, monkeypatch):
    with s3_server() as options:
        monkeypatch.setitem(fsspec.config.conf, "s3", options)
        fsspec.filesystem("s3").mkdir("jobs")
        check_kills(under_torchrun, "s3://jobs", tmp_path, 20, options)
