"""Validation of output paths, and atomic file writes."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from errbar.errors import ErrbarError

PathLike = str | os.PathLike[str]


def validate_output_path(path: PathLike, *inputs: PathLike | None) -> None:
    """Raise if `path` is not writable or is one of `inputs`, which may include None."""
    target = Path(path)
    if target.is_dir():
        raise ErrbarError(f"cannot write {path}: it is a directory")
    for source in filter(None, inputs):
        if _is_same_file(target, Path(source)):
            raise ErrbarError(f"cannot write {path}: it is the same file as the input {source}")
    if target.exists() and not os.access(target, os.W_OK):
        raise ErrbarError(f"cannot write {path}: the file is read-only")
    if _is_stream(target):
        return
    directory = target.resolve().parent
    if not directory.is_dir():
        raise ErrbarError(f"cannot write {path}: the directory {directory} does not exist")
    if not os.access(directory, os.W_OK | os.X_OK):
        raise ErrbarError(f"cannot write {path}: no permission to write in {directory}")


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path to write to. It replaces `path` only if the block succeeds."""
    validate_output_path(path)
    if _is_stream(Path(path)):
        yield Path(path)
        return
    target = Path(path).resolve()
    temporary = target.with_name(f".errbar-{secrets.token_hex(6)}{target.suffix}")
    try:
        temporary.touch(exist_ok=False)
        if target.exists():
            shutil.copymode(target, temporary)
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        if error.filename not in (None, str(temporary)):
            raise
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        temporary.unlink(missing_ok=True)


def _is_same_file(first: Path, second: Path) -> bool:
    both_exist = first.exists() and second.exists()
    return first.samefile(second) if both_exist else first.resolve() == second.resolve()


def _is_stream(path: Path) -> bool:
    """Return whether `path` is a device or a pipe, which a rename would destroy."""
    return path.exists() and not path.is_file()
