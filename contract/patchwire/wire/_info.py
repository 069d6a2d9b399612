"""A server's description, from its message."""

from patchwire.results import ServerInfo
from patchwire.v1 import preprocessing_pb2 as pb


def info_from_message(info: pb.InfoResponse) -> ServerInfo:
    return ServerInfo(
        version=info.version,
        instance_id=info.instance_id,
        workers=info.workers,
        busy_workers=info.busy_workers,
        worker_restarts=info.worker_restarts,
        kernels=info.kernels,
        jpeg_decoder=info.jpeg_decoder,
        shared_memory=info.shared_memory,
        presets=tuple(info.presets),
        limits=dict(sorted(info.limits.items())),
        libraries=dict(sorted(info.libraries.items())),
        device=info.device,
    )
