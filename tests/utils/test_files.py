import pytest

from errbar.errors import ErrbarError
from errbar.utils.files import validate_output_path, write_atomically


def test_invalid_output_paths_raise(tmp_path):
    source, link = tmp_path / "in.csv", tmp_path / "link.csv"
    source.write_text("data")
    link.symlink_to(source)
    expected_messages = {
        tmp_path: "directory",
        tmp_path / "no" / "x": "does not exist",
        link: "same file",
    }
    for path, message in expected_messages.items():
        with pytest.raises(ErrbarError, match=message):
            validate_output_path(path, source)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_failed_write_preserves_the_existing_file(tmp_path, error):
    path = tmp_path / "out"
    path.write_text("old")

    def write_and_fail():
        with write_atomically(path) as temporary:
            temporary.write_text("half")
            raise error

    with pytest.raises(type(error)):
        write_and_fail()
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "old")]


def test_successful_write_preserves_file_mode_and_symlink(tmp_path):
    path, link = tmp_path / "out", tmp_path / "link"
    path.touch(0o600)
    link.symlink_to(path)
    with write_atomically(link) as temporary:
        temporary.write_text("new")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o600)
    assert link.is_symlink()
