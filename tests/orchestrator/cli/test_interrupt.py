import signal
import subprocess
import sys

import pytest

from tests.support import EXPERTGATE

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
