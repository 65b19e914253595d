"""Tests talk only to loopback, with every library's telemetry off. This runs before any of them is imported."""

import os
import socket
import tempfile
from datetime import timedelta

from bucket_server import BucketServer
from hub_server import HubServer

_home = tempfile.TemporaryDirectory(prefix="rl-prep-tests-")
_server, _buckets = HubServer(), BucketServer()
for _name in [
    name
    for name in os.environ
    if name.startswith(("HF_", "HUGGING_FACE_", "RAY_", "AWS_", "GOOGLE_", "AZURE_")) or name.lower().endswith("_proxy")
]:
    del os.environ[_name]
os.environ.update(
    _buckets.settings(_home.name),
    RL_PREP_CACHE=f"{_home.name}/rl-prep",
    XDG_DATA_HOME=_home.name,
    HF_ENDPOINT=_server.url,
    HF_HOME=_home.name,
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_XET_TELEMETRY_ENABLED="0",
    HF_XET_CLIENT_RETRY_MAX_ATTEMPTS="1",
    HF_XET_CLIENT_RETRY_BASE_DELAY="1ms",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    HF_DATASETS_DISABLE_PROGRESS_BARS="1",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL=_server.url,  # a cluster reports even that its statistics are off
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # makes 127.0.0.1 each node's address
    GLOO_SOCKET_IFNAME=next(name for _, name in socket.if_nameindex() if name.startswith("lo")),
    OMP_NUM_THREADS="1",
)

import logging  # noqa: E402

import pytest  # noqa: E402
from episodes import EXAMPLES, make_episodes  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402
from writers import write_npz  # noqa: E402

import rl_prep  # noqa: E402

settings.register_profile(
    "quick", derandomize=True, max_examples=30, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The loopback Hub, empty, with an empty cache and no waiting between retries."""
    from huggingface_hub import constants

    _server.reset()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setenv("RL_PREP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("time.sleep", _server.waits.append)
    yield _server
    _server.reset()


@pytest.fixture
def buckets(tmp_path, monkeypatch):
    """The loopback server for s3://, gs://, az:// and its own http://, with the empty bucket `lab`, and short waits."""
    monkeypatch.setenv("RL_PREP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("rl_prep.remote.bucket.FIRST_WAIT", timedelta(milliseconds=1))
    monkeypatch.setenv("AWS_TEST", str(tmp_path))  # other settings, so a fresh client
    _buckets.reset()
    yield _buckets
    _buckets.reset()


@pytest.fixture
def said(caplog):
    """The notes and warnings so far."""
    caplog.set_level(logging.INFO, "rl_prep")
    return lambda: caplog.text


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """The standard episodes, with their last states."""
    folder = tmp_path_factory.mktemp("standard")
    return rl_prep.fetch(write_npz(folder / "source", make_episodes()), folder / "store")


@pytest.fixture(scope="session")
def worked(tmp_path_factory):
    """The episodes of the manual's worked examples. The first succeeds, and has the values 0, 1, 3, 6."""
    first = {"state": [10.0, 11, 12, 13], "action": [1, 2, 3], "reward": [0.0, 5, 1], "terminated": True}
    second = {"state": [20.0, 21, 22], "action": [4, 5], "reward": [0.0, 0], "terminated": False}
    first |= {"value": [0.0, 1, 3, 6], "success": [0, 0, 0, 1]}
    second |= {"value": [2.0, 2, 1], "success": [0, 0, 0]}
    return rl_prep.fetch([first, second], tmp_path_factory.mktemp("worked") / "store")


@pytest.fixture(scope="session")
def doom(tmp_path_factory):
    return rl_prep.fetch(EXAMPLES / "doom", tmp_path_factory.mktemp("doom") / "store")


@pytest.fixture(scope="session")
def crafter(tmp_path_factory):
    return rl_prep.fetch(EXAMPLES / "crafter", tmp_path_factory.mktemp("crafter") / "store")
