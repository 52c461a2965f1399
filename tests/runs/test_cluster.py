import os
import signal
import socket
import ssl
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import pandas as pd
import psutil
import pytest
import torch
from distributed import LocalCluster
from pandas.testing import assert_frame_equal

import ffnmem
from ffnmem.runs import parcels, worker
from ffnmem.runs.cluster import worker_environments


@ffnmem.splits()
def score_or_die(model, facts, *, fatal, marker):
    """The first worker to meet the fatal fact is killed."""
    if fatal in facts and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return ffnmem.score(model, facts).assign(worker=os.getpid(), copy=id(model))


def admits_strangers(address):
    """Whether one of the test's own dask servers talks to a client that has no certificate."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    url = urlsplit(address)
    assert (url.scheme, url.hostname) == ("tls", "127.0.0.1")
    with socket.create_connection((url.hostname, url.port), timeout=30) as plain:
        try:
            with context.wrap_socket(plain) as secured:
                return bool(secured.recv(1))
        except (ssl.SSLError, ConnectionError):
            return False


def test_workers_get_changed_weights_and_survive_a_loss(tiny_folder, tmp_path):
    model = ffnmem.load_model(tiny_folder("gpt2"), device="cpu")
    model.values(1)[:20] = 0
    facts = ffnmem.load_facts("bundled", limit=40)
    me = psutil.Process()
    others = set(me.children(recursive=True))
    with ffnmem.Run(tmp_path / "run", workers=2) as run:
        table = run.table("t", score_or_die, model, facts, fatal=facts[20], marker=tmp_path / "killed")
        with ffnmem.applied(model, ffnmem.Scale([(0, 1), (2, 5)], 9)):
            assert_frame_equal(
                run.table("u", ffnmem.score, model, facts[:2]), ffnmem.score(model, facts[:2]), atol=1e-5
            )
        with (
            model.bridge.hooks([("blocks.0.hook_out", lambda x, hook: -x)]),
            pytest.raises(ValueError, match="own hooks"),
        ):
            run.table("u", ffnmem.score, model, facts[:2])
        started = set(me.children(recursive=True)) - others
        sockets = [found for process in (me, *started) for found in process.net_connections()]
        client = run._executor._client
        addresses = [client.scheduler.address, *client.nthreads()]
        assert not any(map(admits_strangers, addresses))
    assert (tmp_path / "killed").exists()
    assert_frame_equal(table.drop(columns=["worker", "copy"]), ffnmem.score(model, facts), atol=1e-5)
    assert os.getpid() not in set(table["worker"])
    assert set(table.groupby("worker")["copy"].nunique()) == {1}
    assert {found.laddr.ip for found in sockets if found.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert not set(me.children(recursive=True)) - others


def read_files(model, facts, *, held_out, more):
    paths = [Path(held_out), more[0] / "inner/b.txt"]
    found = {"text": [path.read_text() for path in paths], "path": list(map(str, paths))}
    return pd.DataFrame(found).assign(
        prob=ffnmem.score(model, facts)["prob"][0], kind=type(held_out).__name__
    )


def test_a_secured_scheduler_is_sent_weights_and_files_in_pieces(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(parcels, "PIECE_BYTES", 100_000)
    monkeypatch.setattr(worker, "_models", {})
    model, fact = ffnmem.load_model(tiny_folder("gpt2"), device="cpu"), ffnmem.Fact("It is", "Paris")
    model.values(1)[:20] = 0
    (tmp_path / "data/inner").mkdir(parents=True)
    (tmp_path / "data/inner/b.txt").write_text("")
    (tmp_path / "a.txt").write_text("long " * 50_000)
    files = {"held_out": str(tmp_path / "a.txt"), "more": [tmp_path / "data"]}
    loopback = {"host": "127.0.0.1", "protocol": "tls://", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, processes=False, security=True, **loopback) as cluster:
        with pytest.raises(ValueError, match="Can't reach"):
            ffnmem.Run(tmp_path / "run", scheduler=cluster.scheduler_address).table(
                "t", ffnmem.score, model, fact
            )
        with ffnmem.Run(
            tmp_path / "run", scheduler=cluster.scheduler_address, security=cluster.security
        ) as run:
            table = run.table("t", read_files, model, fact, **files)
        assert not cluster.scheduler.extensions["publish"].datasets
        assert not any(Path(path).exists() for path in table["path"])
    assert_frame_equal(table.drop(columns="path"), read_files(model, fact, **files).drop(columns="path"))


@pytest.mark.parametrize("name", ["ffnmem", "python", "torch", "transformers"])
def test_a_worker_with_other_software_refuses(tiny, name):
    order = worker.Order.of(tiny("gpt2"), b"", local=False)
    with pytest.raises(ValueError, match=f"A worker has {name} .*, not 0.1"):
        worker.compute(replace(order, software=order.software | {name: "0.1"}), b"")


@pytest.mark.parametrize(
    ("fault", "missing"),
    [
        (lambda: bytearray(2**60), False),
        (lambda: torch.empty(2**58), False),
        (lambda: Path("no such weights").read_bytes(), True),
    ],
)
def test_a_worker_that_lacks_memory_is_not_sent_the_weights(tiny, monkeypatch, fault, missing):
    order = worker.Order.of(tiny("gpt2"), b"", local=False)
    monkeypatch.setattr("ffnmem.model.loading._boot", lambda *_: fault())
    with pytest.raises(ValueError, match="can't load" if missing else "ran out of memory") as raised:
        worker.compute(order, b"")
    assert isinstance(raised.value, worker.ModelMissing) == missing


def test_an_argument_that_cant_travel_is_refused_before_workers_start(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("ffnmem.runs.cluster.Cluster._connect", None)
    model, fact = tiny("gpt2"), ffnmem.Fact("Peru's capital is", "Lima")
    with ffnmem.Run(tmp_path, workers=1) as run, pytest.raises(ValueError, match="second model"):
        run.table("t", ffnmem.graft, model, fact, model)


@pytest.mark.parametrize(("visible", "expected"), [(None, ["0", "1", "0"]), ("5,7", ["5", "7", "5"])])
def test_each_worker_gets_one_gpu(monkeypatch, visible, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [found["CUDA_VISIBLE_DEVICES"] for found in worker_environments(3, on_gpu=True)] == expected
