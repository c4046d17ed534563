"""Output reservations: inputs are never replaced, and an output has one writer at a time."""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from cgplugin.errors import InputError, OutputExistsError
from cgplugin.runtime.files import write_atomically
from cgplugin.runtime.outputs import lock_directory, reserve_directory, reserve_files

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX locks and permissions")

LOCK_HOLDER_PROGRAM = """
import sys
from pathlib import Path
from cgplugin.runtime.files import write_atomically
from cgplugin.runtime.outputs import reserve_directory, reserve_files

with (
    reserve_directory(Path("out"), ["*.txt"], inputs=()),
    reserve_files([Path("result[1].txt")], inputs=(), overwrite=False),
    write_atomically("out/a.txt") as first,
    write_atomically("result[1].txt") as second,
):
    first.touch()
    second.touch()
    print("locked", flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def list_paths():
    return sorted(path.as_posix() for path in Path().rglob("*"))


@contextmanager
def start_lock_holder():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", LOCK_HOLDER_PROGRAM], text=True, **pipes
    ) as process:
        assert process.stdout.readline() == "locked\n"
        yield process


@pytest.mark.parametrize("spelling", ["data/a.txt", "data/../data/a.txt", "linked/a.txt"])
@pytest.mark.parametrize("input_name", ["data/a.txt", "symbolic", "hard"])
def test_input_is_never_replaced_under_any_name(spelling, input_name):
    source, output = Path("data/a.txt"), Path(spelling)
    source.parent.mkdir()
    source.write_text("input")
    Path("data/0.txt").write_text("earlier result")
    Path("linked").symlink_to("data")
    Path("symbolic").symlink_to(source)
    Path("hard").hardlink_to(source)
    inputs, expected = [None, "moinn", "C" * 5000, input_name], list_paths()
    for reservation in (
        reserve_files([output], inputs=inputs, overwrite=True),
        reserve_directory(output.parent, ["0.txt", "*.txt"], inputs=inputs, overwrite=True),
    ):
        with pytest.raises(InputError, match=f"would replace the input {input_name}"), reservation:
            pass
    assert list_paths() == expected
    assert source.read_text() == "input"


def test_overwrite_deletes_only_matching_files():
    for name in ("a.dcd", "state", "notes"):
        Path(name).touch()
    arguments = Path(), ["*.dcd"], ["state"]
    with (
        pytest.raises(OutputExistsError, match="`resume=True`"),
        reserve_directory(*arguments, inputs=()),
    ):
        pass
    with reserve_directory(*arguments, inputs=(), resume=True):
        pass
    assert list_paths() == ["a.dcd", "notes", "state"]
    with reserve_directory(*arguments, inputs=["notes"], overwrite=True):
        pass
    assert list_paths() == ["notes"]


def test_directory_with_a_product_name_is_rejected_before_any_deletion():
    Path("a").touch()
    Path("b").mkdir()
    reservation = reserve_directory(Path(), ["a", "b"], inputs=(), overwrite=True)
    with pytest.raises(InputError, match="b is a directory"), reservation:
        pass
    assert list_paths() == ["a", "b"]


def test_two_outputs_cannot_have_one_path():
    reservation = reserve_files([Path("a"), Path("a").absolute()], inputs=(), overwrite=True)
    with pytest.raises(InputError, match="two outputs"), reservation:
        pass


def test_failed_job_leaves_no_lock_file_and_no_empty_directory():
    with (
        pytest.raises(KeyboardInterrupt),
        reserve_directory(Path("a/b"), ["x"], inputs=()),
        reserve_files([Path("a/b/c/x")], inputs=(), overwrite=False),
    ):
        raise KeyboardInterrupt
    assert list_paths() == []


def test_nested_reservation_keeps_the_lock_and_another_thread_is_rejected():
    def reserve_output():
        with reserve_directory(Path("out").absolute(), ["x"], inputs=()):
            pass

    with lock_directory(Path("out")), ThreadPoolExecutor(1) as pool:
        reserve_output()
        with pytest.raises(OutputExistsError, match="another process"):
            pool.submit(reserve_output).result()


def test_second_process_is_rejected_and_a_killed_one_is_cleaned_up():
    def create_reservations():
        yield reserve_directory(Path("out"), ["*.txt"], inputs=(), overwrite=True)
        yield reserve_files([Path("result[1].txt")], inputs=(), overwrite=True)

    with start_lock_holder() as holder:
        expected = list_paths()
        for reservation in create_reservations():
            with pytest.raises(OutputExistsError, match="another process"), reservation:
                pass
        assert list_paths() == expected
        holder.kill()
    assert len(list_paths()) == 5  # the directory, two lock files and two temporary files
    for reservation in create_reservations():
        with reservation:
            pass
    assert list_paths() == ["out"]


@posix_only
def test_lock_file_that_was_unlinked_after_opening_is_not_held(monkeypatch):
    """The holder finishes between the `open` and the `flock` of a second job."""
    import fcntl

    lock_path, flock = Path(".cgplugin.lock"), fcntl.flock

    def unlink_then_flock(descriptor, operation):
        lock_path.unlink(missing_ok=True)
        monkeypatch.setattr(fcntl, "flock", flock)
        flock(holder_descriptor, fcntl.LOCK_UN)
        flock(descriptor, operation)

    holder_descriptor = os.open(lock_path, os.O_CREAT | os.O_RDWR)
    flock(holder_descriptor, fcntl.LOCK_EX)
    monkeypatch.setattr(fcntl, "flock", unlink_then_flock)
    with suppress(OutputExistsError), lock_directory(Path()):
        assert lock_path.exists()  # otherwise a third job could lock a new file
    os.close(holder_descriptor)
    assert fcntl.flock is flock


@posix_only
def test_read_only_directory_is_named():
    program = """
import os, sys
from pathlib import Path
from cgplugin.runtime.outputs import reserve_files
with reserve_files([Path("a")], inputs=(), overwrite=False):
    pass  # loads the lazy imports while they are readable
if os.geteuid() == 0:  # root ignores permissions
    os.seteuid(65534)
try:
    with reserve_files([Path(sys.argv[1], "a")], inputs=(), overwrite=False):
        pass
except ValueError as error:
    print(error)
"""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o555)
        output = subprocess.check_output([sys.executable, "-c", program, directory], text=True)
    assert output.startswith(f"cannot write to {directory}/a (Permission denied)")


def test_concurrent_atomic_writers_do_not_share_a_temporary_file():
    with write_atomically("a") as first:
        first.write_text("first")
        with write_atomically("a") as second:
            second.write_text("second")
    assert Path("a").read_text() == "first"
    assert list_paths() == ["a"]
