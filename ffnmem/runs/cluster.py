"""Chunks on dask.distributed. Workers send their results back, so they need no shared disk."""

import atexit
import logging
import os
import pickle
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from threading import Thread
from typing import Any

import cloudpickle
import dask
from distributed import CancelledError, Client, KilledWorker, LocalCluster, wait

from ffnmem.facts.corpus import read_corpus
from ffnmem.runs import worker
from ffnmem.runs.chunks import Chunk
from ffnmem.runs.job import Job, Outcome, is_file

LOOPBACK = "127.0.0.1"
# Options such as `controls` are large by dask's standards, but small beside seconds of work.
_SETTINGS = {"distributed.admin.large-graph-warning-threshold": "1TB"}

log = logging.getLogger(__name__)


class Cluster:
    """A connection to `scheduler`, or `workers` local processes, opened when the first chunk needs it."""

    def __init__(self, workers: int | None, scheduler: str | None) -> None:
        self._workers, self._scheduler = workers, scheduler
        self._client: Any = None
        self._processes: list[subprocess.Popen[bytes]] = []
        self._shipped: set[str] = set()
        self._open = ExitStack()
        self.width = workers or 1
        # The collector may run on dask's event loop, which closing has to wait for.
        weakref.finalize(self, Thread(target=self._open.close, daemon=False).start).atexit = False

    def compute(self, job: Job, model: Any, chunks: Iterator[Chunk]) -> Iterator[tuple[Chunk, Outcome]]:
        waiting = list(islice(chunks, 1))
        if not waiting:
            return
        order = worker.Order.of(
            model, _pickled(job), on_cpu=bool(self._workers) and model.device.type == "cpu"
        )
        client = self._connect(model)
        running: dict[Any, tuple[Chunk, bool]] = {}
        try:
            while True:
                self.width = self._workers or max(len(client.nthreads()), 1)
                waiting += islice(chunks, max(self.width - len(running) - len(waiting), 0))
                with dask.config.set(_SETTINGS):
                    for chunk in waiting:
                        future = client.submit(
                            worker.compute, order, cloudpickle.dumps(chunk.piece), pure=False
                        )
                        running[future] = chunk, order.fingerprint in self._shipped
                waiting = []
                if not running:
                    return
                for future in self._finished(running):
                    chunk, shipped = running.pop(future)
                    try:
                        yield chunk, future.result()
                    except worker.ModelMissing:
                        if shipped:
                            raise
                        self._ship(model, order.fingerprint)
                        waiting.append(chunk)
                    except KilledWorker as error:
                        raise ValueError(
                            "One chunk killed several workers in turn, most likely for lack of memory. "
                            "Finished chunks are kept; use fewer workers or a lower memory= in load_model."
                        ) from error
        finally:
            if running and client.status == "running":
                client.cancel(list(running))

    def close(self) -> None:
        self._open.close()
        self._client, self._processes, self._shipped = None, [], set()

    def _finished(self, futures: Any) -> Any:
        """The futures that end within a second. Looking that often notices new workers and dead ones."""
        try:
            with self._client.as_current():
                done = wait(list(futures), timeout=1, return_when="FIRST_COMPLETED").done
        except (TimeoutError, CancelledError):
            done = ()
        stopped = self._processes and all(process.poll() is not None for process in self._processes)
        if (stopped and not done) or any(future.cancelled() for future in futures):
            self.close()
            raise ValueError("The cluster has stopped. Finished chunks are kept; run again to resume.")
        return done

    def _connect(self, model: Any) -> Any:
        if self._client is None:
            address = self._scheduler or self._start(on_gpu=model.device.type == "cuda")
            try:
                self._client = self._open.enter_context(closing(Client(address, set_as_default=False)))
            except OSError as error:
                raise ValueError(f"Can't reach a dask scheduler at {address}.") from error
            # Registered last, so that at exit it runs before dask's own clean-up.
            atexit.register(self._open.close)
            if self._scheduler and not self._client.nthreads():
                log.warning("Waiting for a worker to join the scheduler at %s.", address)
        return self._client

    def _start(self, *, on_gpu: bool) -> str:
        """Start workers as programs: multiprocessing would run the user's script again in each."""
        assert self._workers
        scratch = self._open.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        cluster = LocalCluster(
            n_workers=0,
            host=LOOPBACK,
            dashboard_address=None,
            silence_logs=logging.CRITICAL,
            scheduler_kwargs={"dashboard_address": f"{LOOPBACK}:0"},
        )
        self._open.enter_context(cluster)
        command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address]
        command += ["--host", LOOPBACK, "--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"]
        command += ["--nthreads", "1", "--memory-limit", "0", "--death-timeout", "300"]
        command += ["--local-directory", scratch]
        for environment in worker_environments(self._workers, on_gpu=on_gpu):
            process = subprocess.Popen(command, env=os.environ | environment, stderr=subprocess.DEVNULL)
            self._processes.append(process)
        self._open.callback(_stop, self._processes)
        return cluster.scheduler_address

    def _ship(self, model: Any, fingerprint: str) -> None:
        """Send the weights to every worker, including those that join later."""
        if fingerprint in self._shipped:
            return
        with tempfile.TemporaryDirectory() as folder:
            model.export(folder)
            files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        plugin = worker.Checkpoint(fingerprint, files)
        self._client.register_plugin(plugin)
        self._open.callback(_unregister, self._client, plugin.name)
        self._shipped.add(fingerprint)


def worker_environments(workers: int, *, on_gpu: bool) -> list[dict[str, str]]:
    """Share out torch's threads, and give each worker one GPU, in turn."""
    import torch

    threads = max(torch.get_num_threads() // workers, 1)
    shared = {"FFNMEM_THREADS": str(threads), "PYTHONPATH": os.pathsep.join(sys.path)}
    # Dask's own setting hands freed memory back to the system at once, which slows tensor work.
    shared["MALLOC_TRIM_THRESHOLD_"] = str(2**30)
    if not on_gpu:
        return [shared] * workers
    every = ",".join(map(str, range(torch.cuda.device_count())))
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", every).split(",")
    return [shared | {"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)]} for index in range(workers)]


def _stop(processes: list[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        process.terminate()
    for process in processes:
        process.wait()


def _unregister(client: Any, name: str) -> None:
    if client.status == "running":
        client.unregister_worker_plugin(name)


def _pickled(job: Job) -> bytes:
    """The job without what only this machine has: its whole input, a corpus file, the user's own module."""
    arguments = job.arguments | {job.over: None}
    if is_file(arguments.get("corpus")):
        arguments["corpus"] = list(read_corpus(arguments["corpus"]))
    module = sys.modules.get(job.verb.__module__)
    with ExitStack() as stack:
        if module and module.__name__.partition(".")[0] != "ffnmem":
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return cloudpickle.dumps(replace(job, arguments=arguments))
        except (TypeError, pickle.PicklingError) as error:
            raise ValueError(
                "An argument, such as a second model, can't be sent to workers. "
                "Compute this table in a Run without workers= or scheduler=."
            ) from error
