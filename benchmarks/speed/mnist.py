"""Five epochs of MNIST and the evaluation, for each built-in network; and the quickest way to 99%."""

from benchmarks.speed.race import ROOT, Contender, Track, median, print_table, script, steptrain_run
from steptrain.executors import step_process

NETWORKS = {"cnn": "Cnn", "lenet5": "LeNet5", "mlp": "Mlp"}
PLAIN, BARE, OURS = "plain loop", "our bare loop", "`steptrain run`"
FAST = [steptrain_run(f"seed {n}", f"seed={n}", spec=ROOT / "examples" / "mnist-fast.yaml") for n in range(5)]
EXTRAS = [steptrain_run(f"{OURS}, `precision: bf16`", "precision=bf16"), *FAST]


def contenders(network: str) -> list[Contender]:
    return [
        script(PLAIN, "plain", network),
        script("Lightning with checkpointing", "with_lightning", network),
        script(BARE, "bare", network, environ=step_process.environment({})),
        steptrain_run(OURS, f"model={network}"),
        steptrain_run(f"{OURS}, own file", f"model=own.py:{NETWORKS[network]}"),
    ]


def profile(track: Track) -> None:
    figures = track.finish(track.launch(script("", "profile", environ=step_process.environment({})), track.desk()))
    print("\nMilliseconds for each batch:", *(f"{name}: {parts}" for name, parts in figures.items()), sep="\n")


def measure(track: Track) -> None:
    for network in NETWORKS:
        laps = track.race(contenders(network) + (EXTRAS if network == "cnn" else []))
        fast = [lap for contender in FAST for lap in laps.pop(contender.name, [])]
        if len({lap.result["weights_sha256"] for lap in laps[BARE] + laps[OURS]}) != 1:
            raise SystemExit("the bare loop and the run ended with different weights, so they did different work")
        print_table(f"`{network}`", laps)
        print(f"\nAgainst the bare loop: {median(laps[OURS]) / median(laps[BARE]):.3f}x its time")
        if fast:
            print_table("To 99%", {PLAIN: laps[PLAIN], "`mnist-fast.yaml`, seeds 0 to 4": fast})
