"""Who is answered, and with what. None of this needs a browser."""

import http.client
import json
import shutil
import socket
from urllib.parse import quote, urlsplit

import numpy as np
import psutil
import pytest
from browser import viewing
from episodes import contents, run

from rl_prep import Windows, Writer, build, fetch, merge, shard
from rl_prep.sets.dataset import open_dataset
from rl_prep.viewing.marks import Marks
from rl_prep.viewing.table import EpisodeTable


@pytest.fixture(scope="module")
def served(store):
    with viewing(store) as (url, process):
        yield url, process


def ask(url, path, method="GET", body=None, **headers):
    """The path goes as it is, without a client's tidying."""
    address = urlsplit(url)
    connection = http.client.HTTPConnection(address.hostname, address.port, timeout=60)
    connection.request(method, path if path.startswith("/") else address.path + path, body, headers)
    answer = connection.getresponse()
    return answer.status, answer.read(), answer.headers


def test_it_listens_on_loopback_alone(served):
    listening = [own for own in psutil.Process(served[1].pid).net_connections() if own.status == "LISTEN"]
    assert [own.laddr.ip for own in listening] == ["127.0.0.1"]


def test_it_needs_its_token_and_its_own_name(served):
    url = served[0]
    token = urlsplit(url).path.strip("/")
    for path in ("/", "/api/about", "/app.js", f"/{token[:-1]}/", f"/{token}0/api/about", "/%C3%A9/", f"//{token}/"):
        status, body, _ = ask(url, path)
        assert status == 403 and token.encode() not in body
    for host, status in (
        ("localhost:9", 200),
        ("127.0.0.1", 200),
        ("example.test", 403),
        ("localhost.example.test", 403),
    ):
        assert ask(url, "api/about", Host=host)[0] == status
    headers = ask(url, "")[2]
    assert "default-src 'self'" in headers["Content-Security-Policy"] and headers["Referrer-Policy"] == "no-referrer"


def test_it_serves_no_file_but_the_pages_own(served, store):
    assert ask(served[0], "app.js")[2]["Content-Type"].startswith("text/javascript")
    for path in (
        "../server.py",
        "%2e%2e/server.py",
        "..%2fserver.py",
        f"{store}/manifest.json"[1:],
        f"%2f{store}/manifest.json",
    ):
        assert ask(served[0], path)[0] == 404
    status, body, _ = ask(served[0], f"api/episodes/0/frames?camera={quote(str(store / 'manifest.json'))}")
    assert status == 400 and b"no camera" in body


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("episodes/99", None, "no episode 99"),
        ("episodes/x", None, "whole number"),
        ("episodes/0/frames?start=-1", None, "whole number"),
        ("episodes/0/values?column=x", None, "no column"),
        ("episodes?where=colour%3E1", None, "names no fact"),
        ("episodes?least-length=many", None, "must be a number"),
        ("episodes/0/mark", '{"spans": [[3, 8]]}', "within the rows 0 to 7"),
        ("episodes/0/mark", "[", "no mark"),
        ("episodes/99/mark", "{}", "no episode 99"),
    ],
)
def test_a_wrong_request_gets_its_cause(path, body, message, served):
    status, answer, _ = ask(served[0], f"api/{path}", "PUT" if body else "GET", body)
    assert status == 400 and message in json.loads(answer)["error"]


def test_a_port_in_use_and_a_wrong_folder_are_errors(store, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in run("view", store, "--port", taken.getsockname()[1], code=1).output
    assert "is not a folder that rl-prep wrote" in run("view", tmp_path, code=1).output


def test_the_table_filters_and_sorts(tmp_path):
    def day(name, lengths):
        episodes = [
            {
                "state": np.arange(steps + 1.0),
                "action": np.ones(steps),
                "reward": np.full(steps, 5 - steps),
                "task": task,
            }
            for steps, task in zip(lengths, ("Open it", "close it", "open up"), strict=True)
        ]
        return fetch(episodes, tmp_path / name)

    both = merge([day("a", (3, 1, 6)), day("b", (2, 7, 4))], tmp_path / "all")
    table = EpisodeTable(open_dataset(build(both, tmp_path / "set", Windows(), val_episodes="1,5")))
    labels = {"findings": {2: ["idle", "nan"], 4: ["nan"]}}
    for query, ids in [
        ({"sort": ["-length"]}, [4, 2, 5, 0, 3, 1]),
        ({"sort": ["return"]}, [4, 2, 1, 5, 0, 3]),
        ({"sort": ["task"], "source": ["b"]}, [3, 4, 5]),
        ({"sort": ["-findings"], "findings": ["any"]}, [2, 4]),
        ({"findings": ["idle"]}, [2]),
        ({"findings": ["none"], "split": ["train"]}, [0, 3]),
        ({"task": ["OPEN"], "least-length": ["4"], "most-return": ["5"]}, [2, 5]),
        ({"where": ["length > 2", "max(state) < 6"], "task": [""]}, [0, 3, 5]),
    ]:
        assert table.ids[table.order(query, labels)].tolist() == ids, query


def test_marks_follow_a_store_into_its_shards_and_through_moves_and_growth(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "home"))

    def record(name, *lengths):
        with Writer(tmp_path / name) as writer:
            for steps in lengths:
                writer.add({"state": np.arange(steps + 1.0), "action": np.ones(steps)})
        return tmp_path / name

    def marks(path):
        return Marks(open_dataset(path), path)

    before = contents(store := record("store", 9, 4))
    assert marks(store).put(0, b'{"spans": [[6, 8], [1, 3], [2, 5], [5, 6]]}').spans == [(1, 5), (5, 6), (6, 8)]
    assert contents(store) == before and not marks(record("other", 8, 4)).read()
    assert list(marks(shutil.move(record("store", 3), tmp_path / "moved")).read()) == [0]
    marks(tmp_path / "moved").put(1, b'{"drop": true}')
    assert list(marks(record("begins alike", 9, 5)).read()) == [0]
    fetched = fetch([{"state": np.arange(4.0), "action": np.ones(3)}], tmp_path / "fetched")
    marks(fetched).put(0, b'{"drop": true}')
    assert marks(shard(fetched, tmp_path / "compact", compact=True)).summary()["exclude"] == "0"
    assert marks(record("fetched", 5)).spans_file() == b"episode,start,stop\n1,0,6\n"
