"""A torch Dataset and DataLoader that draw video-pair samples from the service. It needs the [torch] extra.

python examples/training_dataset.py --seed 1
"""

import argparse
import hashlib
import tempfile
from pathlib import Path

import numpy as np
import scenery
import torch
from torch.utils.data import DataLoader, Dataset

from patchwire.client import Client
from patchwire.recipes import FrameSampling

Edit = tuple[Path, Path, Path, str]
"""Source, target, reference and instruction."""


class Edits(Dataset):
    """A sample depends only on the seed, the epoch and its index, and so not on who loads it or when."""

    def __init__(self, client: Client, edits: list[Edit], seed: int, epoch: int) -> None:
        self.client, self.edits, self.seed, self.epoch = client, edits, seed, epoch

    def __len__(self) -> int:
        return len(self.edits)

    def __getitem__(self, index: int) -> dict[str, object]:
        source, target, reference, text = self.edits[index]
        result = self.client.sample(
            source,
            target,
            reference=reference,
            text=text,
            sampling=FrameSampling(9, "random_clip"),
            # One bucket lets any samples stack. With several, batch them by result.plan.output_size.
            buckets=[(352, 624)],
            seed=np.random.SeedSequence([self.seed, self.epoch, index]).generate_state(1)[0],
        )
        return {**result.to_torch(), "text": result.text, "first_frame": result.plan.frame_indices[0]}


def draw_edits(folder: Path) -> list[Edit]:
    (folder / "palette.jpg").write_bytes(scenery.jpeg(300, 300))
    for frames in (20, 30, 40, 50):
        (folder / f"grey-{frames}.mp4").write_bytes(scenery.mp4(frames, 180, 320, grey=True))
        (folder / f"colour-{frames}.mp4").write_bytes(scenery.mp4(frames, 180, 320))
    return [
        (path, path.with_name(path.name.replace("grey", "colour")), folder / "palette.jpg", "Colour it like this.")
        for path in sorted(folder.glob("grey-*"))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--loader-workers", type=int, default=2)
    parser.add_argument("--server", help="a patchwire server's address; without it, a private one starts")
    options = parser.parse_args()
    order = torch.Generator().manual_seed(options.seed)
    with tempfile.TemporaryDirectory() as folder, Client(options.server) as client:
        edits = draw_edits(Path(folder))
        for epoch in range(2):
            shuffled = torch.randperm(len(edits), generator=order).tolist()
            dataset = Edits(client, edits, options.seed, epoch)
            for batch in DataLoader(dataset, batch_size=2, sampler=shuffled, num_workers=options.loader_workers):
                pixels = batch["target_pixels"]
                checksum = hashlib.sha256(pixels.numpy()).hexdigest()[:12]
                print(f"epoch {epoch}: {list(pixels.shape)} from frames {batch['first_frame'].tolist()}, {checksum}")


if __name__ == "__main__":
    main()
