"""Calls a server with the generated stub alone: `python examples/stub_only.py ADDRESS FILE [PRESET]`.

A client in another language does the same.
"""

import hashlib
import sys
from pathlib import Path

import grpc
import ml_dtypes  # noqa: F401 (teaches NumPy the name "bfloat16")
import numpy as np

from patchwire.v1 import preprocessing_pb2, preprocessing_pb2_grpc


def process(address: str, data: bytes, preset: str) -> dict[str, np.ndarray]:
    request = preprocessing_pb2.ProcessRequest(media=preprocessing_pb2.Media(data=data), preset=preset)
    with grpc.insecure_channel(address) as channel:
        first, *rest = preprocessing_pb2_grpc.PreprocessingServiceStub(channel).Process(request)
    payload = b"".join(response.chunk for response in (first, *rest))

    tensors, offset = {}, 0
    for tensor in first.header.plan.tensors:
        stored = np.ndarray(tuple(tensor.stored_shape), tensor.dtype, payload, offset)
        tensors[tensor.name] = np.broadcast_to(stored, tuple(tensor.shape))  # A repeated axis travels once.
        offset += stored.nbytes
    return tensors


def main(address: str, path: str, preset: str = "inkling") -> None:
    try:
        tensors = process(address, Path(path).read_bytes(), preset)
    except grpc.RpcError as error:
        sys.exit(f"{error.code().name}: {error.details()}")
    for name, array in tensors.items():
        print(name, array.dtype, list(array.shape), hashlib.sha256(array.tobytes()).hexdigest())


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(f"usage: {sys.argv[0]} ADDRESS FILE [PRESET]")
    main(*sys.argv[1:])
