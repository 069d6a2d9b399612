"""Peak memory for one minute of video against ten, each on a new server."""

import io
from functools import partial
from pathlib import Path

import av

from benchmarks import harness, inputs
from patchwire import recipes
from patchwire.client import Client


def looped(path: Path, times: int) -> bytes:
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as output:
        for lap in range(times):
            with av.open(path) as source:
                track = source.streams.video[0]
                stream = output.streams.video[0] if lap else output.add_stream_from_template(track)
                for packet in source.demux(track):
                    if packet.size:
                        packet.pts, packet.dts = (time + lap * track.duration for time in (packet.pts, packet.dts))
                        packet.stream = stream
                        output.mux(packet)
    return file.getvalue()


def peak_megabytes(pid: int) -> str:
    return f"{int(Path(f'/proc/{pid}/status').read_text().split('VmHWM:')[1].split()[0]) * 1024 / 1e6:.0f}"


def main() -> None:
    clip, rows = inputs.kept("20-seconds.mp4", partial(inputs.h264_720p, 600)), []
    harness.pin_to_one_core()
    for title, sampling in (("33 frames", recipes.FrameSampling(33)), ("1 a second", recipes.FrameSampling(fps=1))):
        for minutes in (1, 10):
            path = inputs.kept(f"{minutes}-minutes.mp4", partial(looped, clip, 3 * minutes))
            with harness.serve() as server, Client(server.address) as client:
                batches = client.stream(path, recipes.frames(sampling, recipes.Cover(recipes.VIDEO_BUCKETS)))
                frames = sum(len(batch["frames"]) for batch in batches)
                peaks = [peak_megabytes(process.pid) for process in (server.process, *server.process.children())]
            rows.append([title, str(minutes), f"{path.stat().st_size / 1e6:.0f}", str(frames), *peaks])
    heads = ["sampling", "minutes", "file", "frames", "server", "worker"]
    harness.print_table("720p H.264 streamed to a bucket in batches of 16; peak resident MB", heads, rows)


if __name__ == "__main__":
    main()
