"""A Dask cluster as joblib's backend."""

import warnings
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from importlib.metadata import version

from joblib import parallel_config

from errbar.errors import ErrbarError

TIMEOUT_SECONDS = 10


@contextmanager
def connect_to_cluster(address: str) -> Iterator[None]:
    """Run the block's parallel work on the workers of the scheduler at `address`."""
    try:
        from distributed import Client, KilledWorker
    except ImportError:
        message = 'A scheduler needs Dask: run pip install ".[dask]" in a clone of errbar.'
        raise ErrbarError(message) from None
    try:
        client = Client(address, timeout=TIMEOUT_SECONDS)
    except (OSError, ValueError) as error:
        raise ErrbarError(f"Cannot reach a Dask scheduler at {address}: {error}") from None
    with client:
        try:
            client.wait_for_workers(1, timeout=TIMEOUT_SECONDS)
        except TimeoutError:
            raise ErrbarError(f"The scheduler at {address} has no workers.") from None
        for worker, actual in client.run(version, "errbar", on_error="return").items():
            if actual != version("errbar") and not isinstance(actual, OSError):
                raise ErrbarError(f"The worker {worker} needs errbar {version('errbar')}: {actual}")
        try:
            with parallel_config("dask", client=client), warnings.catch_warnings():
                # Each task carries the table, because scattered data is lost with its worker.
                warnings.filterwarnings("ignore", "Sending large graph")
                yield
        except (KilledWorker, CancelledError) as error:
            raise ErrbarError(f"The cluster at {address} lost a task: {error}") from None
