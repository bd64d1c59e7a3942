"""ResNet-18 for three epochs on a folder of camera-sized JPEGs, packing included."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops, ImageDraw

from benchmarks.speed.race import Track, print_table, script, steptrain_run

SPLITS = {"train": 1800, "test": 200}
SHAPES = ("disc", "square", "triangle", "ring")
# Six megapixels: small for a camera, which favours the loop that decodes each photo in every epoch.
WIDTH, HEIGHT = 3000, 2000


def draw(path: Path, seed: int, grain: Image.Image) -> None:
    """A bright shape on a cloudy ground, with grain so that the file is as large as a photo's."""
    random = np.random.default_rng(seed)
    picture = Image.fromarray(random.integers(0, 120, (4, 6, 3), np.uint8)).resize((WIDTH // 4, HEIGHT // 4))
    x, y, radius = *random.integers((280, 190), (470, 310)).tolist(), int(random.integers(90, 170))
    pen, colour = ImageDraw.Draw(picture), tuple(random.integers(140, 230, 3).tolist())
    if (shape := path.parent.name) in ("disc", "ring"):
        pen.circle((x, y), radius, colour if shape == "disc" else None, colour, radius // 3)
    else:
        pen.regular_polygon((x, y, radius), 4 if shape == "square" else 3, int(random.integers(120)), colour)
    ImageChops.add(picture.resize(grain.size, Image.Resampling.NEAREST), grain).save(path, quality=90)


def make_photos(folder: Path, splits: dict[str, int], width: int, height: int) -> list[Path]:
    paths = [folder / name / SHAPES[n % 4] / f"{n}.jpg" for name, count in splits.items() for n in range(count)]
    for parent in {path.parent for path in paths}:
        parent.mkdir(parents=True)
    grain = Image.fromarray(np.random.default_rng(0).integers(0, 24, (height, width, 3), np.uint8))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(draw, paths, range(len(paths)), [grain] * len(paths)))
    return paths


def measure(track: Track) -> None:
    folder = track.scratch / "photos"
    paths = make_photos(folder, SPLITS, WIDTH, HEIGHT)
    megabytes = sum(path.stat().st_size for path in paths) / len(paths) / 1e6
    ours = steptrain_run("`steptrain run`", "model=resnet18", f"data={folder}", "data.image_size=128", "epochs=3")
    laps = track.race([script("plain loop with ImageFolder", "image_folder", folder), ours])
    print_table(f"ResNet-18, {len(paths):,} JPEGs of {megabytes:.1f} MB", laps)
    shutil.rmtree(folder)
