import os
import signal
import subprocess
import sys

import pytest

from tests.support import EXPERTGATE, shapes, write_folders

# Python's own start-up, before any of our code, cannot be guarded. So the signal is sent at the
# moment when a given module begins to be imported.
INTERRUPT_AT = """
import os, runpy, signal, sys
_, module, *sys.argv = sys.argv
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(
    lambda event, of: event == "import" and of[0] == module and os.kill(os.getpid(), signal.SIGINT)
)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize("module", ["pydantic", "typer", "obstore", "numpy._core", "torch.nn"])
def test_ctrl_c_during_an_import_gives_status_130_and_no_traceback(learned, data, module):
    arguments = [EXPERTGATE, "predict", data / "shapes", "--store", learned]
    command = [sys.executable, "-c", INTERRUPT_AT, module, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (128 + signal.SIGINT, "")


def test_ctrl_c_at_a_question_gives_status_130(learned_copy, tmp_path):
    few = write_folders(tmp_path / "shapes", shapes(5))
    arguments = [EXPERTGATE, "learn", few, "--replace", "--store", learned_copy]
    command = [sys.executable, "-c", INTERRUPT_AT, "no module", *arguments]
    keyboard, terminal = os.openpty()
    with subprocess.Popen(command, stdin=terminal, stderr=subprocess.PIPE) as process:
        said = b""
        while b"Go on?" not in said:
            said += (more := process.stderr.read1())
            assert more, said
        process.send_signal(signal.SIGINT)
        assert process.wait() == 128 + signal.SIGINT
    os.close(keyboard)
    os.close(terminal)
