import os
import time

import pytest

from jaxpure.checks.isolation import ProcessFailed, isolated
from jaxpure.errors import InputError, choose


def test_a_result_and_our_own_error_come_back():
    assert isolated(os.getppid) == os.getpid()
    with pytest.raises(InputError, match="Unknown colour"):
        isolated(choose, "colour", "red", ["green"])


def test_a_crash_is_named_and_its_last_words_kept(tmp_path):
    with pytest.raises(ProcessFailed, match="SIGABRT"):
        isolated(exec, "import os; os.write(2, b'Check failed'); os.abort()", log=tmp_path / "log")
    assert "Check failed" in (tmp_path / "log").read_text()


def test_a_librarys_error_is_named():
    with pytest.raises(ProcessFailed, match="ValueError: invalid literal"):
        isolated(int, "one")


def test_a_process_that_hangs_is_ended():
    with pytest.raises(TimeoutError):
        isolated(time.sleep, 3600, seconds=0.5)


@pytest.mark.slow
def test_a_tensor_comes_back_as_a_copy_that_needs_no_living_sender():
    tensor = isolated(eval, "__import__('torch').arange(3)")
    assert (tensor.tolist(), tensor.is_shared()) == ([0, 1, 2], False)
