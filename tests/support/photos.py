"""Small folders of images, and packing them in memory."""

import hashlib

import numpy as np
from PIL import Image

from steptrain.data.options import PackOptions
from steptrain.data.packed import decode_shard
from steptrain.data.packing.pack import pack


def noise(seed, size=(8, 8), mode="RGB"):
    """An image unlike any other seed's. `size` is height and width."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)).convert(mode)


def save(image, path, format=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, format, **options)
    return path


def fill(folder, counts, first_seed=0, **look):
    """Make `counts` = {"cats": 3, ...} images below `folder`, named 0.png and so on in each."""
    seed = first_seed
    for name, count in counts.items():
        for number in range(count):
            save(noise(seed, **look), folder / name / f"{number}.png")
            seed += 1
    return folder


class Packed:
    def __init__(self, path, **options):
        self.chunks = {}
        self.manifest = pack(path, PackOptions(**options), self._put)
        self.form, self.fingerprint = self.manifest.form, self.manifest.fingerprint
        self.warnings = "\n".join(self.manifest.warnings)
        self.counts = {name: split.per_class for name, split in self.manifest.splits.items()}
        self.totals = [sum(counts) for counts in zip(*self.counts.values(), strict=True)]

    def _put(self, data):
        digest = hashlib.sha256(data).hexdigest()
        self.chunks[digest] = data
        return digest

    def samples(self, *splits):
        """(values, label) in packed order, of the named splits or of all."""
        return [
            (values, self.form.classes[label])
            for split in splits or self.manifest.splits
            for shard in self.manifest.splits[split].shards
            for values, label in zip(*decode_shard(self.chunks[shard.chunk]), strict=True)
        ]
