import os

from tests.support.engines import OFFLINE_ON_THE_CPU

# The engines read these as they are imported.
os.environ.update(OFFLINE_ON_THE_CPU)
