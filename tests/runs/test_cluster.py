import os
import signal

import psutil
import pytest
import torch
from pandas.testing import assert_frame_equal

import ffnmem
from ffnmem.runs.cluster import worker_environments


@ffnmem.splits()
def score_or_die(model, facts, *, fatal, marker):
    """The first worker to meet the fatal fact is killed."""
    if fatal in facts and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return ffnmem.score(model, facts).assign(worker=os.getpid(), copy=id(model))


def test_workers_get_changed_weights_and_survive_a_loss(tiny_folder, tmp_path):
    model = ffnmem.load_model(tiny_folder("gpt2"), device="cpu")
    model.values(1)[:20] = 0
    facts = ffnmem.load_facts("bundled", limit=40)
    me = psutil.Process()
    others = set(me.children(recursive=True))
    with ffnmem.Run(tmp_path / "run", workers=2) as run:
        table = run.table("t", score_or_die, model, facts, fatal=facts[20], marker=tmp_path / "killed")
        started = set(me.children(recursive=True)) - others
        sockets = [socket for process in (me, *started) for socket in process.net_connections()]
    assert (tmp_path / "killed").exists()
    assert_frame_equal(table.drop(columns=["worker", "copy"]), ffnmem.score(model, facts), atol=1e-5)
    assert os.getpid() not in set(table["worker"])
    assert set(table.groupby("worker")["copy"].nunique()) == {1}
    assert {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert not set(me.children(recursive=True)) - others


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
