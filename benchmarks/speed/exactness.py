"""What the checks of exactness add to a run, and what portable arithmetic costs."""

from benchmarks.speed.race import Track, print_table, script, spread, steptrain_run
from steptrain.executors import step_process

PORTABLE = {
    "`mlp`, five epochs": ["model=mlp"],
    "`cnn`, one epoch": ["epochs=1"],
    "`resnet18`, 40 batches at 64 px": ["model=resnet18", "data=mnist-sample", "data.image_size=64", "batches=40"],
}


def measure(track: Track) -> None:
    # They are far smaller than the noise between two runs, so they are timed from inside one.
    for model in ("cnn", "own.py:Cnn"):
        timed = script("", "checks", model, environ=step_process.environment({}))
        figures = [track.finish(track.launch(timed, track.desk())) for _ in range(track.repeats)]
        milliseconds = spread((1000 * each["checks_seconds"] for each in figures), 0)
        share = spread((100 * each["checks_seconds"] / each["seconds"] for each in figures), 2)
        print(
            f"\nThe checks in a run of `{model}`: {milliseconds} ms, {share} % of its steps and evaluation", flush=True
        )
    for title, settings in PORTABLE.items():
        runs = [steptrain_run(kind, *settings, f"resources.arithmetic={kind}") for kind in ("native", "portable")]
        print_table(title, track.race(runs))
