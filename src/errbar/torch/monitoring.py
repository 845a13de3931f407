"""The observers that `fit` attaches to training: callbacks and a progress bar."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TaskID, TextColumn

from errbar.errors import ErrbarError
from errbar.training.monitor import Callback, Monitor, use_monitor
from errbar.utils.parallel import use_workers
from errbar.utils.validation import validate_integer


def create_monitor(callbacks: Iterable[Callback], early_stopping_epochs: int | None) -> Monitor:
    """Validate these arguments of `fit`, and return their monitor."""
    functions = list(callbacks) if isinstance(callbacks, Iterable) else None
    if functions is None or not all(map(callable, functions)):
        raise ErrbarError(f"callbacks must be a list of functions, not {callbacks!r}.")
    if early_stopping_epochs is not None:
        validate_integer("early_stopping_epochs", early_stopping_epochs)
    return Monitor(functions, early_stopping_epochs=early_stopping_epochs)


@contextmanager
def monitor_training(monitor: Monitor, progress_label: str | None) -> Iterator[None]:
    """Report the runs in the block to `monitor`, and to bars named `progress_label`, if given."""
    # Runs share the module's buffers and the monitor, so they are sequential.
    with ExitStack() as stack, use_workers(1), use_monitor(monitor):
        if progress_label is not None:
            columns = *Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("epochs")
            bars = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
            tasks: dict[int, TaskID] = {}

            def show_progress(run: int, epoch: float, epoch_count: float) -> None:
                if not tasks:
                    stack.enter_context(bars)
                if run not in tasks:
                    tasks[run] = bars.add_task(f"{progress_label}, run {run}")
                bars.update(tasks[run], completed=epoch, total=epoch_count or None)

            monitor.show_progress = show_progress
        yield
