"""Peak memory for one minute of video against ten, each on a new server."""

from functools import partial

from benchmarks import harness, inputs
from patchwire import recipes
from patchwire.cli._generated import looped
from patchwire.cli._measuring import peak_megabytes
from patchwire.client import Client


def main() -> None:
    clip, rows = inputs.clip(600).read_bytes(), []
    harness.pin_to_one_core()
    for title, sampling in (("33 frames", recipes.FrameSampling(33)), ("1 a second", recipes.FrameSampling(fps=1))):
        for minutes in (1, 10):
            path = inputs.kept(f"{minutes}-minutes.mp4", partial(looped, clip, 3 * minutes))
            with harness.serve() as server, Client(server.address) as client:
                batches = client.stream(path, recipes.frames(sampling, recipes.Cover(recipes.VIDEO_BUCKETS)))
                frames = sum(len(batch["frames"]) for batch in batches)
                peaks = [
                    f"{peak_megabytes(process.pid):.0f}" for process in (server.process, *server.process.children())
                ]
            rows.append([title, str(minutes), f"{path.stat().st_size / 1e6:.0f}", str(frames), *peaks])
    heads = ["sampling", "minutes", "file", "frames", "server", "worker"]
    harness.print_table("720p H.264 streamed to a bucket in batches of 16; peak resident MB", heads, rows)


if __name__ == "__main__":
    main()
