import os

import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and os.environ["TRITON_INTERPRET"] == "1":
        pytest.skip("make test-gpu runs it")
