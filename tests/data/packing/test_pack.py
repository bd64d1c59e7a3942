import shutil
from collections import Counter

import numpy as np
import pytest

from steptrain.data.images.decoding import choose_size
from steptrain.data.inputs import read_inputs
from steptrain.data.packing import intake
from steptrain.data.packing import pack as packing
from steptrain.errors import DataError
from tests.support.photos import Packed, fill, noise, save


def contents(samples):
    return {(values.tobytes(), label) for values, label in samples}


def test_images_are_packed_unchanged_with_their_labels(tmp_path):
    packed = Packed(fill(tmp_path, {"a": 2, "b": 1}, size=(6, 10)))
    assert packed.form.shape == [3, 6, 10]
    expected = [(np.asarray(noise(seed, (6, 10))).transpose(2, 0, 1), label) for seed, label in enumerate("aab")]
    assert contents(packed.samples()) == contents(expected)


def test_the_manifest_depends_on_content_not_on_names_order_format_or_place(tmp_path):
    for seed in range(40):
        save(noise(seed), tmp_path / "elsewhere" / "ab"[seed // 20] / f"photo {99 - seed}.bmp")
    one, other = Packed(fill(tmp_path / "here", {"a": 20, "b": 20})), Packed(tmp_path / "elsewhere")
    assert one.manifest.model_dump_json() == other.manifest.model_dump_json()


def test_warnings_hold_no_absolute_paths(tmp_path):
    data = fill(tmp_path / "one", {"a": 2, "b": 2})
    (data / "a" / "bad.png").write_bytes(b"junk")
    moved = shutil.copytree(data, tmp_path / "other")
    assert Packed(data, skip_bad=True, test=data).manifest == Packed(moved, skip_bad=True, test=moved).manifest


def test_the_fingerprint_sees_pixels_labels_and_splits(tmp_path):
    seen = {Packed(fill(tmp_path, {"a": 3, "b": 3})).fingerprint, Packed(tmp_path, test=0.3).fingerprint}
    save(noise(99), tmp_path / "a" / "0.png")
    seen.add(Packed(tmp_path).fingerprint)
    (tmp_path / "b").rename(tmp_path / "c")
    assert len({*seen, Packed(tmp_path).fingerprint}) == 4


def test_shards_are_bounded_and_mix_the_classes(tmp_path, monkeypatch):
    whole = Packed(fill(tmp_path, {"a": 40, "b": 40}))
    monkeypatch.setattr(packing, "CHUNK_BYTES", 4000)
    cut = Packed(tmp_path)
    assert [shard.samples for shard in cut.manifest.splits["train"].shards] == [18] * 4
    assert set(cut.manifest.chunks) == set(cut.chunks)
    assert {label for _, label in cut.samples("train")[:18]} == {"a", "b"}
    assert (cut.fingerprint, contents(cut.samples())) == (whole.fingerprint, contents(whole.samples()))
    train = np.stack([values for values, _ in cut.samples("train")]) / 255
    assert cut.manifest.mean == pytest.approx(train.mean(axis=(0, 2, 3)))
    assert cut.manifest.std == pytest.approx(train.std(axis=(0, 2, 3)))


def test_a_tenth_of_each_class_is_held_out_and_the_run_is_told(tmp_path):
    packed = Packed(fill(tmp_path, {"a": 50, "b": 20, "c": 1}))
    assert packed.counts == {"train": [45, 18, 1], "validation": [5, 2, 0]}
    assert "7 of 71 training samples were held out as validation" in packed.warnings


def test_shares_are_held_out_only_where_the_split_is_missing(tmp_path):
    flat = Packed(fill(tmp_path / "train", {"a": 20, "b": 10}), validation=0.2, test=0.3)
    assert flat.counts == {"train": [10, 5], "validation": [4, 2], "test": [6, 3]}
    fill(tmp_path / "test", {"a": 1}, 50)
    assert list(Packed(tmp_path).counts) == ["train", "test"]
    packed = Packed(tmp_path, validation=0.2, test=0.3)
    assert packed.counts == {"train": [16, 8], "validation": [4, 2], "test": [1, 0]}
    assert "data.test holds nothing out" in packed.warnings


def test_identical_images_stay_on_one_side(tmp_path):
    for copy in "xyz":
        fill(tmp_path, {f"a/{copy}": 5, f"b/{copy}": 5})
    packed = Packed(tmp_path, validation=0.4)
    assert packed.counts["validation"] == [6, 6]
    assert not contents(packed.samples("train")) & contents(packed.samples("validation"))


def test_copies_across_labels_and_splits_are_told(tmp_path):
    fill(tmp_path, {"train/a": 2, "train/b": 2})
    warnings = Packed(fill(tmp_path, {"test/b": 1})).warnings
    assert "copy with another label, such as test/b/0.png and train/a/0.png" in warnings
    assert "copy in another split" in warnings


def test_other_data_takes_the_same_classes_and_form(tmp_path):
    data = fill(tmp_path / "data", {"train/a": 2, "train/b": 2, "train/c": 2, "test/a": 3})
    packed = Packed(data, test=fill(tmp_path / "more", {"c": 1}, 50, size=(20, 30), mode="L"))
    assert (packed.form.shape, packed.counts["test"]) == ([3, 8, 8], [0, 0, 1])
    assert "own test split is not used" in packed.warnings
    with pytest.raises(DataError, match=r"data.validation: it has the splits test and train"):
        Packed(data, validation=data)


def test_another_tables_columns_are_matched_by_name(tmp_path):
    (tmp_path / "one.csv").write_text("width,height,label\n1.5,20,a\n2.5,30,b\n")
    (tmp_path / "two.csv").write_text("height,width,label\n40,3.5,a\n")
    [(values, _)] = Packed(tmp_path / "one.csv", test=tmp_path / "two.csv").samples("test")
    assert list(values) == [3.5, 40]
    (tmp_path / "two.csv").write_text("depth,width,label\n40,3.5,a\n")
    with pytest.raises(DataError, match="not those of the training data: depth, height"):
        Packed(tmp_path / "one.csv", test=tmp_path / "two.csv")


def test_grey_images_get_one_channel_unless_one_has_colour_or_the_model_needs_three(tmp_path):
    assert Packed(fill(tmp_path, {"a": 2, "b": 2}, mode="L")).form.shape == [1, 8, 8]
    forced = Packed(tmp_path, channels=3)
    save(noise(9), tmp_path / "b" / "colour.png")
    assert contents(forced.samples()) < contents(Packed(tmp_path).samples())


def test_mixed_sizes_are_resized_and_the_run_is_told(tmp_path):
    fill(fill(tmp_path, {"a": 2}, size=(20, 30)), {"b": 2}, 10, size=(50, 40))
    packed = Packed(tmp_path, default_image_size=(16, 16))
    assert packed.form.shape == [3, 16, 16]
    assert "mixed sizes, from 20x30 to 50x40" in packed.warnings
    assert Packed(tmp_path, image_size=(5, 7), default_image_size=(16, 16)).form.shape == [3, 5, 7]


@pytest.mark.parametrize(
    ("sizes", "natural", "chosen"),
    [
        ({(28, 28): 9}, (32, 32), (28, 28)),
        ({(28, 20): 9, (99, 99): 1}, None, (28, 20)),
        ({(40, 60): 1, (50, 70): 1, (90, 80): 1}, None, (50, 50)),
        ({(3000, 4000): 9}, None, (224, 224)),
        ({(3000, 4000): 9}, (32, 32), (32, 32)),
    ],
)
def test_the_default_size_suits_the_images(sizes, natural, chosen):
    assert choose_size(Counter(sizes), natural) == chosen


def test_arrays_of_images_pack_like_files(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.stack([np.asarray(noise(n, mode="L")) for n in range(6)]), y=np.arange(6) // 3)
    options = {"image_size": (12, 12), "channels": 3}
    folders = fill(tmp_path / "folders", {"0": 3, "1": 3}, mode="L")
    assert Packed(tmp_path / "a.npz", **options).fingerprint == Packed(folders, **options).fingerprint


def test_limits_are_refused_by_name(tmp_path, monkeypatch):
    fill(tmp_path, {"a": 2, "b": 2, "c": 2})
    with pytest.raises(DataError, match="limit is 16 MiB"):
        Packed(tmp_path, image_size=(50_000, 50_000))
    monkeypatch.setattr(intake, "MAX_CLASSES", 2)
    with pytest.raises(DataError, match=r"c/0.png brings the number of labels over the limit of 2"):
        Packed(tmp_path)
    monkeypatch.setattr(intake, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(DataError, match="6 samples of 192 bytes are over the limit"):
        Packed(tmp_path)


def test_progress_ends_at_the_total_of_each_phase(tmp_path):
    last = {}

    def on_progress(phase, done, total):
        last[phase] = done, total

    packing.pack(fill(tmp_path, {"a": 3, "b": 2}), packing.PackOptions(), lambda _: "0" * 64, on_progress)
    assert last == dict.fromkeys(["Scanning", "Reading", "Packing"], (5, 5))


def test_prediction_reads_a_folder_as_training_did(tmp_path):
    fill(fill(tmp_path, {"a": 2}, size=(20, 30)), {"b/deep": 1}, 10, size=(50, 40), mode="L")
    packed = Packed(tmp_path, image_size=(8, 8), crop_share=0.875, interpolation="bicubic")
    inputs = dict(read_inputs([tmp_path], packed.form))
    assert list(inputs) == [str(tmp_path / name) for name in ("a/0.png", "a/1.png", "b/deep/0.png")]
    assert {values.tobytes() for values in inputs.values()} == {values.tobytes() for values, _ in packed.samples()}


def test_prediction_reads_arrays_as_training_did(tmp_path):
    images = np.stack([np.asarray(noise(seed, mode="L")) for seed in range(4)])
    np.savez(tmp_path / "labelled.npz", x=images, y=[0, 0, 1, 1])
    np.savez(tmp_path / "new.npz", x=images)
    packed = Packed(tmp_path / "labelled.npz", image_size=(12, 12), channels=3, crop_share=0.875)
    inputs = {values.tobytes() for _, values in read_inputs([tmp_path / "new.npz"], packed.form)}
    assert inputs == {values.tobytes() for values, _ in packed.samples()}


def test_prediction_names_every_bad_input(tmp_path):
    form = Packed(fill(tmp_path, {"a": 1, "b": 1})).form
    (tmp_path / "a" / "x.png").touch()
    (tmp_path / "nothing").mkdir()
    with pytest.raises(DataError, match=r"(?s)nothing holds no image.*x.png is empty"):
        list(read_inputs([tmp_path / "a", tmp_path / "nothing"], form))
    with pytest.raises(DataError, match="no such file"):
        next(read_inputs([tmp_path / "b", tmp_path / "gone.png"], form))


def test_the_same_file_keeps_the_reference_that_the_first_release_gave_it(tmp_path):
    (tmp_path / "a.csv").write_text("x,label\n1,café\n2,café\n3,dog\n4,dog\n", "cp1252")
    packed = Packed(tmp_path / "a.csv")
    assert packed.manifest.put(packed._put) == "sha256:24c3f68757f87ae70ece652e8a3321396d659f8c5e8744ca5d7616b829428b2b"
