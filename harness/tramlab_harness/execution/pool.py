"""Distributes jobs over workers. It is light, so workers import torch while the caller does.

A worker is a subprocess, not a `ProcessPoolExecutor`'s: that would import the caller's script
again, and would outlive a caller that is killed.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Self
lazy import tempfile

lazy import psutil

lazy from tramlab import TramlabError

from ..system import describe_hardware
from .processes import kill_process_tree
lazy from ..storage.schema import RunStatus
lazy from .child import measure_in_process
lazy from .jobs import CompletedJob, Job, Measurement
lazy from .worker import Worker

MAX_WORKERS = 256  # Each is a process that holds torch.
_WORKER_ENVIRONMENT = frozendict(
    OMP_NUM_THREADS="1",
    MKL_NUM_THREADS="1",
    OPENBLAS_NUM_THREADS="1",
    # pyarrow's allocator would start a thread, and a process with threads cannot fork safely.
    JE_ARROW_MALLOC_CONF="background_thread:false",
)
_MAX_ATTEMPTS = 2  # A worker may die by chance, but hardly twice on one job.
_SHUTDOWN_TIMEOUT_S = 0.2  # For a worker to remove its scratch directory before it is killed.


class WorkerLostError(Exception):
    """A worker is permanently unavailable. Its job has not run."""


class WorkerClient:
    """The pool's handle on one worker, which executes one job at a time."""

    @property
    def hardware(self) -> str:
        """A description of the worker's machine."""
        return describe_hardware()

    def run_job(self, job: Job) -> Measurement:
        """Return the scored measurement of `job`, or raise `WorkerLostError`."""
        raise NotImplementedError

    def close(self) -> None:
        """Stop the worker, and any run on it."""
        raise NotImplementedError


class InProcessWorker(WorkerClient):
    """Executes jobs in this process, for tests: there is no isolation, warm-up or supervisor."""

    def __init__(self) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        run_once = partial(measure_in_process, scratch_directory=Path(self._scratch.name))
        self._worker = Worker(run_once)

    def run_job(self, job: Job) -> Measurement:
        return self._worker.run_job(replace(job, workload=job.workload.get_draw(job.seed)))

    def close(self) -> None:
        self._scratch.cleanup()


@contextlib.contextmanager
def _block_interrupts() -> Iterator[None]:
    """Block SIGINT. A child inherits the mask, so Ctrl-C cannot reach it during its imports."""
    with contextlib.ExitStack() as stack:
        if hasattr(signal, "pthread_sigmask"):
            previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, previous_mask)
        yield


class SubprocessWorker(WorkerClient):
    """A worker process on this machine, which is restarted if it dies."""

    def __init__(self) -> None:
        self._is_closed = False
        self._start_process()

    def _start_process(self) -> None:
        self._is_ready = False
        self._cached_draw: object = None  # The worker keeps the rows of its latest job.
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        with _block_interrupts():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__package__}.worker import main; main()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, **_WORKER_ENVIRONMENT, "PYTHONPATH": search_path},
            )
        assert self._process.stdin
        assert self._process.stdout
        self._requests, self._responses = self._process.stdin, self._process.stdout

    def run_job(self, job: Job) -> Measurement:
        job = job.to_portable()
        for _ in range(_MAX_ATTEMPTS):
            try:
                return self._send_job(job)
            except EOFError, OSError, ValueError, pickle.UnpicklingError:
                if self._is_closed:
                    raise WorkerLostError from None
                if not self._is_ready:
                    message = "A worker process could not start; its message is above."
                    raise ChildProcessError(message) from None
                self._stop_process()
                self._start_process()
        return Measurement(RunStatus.ERROR, "the worker process died twice during this run")

    def _send_job(self, job: Job) -> Measurement:
        """Send `job`, without its rows if the worker has them, and wait for the response."""
        if not self._is_ready:
            pickle.load(self._responses)
            self._is_ready = True
        draw = (job.workload.identity, job.workload.draw)
        if draw == self._cached_draw:
            empty_split = job.workload.split._replace(train=None, val=None, test=None)
            job = replace(job, workload=replace(job.workload, split=empty_split))
        self._cached_draw = draw
        pickle.dump(job, self._requests)
        self._requests.flush()
        return pickle.load(self._responses)

    def _stop_process(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for run_process in psutil.Process(self._process.pid).children():
                kill_process_tree(run_process.pid)
        with contextlib.suppress(OSError):
            self._requests.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_SHUTDOWN_TIMEOUT_S)
        self._process.kill()
        self._process.wait()
        self._responses.close()

    def close(self) -> None:
        self._is_closed = True
        self._stop_process()


class WorkerPool:
    """Schedules blocks of jobs on `workers`, and closes these on exit."""

    def __init__(self, workers: Sequence[WorkerClient], is_cluster: bool = False) -> None:
        self.is_cluster = is_cluster
        self._workers = workers
        self._live_workers = list(workers)
        self._executor = ThreadPoolExecutor(len(workers))  # A thread waits for each worker.

    @classmethod
    def start_local(cls, worker_count: int) -> Self:
        """Start `worker_count` worker processes, without waiting for them."""
        if not (isinstance(worker_count, int) and 1 <= worker_count <= MAX_WORKERS):
            raise TramlabError(f"workers must be from 1 to {MAX_WORKERS}, got {worker_count!r}.")
        return cls([SubprocessWorker() for _ in range(worker_count)])

    @property
    def size(self) -> int:
        """The number of runs that can execute at once."""
        return max(len(self._live_workers), 1)

    @property
    def hardware(self) -> str:
        """A description of the first worker's machine."""
        return self._workers[0].hardware

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for worker in self._workers:
            worker.close()
        self._executor.shutdown(wait=False)

    def run_blocks(
        self, blocks: Sequence[Sequence[Job]], same_hardware: bool = False
    ) -> Iterator[CompletedJob]:
        """Yield each job as it completes. The jobs of a block are compared, so they share a worker.

        With `same_hardware`, only workers on the same hardware as the first are used.
        """
        queue = deque(block for block in blocks if block)
        idle = list(self._live_workers)
        if same_hardware:
            idle = [worker for worker in idle if worker.hardware == idle[0].hardware]
        running: dict[Future[Measurement], tuple[WorkerClient, Sequence[Job], float]] = {}
        while queue or running:
            while queue and idle:
                worker, block, start_time = idle.pop(0), queue.popleft(), perf_counter()
                running[self._executor.submit(worker.run_job, block[0])] = worker, block, start_time
            if not running:
                raise ConnectionError(
                    "Every worker is gone. Finished runs are kept: run the command again to resume."
                )
            future = wait(running, return_when=FIRST_COMPLETED).done.pop()
            worker, block, start_time = running.pop(future)
            if isinstance(future.exception(), WorkerLostError):
                self._live_workers.remove(worker)
                queue.appendleft(block)
                continue
            # The worker stays idle while the run is stored, so storing disturbs no fit there.
            index, wall_s = self._workers.index(worker), perf_counter() - start_time
            yield CompletedJob(block[0], future.result(), index, worker.hardware, wall_s)
            idle.insert(0, worker)
            if block[1:]:
                queue.appendleft(block[1:])
