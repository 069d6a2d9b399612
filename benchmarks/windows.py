"""Windows of one long video through a default server: a call for each, beside one `process_windows`."""

import argparse
import io
import itertools
from dataclasses import replace

import av

from benchmarks import harness, inputs
from patchwire import recipes
from patchwire.client import Client

REPEATS, WINDOWS = 90, 8
SEPARATE = "a call for each"


def long_video() -> bytes:
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as output:
        for turn in range(REPEATS):
            with av.open(inputs.clip(600)) as source:
                track = source.streams.video[0]
                stream = output.streams[0] if turn else output.add_stream_from_template(track)
                for packet in filter(lambda packet: packet.size, source.demux()):
                    packet.pts, packet.dts = packet.pts + turn * track.duration, packet.dts + turn * track.duration
                    packet.stream = stream
                    output.mux(packet)
    return file.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    data, numbers = inputs.kept(f"600-frames-{REPEATS}-times.mp4", long_video).read_bytes(), itertools.count()
    recipe = recipes.frames(resize=recipes.Cover(recipes.VIDEO_BUCKETS))
    starts = range(5, 20 * REPEATS, 20 * REPEATS // WINDOWS)
    windows = [recipes.FrameSampling(33, "first", start_seconds=start) for start in starts]
    harness.pin_to_one_core()
    with harness.serve() as server, Client(server.address) as client:
        print(harness.describe_machine(server))

        def separate() -> list[object]:
            fresh = inputs.unique(data, next(numbers))
            return [client.process(fresh, replace(recipe, sampling=window)) for window in windows]

        def together() -> list[object]:
            return [*client.process_windows(inputs.unique(data, next(numbers)), recipe, windows)]

        if separate() != together():
            raise SystemExit("the windows differ, so their time would mean nothing")
        costs = harness.take_turns({SEPARATE: separate, "process_windows": together}, server, options.rounds, calls=1)
    harness.print_table(
        f"{WINDOWS} windows of 33 frames from {len(data) / 1e6:.0f} MB of 720p H.264",
        ("", "ms a window", "speed-up"),
        [
            (name, f"{cost.wall / WINDOWS:.0f}", f"{cost.speed_up(costs[SEPARATE]):.2f}×")
            for name, cost in costs.items()
        ],
    )


if __name__ == "__main__":
    main()
