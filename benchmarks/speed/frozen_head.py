"""A new head on a frozen, pretrained ResNet-18 at 224 px, packing included. It needs timm, and the weights."""

import json
import shutil

from benchmarks.speed.photos import make_photos
from benchmarks.speed.race import Track, median, print_table, script, steptrain_run

MODEL = "resnet18.a1_in1k"
SPLITS = {"train": 400, "test": 100}
# As small as ImageNet's photos, so that decoding costs the plain loop little.
WIDTH, HEIGHT = 500, 333
EPOCHS, TRIALS = 10, 12
BATCH_SIZE, LEARNING_RATE = 32, 0.01


def measure(track: Track) -> None:
    folder, search_file = track.scratch / "head", track.scratch / "head-search.json"
    make_photos(folder, SPLITS, WIDTH, HEIGHT)
    space = {"optimizer.lr": {"type": "log", "minval": -4, "maxval": -1}}
    search_file.write_text(json.dumps({"search": {"max_trials": TRIALS, "space": space}}))
    settings = ["model.name=resnet18", f"model.weights=timm/{MODEL}", "model.freeze=backbone", f"data={folder}"]
    settings += [f"batch_size={BATCH_SIZE}", "optimizer.name=adam", f"optimizer.lr={LEARNING_RATE}"]
    plain = script("plain loop that freezes it", "frozen", folder, MODEL, EPOCHS, BATCH_SIZE, LEARNING_RATE)
    ours = steptrain_run("`steptrain run`", *settings, f"epochs={EPOCHS}")
    one_epoch = steptrain_run("the same for one epoch", *settings, "epochs=1")
    search = steptrain_run(f"a search of {TRIALS} such runs", *settings, f"epochs={EPOCHS}", spec=search_file)
    laps = track.race([plain, ours, one_epoch, search])
    print_table(f"A new head on ResNet-18, {SPLITS['train']} photos, {EPOCHS} epochs", laps)
    run, epoch, trials = (median(laps[each.name]) for each in (ours, one_epoch, search))
    print(f"\nThe run takes {run / epoch:.2f} times as long as one epoch, and the search {trials / run:.2f} runs.")
    shutil.rmtree(folder)
