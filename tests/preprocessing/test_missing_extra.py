import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

WITHOUT_DECODERS = """
import sys
sys.modules["PIL"] = sys.modules["av"] = None
from patchwire import preprocessing
from patchwire.errors import FailedPrecondition

for call in (
    lambda: preprocessing.process(b"x", "frames"),
    lambda: preprocessing.plan(b"x", "frames"),
    lambda: preprocessing.sample(b"x", b"x"),
    lambda: preprocessing.process_batch([b"x"], "frames"),
    lambda: preprocessing.process_prompt([b"x"], "frames"),
    lambda: next(preprocessing.stream(b"x", "frames")),
    lambda: next(preprocessing.process_windows(b"x", "frames", [(0, 1)])),
):
    try:
        call()
    except FailedPrecondition as error:
        print(error.reason)
"""


def test_without_the_decoders_every_function_names_the_extra():
    done = subprocess.run([sys.executable, "-c", WITHOUT_DECODERS], capture_output=True, text=True)
    assert done.stdout.split() == ["MISSING_EXTRA"] * 7, done.stderr
