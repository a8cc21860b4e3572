"""A pool of the workers of a Dask cluster."""

import atexit
from concurrent.futures import CancelledError
from functools import cache

lazy from distributed import Client, KilledWorker
lazy from distributed.client import ClosedClientError

from tramlab import TramlabError

from ..provenance import find_package, hash_tramlab_code
from ..system import describe_hardware
from .jobs import Job, Measurement
from .pool import SubprocessWorker, WorkerClient, WorkerLostError, WorkerPool

_CONNECT_TIMEOUT_S = 15
_FIRST_WORKER_TIMEOUT_S = 60
_POLL_INTERVAL_S = 1


@cache
def _get_local_worker() -> SubprocessWorker:
    worker = SubprocessWorker()
    atexit.register(worker.close)
    return worker


def _run_on_dask_worker(job: Job) -> Measurement:
    return _get_local_worker().run_job(job)


def _describe_dask_worker() -> tuple[str, str]:
    return describe_hardware(), hash_tramlab_code()


class DaskWorker(WorkerClient):
    """The Dask worker at `address`. It executes one job at a time, whatever its thread count."""

    def __init__(self, client: Client, scheduler_address: str, address: str, hardware: str) -> None:
        self._client = client
        self._scheduler_address = scheduler_address
        self._address = address
        self._hardware = hardware

    @property
    def hardware(self) -> str:
        return self._hardware

    def run_job(self, job: Job) -> Measurement:
        try:
            return self._submit_and_wait(job.to_portable())
        except KilledWorker:
            raise WorkerLostError from None
        except ChildProcessError:
            raise
        except (CancelledError, ClosedClientError, OSError) as error:
            raise ConnectionError(
                f"The Dask scheduler at {self._scheduler_address} no longer answers. "
                "Finished runs are kept: run the command again to resume."
            ) from error

    def _submit_and_wait(self, job: Job) -> Measurement:
        future = self._client.submit(_run_on_dask_worker, job, workers=[self._address], pure=False)
        while True:
            try:
                return future.result(timeout=_POLL_INTERVAL_S)
            except TimeoutError:
                if self._address not in self._client.nthreads():
                    future.cancel()
                    raise WorkerLostError from None

    def close(self) -> None:
        self._client.close()


def connect_to_cluster(address: str) -> WorkerPool:
    """Return a pool of the workers that the Dask scheduler at `address` has now."""
    if not find_package("distributed"):
        raise TramlabError("--cluster needs Dask. Install tramlab with its 'cluster' extra.")
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
        client.wait_for_workers(1, timeout=_FIRST_WORKER_TIMEOUT_S)
        descriptions = client.run(_describe_dask_worker)
    except (OSError, ValueError, ImportError) as error:
        raise TramlabError(f"Cannot use the Dask cluster at {address}: {error}") from error
    if {code for _, code in descriptions.values()} != {hash_tramlab_code()}:
        client.close()
        raise TramlabError(
            "A Dask worker has another version of tramlab or its libraries. "
            "Install the same everywhere."
        )
    workers = [
        DaskWorker(client, address, worker_address, hardware)
        for worker_address, (hardware, _) in sorted(descriptions.items())
    ]
    return WorkerPool(workers, is_cluster=True)
