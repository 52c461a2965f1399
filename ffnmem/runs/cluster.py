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
from distributed import CancelledError, Client, KilledWorker, LocalCluster, Security, wait

from ffnmem.model.scope import scoped
from ffnmem.runs import parcels, worker
from ffnmem.runs.chunks import Chunk
from ffnmem.runs.installation import own_code_by_value
from ffnmem.runs.job import Job, Outcome
from ffnmem.runs.keys import digest
from ffnmem.runs.paths import named_path

LOOPBACK = "127.0.0.1"
# Options such as `controls` are large by dask's standards, but small beside seconds of work.
_SETTINGS = {"distributed.admin.large-graph-warning-threshold": "1TB"}

log = logging.getLogger(__name__)


class Cluster:
    """A connection to `scheduler`, or `workers` local processes, opened when the first chunk needs it."""

    def __init__(self, workers: int | None, scheduler: str | None, security: Any) -> None:
        if security is not None and not isinstance(security, Security):
            raise ValueError(f"security must be a distributed.Security, not a {type(security).__name__}.")
        self._workers, self._scheduler = workers, scheduler
        self._security: Any = Security.temporary() if workers else security
        self._client: Any = None
        self._processes: list[subprocess.Popen[bytes]] = []
        self._sent: dict[str, parcels.Parcel] = {}
        self._open = ExitStack()
        self.width = workers or 1
        # The collector may run on dask's event loop, which closing has to wait for.
        weakref.finalize(self, Thread(target=self._open.close, daemon=False).start).atexit = False

    def compute(self, job: Job, model: Any, chunks: Iterator[Chunk]) -> Iterator[tuple[Chunk, Outcome]]:
        waiting = list(islice(chunks, 1))
        if not waiting:
            return
        arguments = self._forwarded(job.arguments | {job.over: None}, model)
        order = worker.Order.of(model, _pickled(replace(job, arguments=arguments)), local=bool(self._workers))
        client = self._connect(model)
        running: dict[Any, tuple[Chunk, bool]] = {}
        try:
            while True:
                self.width = self._workers or max(len(client.nthreads()), 1)
                waiting += islice(chunks, max(self.width - len(running) - len(waiting), 0))
                order = replace(order, weights=self._sent.get(order.fingerprint))
                for chunk in waiting:
                    piece = chunk.piece if job.splitting.stream else self._forwarded(chunk.piece, model)
                    with dask.config.set(_SETTINGS):
                        future = client.submit(worker.compute, order, _pickled(piece), pure=False)
                    running[future] = chunk, order.weights is not None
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
                        if order.fingerprint not in self._sent:
                            with tempfile.TemporaryDirectory() as folder, scoped(in_force={model.bridge: ()}):
                                self._send(order.fingerprint, model.export(folder))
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
        self._client, self._processes, self._sent = None, [], {}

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
                client = Client(address, security=self._security, set_as_default=False)
            except (OSError, TypeError, RuntimeError) as error:  # the last two when only one side has TLS
                raise ValueError(f"Can't reach a dask scheduler at {address}: {error}") from error
            self._client = self._open.enter_context(closing(client))
            # Registered last, so that at exit it runs before dask's own clean-up.
            atexit.register(self._open.close)
            if self._scheduler and not self._client.nthreads():
                log.warning("Waiting for a worker to join the scheduler at %s.", address)
        return self._client

    def _start(self, *, on_gpu: bool) -> str:
        """Start workers as programs: multiprocessing would run the user's script again in each."""
        assert self._workers
        scratch = self._open.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        # Dask's HTTP pages ask for no certificate, so the scheduler and the workers serve none.
        with dask.config.set({"distributed.scheduler.http.routes": []}):
            cluster = LocalCluster(
                n_workers=0,
                host=LOOPBACK,
                security=self._security,
                dashboard_address=None,
                silence_logs=logging.CRITICAL,
                scheduler_kwargs={"dashboard_address": f"{LOOPBACK}:0", "dashboard": False},
            )
        self._open.enter_context(cluster)
        command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address]
        command += ["--host", LOOPBACK, "--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"]
        command += ["--nthreads", "1", "--memory-limit", "0", "--death-timeout", "300"]
        command += ["--local-directory", scratch]
        for field in ("ca_file", "cert", "key"):
            path = Path(scratch, f"{field}.pem")  # Only the user can enter a temporary folder.
            path.write_text(self._security.get_tls_config_for_role("worker")[field])
            command += [f"--tls-{field.replace('_', '-')}", str(path)]
        for environment in worker_environments(self._workers, on_gpu=on_gpu):
            process = subprocess.Popen(command, env=os.environ | environment, stderr=subprocess.DEVNULL)
            self._processes.append(process)
        self._open.callback(_stop, self._processes)
        return cluster.scheduler_address

    def _forwarded(self, value: Any, model: Any) -> Any:
        """A value with the files that it names sent ahead. Local workers read the files themselves."""
        if self._workers:
            return value
        if type(value) is dict:
            return {name: self._forwarded(member, model) for name, member in value.items()}
        if type(value) in (list, tuple):
            return type(value)(self._forwarded(member, model) for member in value)
        if (path := named_path(value)) is None:
            return value
        if (key := digest(path)) not in self._sent:
            self._connect(model)
            self._send(key, path)
        return parcels.Forwarded(self._sent[key], as_text=isinstance(value, str))

    def _send(self, key: str, path: Path) -> None:
        self._sent[key] = parcels.send(self._client, path)
        self._open.callback(parcels.discard, self._client, self._sent[key])


def worker_environments(workers: int, *, on_gpu: bool) -> list[dict[str, str]]:
    """Share out torch's threads, and give each worker one GPU, in turn."""
    import torch

    threads = max(torch.get_num_threads() // workers, 1)
    shared = {"FFNMEM_THREADS": str(threads), "PYTHONPATH": os.pathsep.join(sys.path)}
    # Dask's own setting hands freed memory back to the system at once, which slows tensor work.
    shared["MALLOC_TRIM_THRESHOLD_"] = str(2**30)
    shared["DASK_DISTRIBUTED__WORKER__HTTP__ROUTES"] = "[]"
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


def _pickled(value: object) -> bytes:
    try:
        with own_code_by_value():
            return cloudpickle.dumps(value)
    except (TypeError, pickle.PicklingError) as error:
        raise ValueError(
            f"The verb or an argument, such as a second model, can't be sent to workers ({error}). "
            "Compute this table in a Run without workers= or scheduler=."
        ) from error
