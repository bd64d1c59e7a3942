import re

import numpy as np
import pytest
from PIL import Image

from tests.support.photos import Packed, fill, save


def warnings_for(folder, labels):
    rows = "".join(f'{n}.5,"{label}"\n' for n, label in enumerate(labels))
    (folder / "table.csv").write_text(f"size,label\n{rows}", encoding="utf-8")
    return Packed(folder / "table.csv").warnings


@pytest.mark.parametrize(
    ("labels", "kind"),
    [
        ([400 + 7 * n for n in range(30)], "a quantity"),
        ([*range(18, 60)] * 3 + [30] * 20, "a quantity"),
        (["cloud", "river", "road", "cloud river", "river road"], "sets of tags"),
        (["a;b", "b;c", "a;c", "a;b;c"], "sets of tags"),
        (["['a']", "['b']", "['a', 'b']"], "sets of tags"),
        ([*range(100)] * 3 + [0] * 20, None),
        ([*range(1001, 1031)] * 3, None),
        (["cat", "big cat", "dog", "hot dog"], None),
        ([f"{colour} {thing}" for colour in ("red", "blue", "grey") for thing in ("car", "bus", "van")], None),
        (["very low", "low", "medium", "high", "very high"], None),
        ([f"{shade}{colour}" for shade in ("", "dark ", "very dark ") for colour in ("red", "blue", "grey")], None),
        ([f"{colour}/{thing}" for colour in ("red", "blue", "grey") for thing in ("car", "bus", "van")], None),
        (["haze", "sun wood", "haze wood", "sun wood road", "haze wood road", "sun wood road sea"], "sets of tags"),
        (["T-shirt/top", "Trouser", "Ankle boot"], None),
    ],
)
def test_quantities_and_sets_of_tags_are_called_out(tmp_path, labels, kind):
    warnings = warnings_for(tmp_path, labels)
    assert re.search(f"look like {kind}.*Recipe", warnings) if kind else "look like" not in warnings


@pytest.mark.parametrize("other", ["cat.", "\uff43\uff41\uff54", "cat\u3002"])
def test_width_and_a_trailing_dot_are_spelling(tmp_path, other):
    assert f'differ only in spelling, and are separate classes: "cat" and "{other}"' in warnings_for(
        tmp_path, ["cat", other, "dog"]
    )


def test_letter_case_alone_is_the_closer_spelling(tmp_path):
    folders = {"train/cat": 1, "train/\uff43\uff41\uff54": 1, "test/Cat": 1}
    assert Packed(fill(tmp_path, folders)).counts["test"] == [1, 0]


def test_the_remedy_for_ten_bit_images_restores_their_detail(tmp_path):
    scenes = {"a": np.array([[20, 120], [40, 1023]]), "b": np.array([[120, 20], [40, 80]])}

    def pack(factor):
        for name, scene in scenes.items():
            save(Image.fromarray((scene * factor).astype(np.uint16)), tmp_path / name / "0.tif")
        return Packed(tmp_path)

    fixed = pack(int(re.search(r"every image by (\d+)", pack(1).warnings)[1]))
    assert "black" not in fixed.warnings
    for values, label in fixed.samples():
        assert values[0].tolist() == (scenes[label] // 4).tolist()
