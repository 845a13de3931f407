"""The `errbar` command. Its modules import numerical libraries only inside their functions."""

import atexit
import gc
import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack

import errbar
from errbar.cli.messages import convert_option_names

EXIT_FAILURE, EXIT_USAGE, EXIT_INTERRUPTED, EXIT_BROKEN_PIPE = 1, 2, 130, 141


def main(arguments: Sequence[str] | None = None) -> int:
    """Run `arguments` (default: `sys.argv`) and return the exit status. An error is one line."""
    if arguments is None:
        arguments = sys.argv[1:]
        # Garbage collection during imports and at exit takes a fifth of a short run.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    try:
        with ExitStack() as stack:
            _install_handlers(stack)
            return _run_command(list(arguments))
    except errbar.ErrbarError as error:
        return _report_error(convert_option_names(str(error)))
    except BrokenPipeError:  # As in `errbar predict ... | head`: the reader has exited.
        _discard_stdout()
        return EXIT_BROKEN_PIPE
    except OSError as error:
        if error.filename is None:
            _discard_stdout()
        prefix = f"{error.filename}: " if error.filename else ""
        return _report_error(prefix + (error.strerror or str(error)))
    except MemoryError as error:
        return _report_error(f"Out of memory. {error}")
    except KeyboardInterrupt:
        return _report_error("Interrupted.", EXIT_INTERRUPTED)


def _run_command(arguments: list[str]) -> int:
    from cyclopts import App, CycloptsError, Parameter

    from errbar.cli.compare import compare
    from errbar.cli.explain import explain
    from errbar.cli.export import export
    from errbar.cli.fit import fit
    from errbar.cli.predict import predict
    from errbar.cli.score import score
    from errbar.cli.suggest import suggest

    app = App(
        name="errbar",
        help="Predictions with error bars you can check, from Bayesian neural networks.",
        help_format="markdown",
        version=lambda: errbar.__version__,
        default_parameter=Parameter(negative=()),
    )
    for command in (compare, fit, predict, score, explain, suggest, export):
        app.command(command)
    try:
        command, bound, _ = app.parse_args(arguments, print_error=False, exit_on_error=False)
    except CycloptsError as error:
        return _report_error(str(error), EXIT_USAGE)
    status = command(*bound.args, **bound.kwargs)
    sys.stdout.flush()
    return status or 0


def _report_error(message: str, status: int = EXIT_FAILURE) -> int:
    print("errbar:", _escape_controls(" ".join(message.splitlines())).strip(), file=sys.stderr)
    return status


def _escape_controls(text: str) -> str:
    """Escape the control characters in `text`, which may quote a file, except for newlines."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


class _DeduplicatingHandler(logging.Handler):
    """Prints each message once, to the current `sys.stderr`, which a progress bar replaces."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self.messages:
            self.messages.add(message)
            print(_escape_controls(convert_option_names(message)), file=sys.stderr)


def _install_handlers(stack: ExitStack) -> None:
    """Log to standard error and treat SIGTERM like SIGINT, until `stack` is closed."""
    logger, handler = logging.getLogger("errbar"), _DeduplicatingHandler()
    stack.callback(logger.removeHandler, handler)
    stack.callback(logger.setLevel, logger.level)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    # The resulting KeyboardInterrupt removes a partially written file.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    stack.callback(signal.signal, signal.SIGTERM, previous)


def _discard_stdout() -> None:
    """Redirect standard output to the null device, or the flush at exit would fail again."""
    if sys.stdout is sys.__stdout__:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
