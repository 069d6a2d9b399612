import os

import pytest
import torch

# Triton reads this when it is imported.
os.environ["TRITON_INTERPRET"] = "0" if torch.cuda.is_available() else "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
