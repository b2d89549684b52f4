import signal
import subprocess
import sys
import time

import pytest

# A key derivation of this length stands in for a compilation: native code that no signal interrupts.
PROGRAM = """
import hashlib, os, sys
from isoflop.runs import signals
with signals.enforced("bye") as stop:
    stop.unsaved = sys.argv[1] == "unsaved"
    os.write(1, b"ready\\n")
    hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)
"""


@pytest.mark.parametrize("work", ["saved", "unsaved"])
def test_a_process_in_native_code_leaves_unless_it_has_work_to_save_and_then_at_a_second_signal(work):
    with subprocess.Popen([sys.executable, "-c", PROGRAM, work], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            time.sleep(0.2)
            process.terminate()
            if work == "unsaved":
                with pytest.raises(subprocess.TimeoutExpired):
                    process.wait(1.5)
                process.terminate()
            assert process.wait(60) == 128 + signal.SIGTERM
        finally:
            process.kill()
