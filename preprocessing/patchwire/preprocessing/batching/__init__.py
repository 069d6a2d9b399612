"""Packs requests into one batch, and takes the batch's result apart again. Packing changes no request's result.

Bad input is an InvalidArgument, which is a ValueError, that names the field.
"""

from patchwire.internal import extras

extras.require("torch", "patchwire.preprocessing.batching", "torch")

from patchwire.preprocessing.batching._results import Collated, collate_results  # noqa: E402
from patchwire.preprocessing.batching._rows import collate_mask, collate_rows  # noqa: E402
from patchwire.preprocessing.batching._splitting import split_by_request  # noqa: E402
from patchwire.preprocessing.batching._windows import sde_windows  # noqa: E402

__all__ = ["Collated", "collate_mask", "collate_results", "collate_rows", "sde_windows", "split_by_request"]
