"""Waveforms against PyAV's own loop, and peak memory for six minutes of sound against sixty."""

import io
import itertools
from fractions import Fraction
from functools import partial

import av
import numpy as np
from numpy.typing import NDArray

from benchmarks import harness, inputs
from patchwire import preprocessing
from patchwire.cli._measuring import peak_megabytes
from patchwire.client import Client

_RATE = 48_000


def song(codec: str, minutes: int, container: str = "mp4") -> bytes:
    """Stereo tones and noise, whose packets repeat every ten seconds."""
    times = np.arange(10 * _RATE) / _RATE
    samples = 0.2 * np.sin(2 * np.pi * np.outer([220, 331], times)) + np.random.default_rng(0).normal(
        0, 0.02, len(times)
    )
    frame = av.AudioFrame.from_ndarray(samples.astype(np.float32), "fltp", "stereo")
    frame.sample_rate, file, place = _RATE, io.BytesIO(), 0
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate=_RATE, layout="stereo")
        packets = [bytes(packet) for packet in stream.encode(frame)]
        while place < minutes * 60 * _RATE:
            packet = av.Packet(packets[place // stream.frame_size % len(packets)])
            packet.pts = packet.dts = place
            packet.time_base, packet.stream, packet.duration = Fraction(1, _RATE), stream, stream.frame_size
            output.mux(packet)
            place += stream.frame_size
    return file.getvalue()


def with_pyav(data: bytes) -> NDArray[np.float32]:
    resampler = av.AudioResampler("flt", "mono", 16000)
    with av.open(io.BytesIO(data)) as container:
        parts = [each.to_ndarray()[0] for frame in container.decode(audio=0) for each in resampler.resample(frame)]
    return np.concatenate(parts + [each.to_ndarray()[0] for each in resampler.resample(None)])


def speed() -> None:
    rows = []
    with harness.serve() as server, Client(server.address) as client:
        print(harness.describe_machine(server))
        ways = {
            "PyAV": with_pyav,
            "in process": lambda data: preprocessing.process(data, "audio")["waveform"],
            "service": lambda data: client.process(data, "audio")["waveform"],
        }
        for codec in ("aac", "libopus", "flac"):
            data = song(codec, 1)
            assert all(np.array_equal(way(data), with_pyav(data)) for way in ways.values())
            contenders = {name: harness.on_unique(way, data) for name, way in ways.items()}
            peer, *ours = harness.take_turns(contenders, server, rounds=3, calls=1).values()
            rows.append(
                [codec, f"{peer.wall:.0f}", *(f"{each.wall:.0f} ({each.speed_up(peer):.1f}×)" for each in ours)]
            )
    harness.print_table("One minute of 48 kHz stereo to 16 kHz mono; ms", ["codec", *ways], rows)


def memory() -> None:
    rows = []
    for container, minutes in itertools.product(("adts", "mp4"), (6, 60)):
        path = inputs.kept(f"{minutes}-minutes-of-sound.{container}", partial(song, "aac", minutes, container))
        with harness.serve() as server, Client(server.address) as client:
            samples = sum(len(batch["waveform"]) for batch in client.stream(path, "audio"))
            peaks = [f"{peak_megabytes(process.pid):.0f}" for process in (server.process, *server.process.children())]
        rows.append([container, str(minutes), f"{path.stat().st_size / 1e6:.0f}", f"{4 * samples / 1e6:.0f}", *peaks])
    heads = ["container", "minutes", "file", "waveform", "server", "worker"]
    harness.print_table("AAC streamed in batches of 16 s; MB, and peak resident MB", heads, rows)


if __name__ == "__main__":
    harness.pin_to_one_core()
    speed()
    memory()
