"""Formats runs and their records. Users' text is wrapped in `Text`, so it is never markup."""

import json
from datetime import datetime

from rich.filesize import decimal
from rich.text import Text

from steptrain.client import Run, display
from steptrain.client.connection import Json
from steptrain.client.display import Row, duration, facts, metric_value, number, one_line, printable, status, table
from steptrain.data.names import plural
from steptrain.spec.changes import in_effect, leaves, shown_value
from steptrain.spec.materials import is_reference

_LEVEL_STYLES = {"warning": "yellow", "error": "red"}
_NAME_CELLS = 32
_SUMMARY_TRIALS = 20
_DETAILS_TRIALS = 100
_MAX_CLASS_ROWS = 50


def title(run: Run) -> str:
    return one_line(f"{'Search' if run.spec.get('search') else 'Run'} {run.id} ({run.name})")


def outline(run: Run) -> str:
    """Describe what a run trains, such as "cnn on mnist, 5 epochs"."""
    what, source = (run.spec.get("recipe") or run.spec["model"])["name"], run.spec["data"]["source"]
    data = "" if source is None else " on your data" if is_reference(source) else f" on {source}"
    length = f"{batches:,} batches" if (batches := run.spec.get("batches")) else plural(run.spec["epochs"], "epoch")
    if search := run.spec.get("search"):
        return f"{what}{data}, {plural(run.progress['trials_total'], 'trial')} of up to {length} ({search['searcher']})"
    return f"{what}{data}, {length}"


def summary(run: Run) -> list[Text]:
    """Describe a run's result, its error, or how far it has got."""
    line = Text.assemble(title(run), " ", status(display.shown_status(run.to_json())))
    if run.error:
        return [line + f": {printable(display.without_colours(run.error['message']))}"]
    if not run.result:
        progress = run.progress
        if "trials_total" in progress:
            line += f" with {progress['trials_done']:,} of {progress['trials_total']:,} trials done"
        elif progress["batches_total"]:
            line += f" at batch {progress['batches_done']:,} of {progress['batches_total']:,}"
        broken = run.exactness and run.exactness["status"] == "broken"
        return [line + ".", *facts(_exactness(run) if broken else [])]
    return [line + f" after {duration(run.progress['compute_seconds'])} of compute.", *facts(_results(run))]


def trials(run: Run, most_rows: int = _SUMMARY_TRIALS) -> list[Text]:
    if not run.trials:
        return []
    search = run.to_json()
    parts = display.trial_table(search, most_rows), display.trial_failures(search)
    return [line for part in (*parts, display.repeats_table(search, most_rows)) if part for line in (*part, Text())]


def advice(run: Run, run_args: str) -> list[Text]:
    if run.search:
        return [Text(f"It is a trial of the search {run.search}.")]
    if run.status == "paused":
        hours = run.spec["limits"]["compute_hours"]
        spent = hours and run.progress["compute_seconds"] >= hours * 3600 - 0.001
        more = f" --set limits.compute_hours={2 * hours:g}" if spent else ""
        return [Text(f"Continue with: steptrain resume {run_args}{more}")]
    if run.error and run.error["code"] == "no_result":
        return facts([("details", f"steptrain show {run_args}"), ("once fixed", "start a new search")])
    if run.status == "failed":
        rows = [("details", f"steptrain logs {run_args}"), ("try again", f"steptrain resume {run_args}")]
        if run.spec.get("code") and not run.spec.get("search"):
            rows.append(("with fixed code", f"steptrain resume {run_args} --code PROJECT_FOLDER"))
        return facts(rows)
    return []


def details(run: Run) -> list[Text]:
    waiting = run.to_json().get("waiting")
    is_busy = run.status == "running" or waiting
    rows: list[Row] = [("progress", display.describe(run.to_json()).strip())] if is_busy else []
    if waiting and waiting["reason"] == "unknown" and not run.search:
        rows.append(("if this lasts", "it goes on by itself within minutes, or at once with `steptrain resume`"))
    rows.append(("created", _local_time(run.created_at) + (f" by {run.owner}" if run.owner else "")))
    rows += _place_in_search(run)
    if run.parent:
        rows.append(("forked from", f"{run.parent['id']} at {run.parent['checkpoint']}"))
    rows += (("warning", Text(one_line(warning), "yellow")) for warning in run.warnings)
    spec = [(key, _flow(value)) for key, value in in_effect(run.spec).items() if _flow(value) and key != "version"]
    lines = [summary(run)[0], *facts([*_results(run), *rows]), Text(), *trials(run, _DETAILS_TRIALS)]
    lines += [Text("Spec", "bold"), *facts(spec)]
    if run.error and run.error.get("traceback"):
        lines += [Text(), Text(printable(run.error["traceback"]).rstrip())]
    return lines


def verdict(verified: Json) -> Text:
    if not verified["exact"]:
        cause = printable(verified["cause"])
        return Text.assemble(("Not exact", "bold red"), f": batch {verified['batch']} is the first to differ. {cause}")
    cuts = f"with {plural(len(verified['cuts']), 'cut')}, each to a new process"
    return Text.assemble(("Exact", "green"), f": {verified['batches']:,} batches gave the same bits uncut and {cuts}.")


def evaluation(scored: Json) -> list[Text]:
    heading = f"Checkpoint {scored['checkpoint']} of run {scored['run']}, on {scored['samples']:,} {scored['split']}"
    rows: list[Row] = [
        _metric(split, name, value) for split, means in scored["metrics"].items() for name, value in means.items()
    ]
    lines = [Text(one_line(f"{heading} samples:")), *facts(rows)]
    if 0 < len(per_class := scored["per_class"] or []) <= _MAX_CLASS_ROWS:
        rows = [
            (one_line(each["label"]), _percent(each["precision"]), _percent(each["recall"]), f"{each['samples']:,}")
            for each in per_class
        ]
        lines += [Text(), *table(("CLASS", "PRECISION", "RECALL", "SAMPLES"), rows)]
    return lines


def run_table(runs: list[Run]) -> list[Text]:
    def row(run: Run) -> Row:
        name = Text(one_line(run.name))
        if name.cell_len > _NAME_CELLS:
            name.truncate(_NAME_CELLS - 3)
            name += "..."
        epochs = str(run.result["total_epochs"] if run.result else run.progress["epoch"])
        epochs += "" if run.spec.get("batches") else f"/{run.spec['epochs']}"
        if "trials_total" in run.progress:
            epochs = f"{run.progress['trials_done']}/{run.progress['trials_total']} trials"
        accuracy = metric_value("accuracy", run.result["accuracy"] if run.result else None)
        loss, best = number(run.progress["loss"]), run.to_json().get("monitored")
        monitored = f"{metric_value(best['metric'], best['value'])} {best['metric']}" if best else "-"
        state = status(run.status) + Text(" (waiting)" if run.to_json().get("waiting") else "", "yellow")
        return run.id, name, state, epochs, loss, accuracy, monitored, _local_time(run.created_at)[:-3]

    return table(("ID", "NAME", "STATUS", "EPOCHS", "LOSS", "ACCURACY", "MONITORED", "CREATED"), [*map(row, runs)])


def comparison(compared: Json) -> list[Text]:
    settings = [(key, *map(shown_value, values)) for key, values in compared["settings"].items()]
    results: list[Row] = [("status", *map(status, compared["status"]))]
    results += ((name, *(metric_value(name, each) for each in values)) for name, values in compared["results"].items())
    results += ((name, *(f"{each:,}" for each in compared[name])) for name in ("epochs", "batches"))
    results.append(("compute", *map(duration, compared["compute_seconds"])))
    results.append(("weights", *((each or "-")[:16] for each in compared["weights_sha256"])))
    between = [Text(word, "bold") for word in ("RESULT", *compared["runs"])]
    if not settings:
        return [Text("The settings are the same."), Text(), *table(["RESULT", *compared["runs"]], results)]
    return table(["SETTING", *compared["runs"]], [*settings, [""], between, *results])


def checkpoint_table(checkpoints: list[Json]) -> list[Text]:
    def row(checkpoint: Json) -> Row:
        # The kind "best" says why it was saved, and a later one may be better.
        kind = "improved" if checkpoint["kind"] == "best" else checkpoint["kind"]
        kind += f" ({checkpoint['cause']})" if checkpoint["cause"] else ""
        note = ", ".join(filter(None, ["best" if checkpoint["best"] else None, checkpoint["note"]]))
        position = f"{checkpoint['epoch']:,}", f"{checkpoint['batch']:,}"
        size = decimal(checkpoint["size_bytes"])
        return checkpoint["id"], *position, kind, size, _local_time(checkpoint["created_at"]), note

    return table(("ID", "EPOCH", "BATCH", "KIND", "SIZE", "CREATED", ""), [*map(row, checkpoints)])


def log_line(line: Json) -> Text:
    level = one_line(line["level"]).lower()
    return Text.assemble(
        (_local_time(line["time"]), "dim"),
        (f" {level:7} ", _LEVEL_STYLES.get(level, "dim")),
        # Indented, so that a line of a message cannot pass for a line of the log.
        printable(display.without_colours(line["message"])).rstrip().replace("\n", "\n    "),
    )


def _results(run: Run) -> list[Row]:
    if not (result := run.result):
        return _exactness(run)
    epochs = str(result["total_epochs"]) + (" (stopped early)" if result["stopped_early"] else "")
    rows: list[Row] = [
        _metric(split, name, value)
        for split, means in result["metrics"].items()
        for name, value in means.items()
        if name != "loss" or "accuracy" not in means
    ]
    if winner := next((trial for trial in run.trials or [] if trial["id"] == result["best_trial"]), None):
        rows.insert(0, ("best trial", f"{winner['id']}: {display.describe_trial(run.to_json(), winner)}"))
    else:
        epochs += f", in {plural(len(run.steps), 'step')}"
    rows += [("final loss", number(result["final_loss"])), ("epochs", epochs)]
    if winner and (best := run.to_json().get("monitored")):  # `result.best` is only the winner's best epoch
        value = metric_value(best["metric"], best["value"])
        rows.append(("best", f"{best['metric']} {value}, by each trial's last value"))
    elif best := result["best"]:
        rows.append(
            ("best", f"{best['metric']} {metric_value(best['metric'], best['value'])} at epoch {best['epoch']}")
        )
    return [*rows, ("weights", f"sha256 {result['weights_sha256'][:16]}"), *_exactness(run)]


def _metric(split: str, name: str, value: float | None) -> Row:
    return one_line(f"{split} {name}"), Text(metric_value(name, value), "bold" if name == "accuracy" else "")


def _place_in_search(run: Run) -> list[Row]:
    if not (trial := run.to_json().get("trial")):
        return [("trial of", run.search)] if run.search else []
    outcome = {True: "which it won", False: "which it did not win", None: "which has no winner yet"}[trial["won"]]
    values = ", ".join(f"{key} {shown_value(value)}" for key, value in leaves(trial["hyperparameters"]))
    return [("trial of", f"{run.search}, {outcome}"), ("hyperparameters", values)]


def _exactness(run: Run) -> list[Row]:
    match run.exactness:
        case {"status": "broken", "batch": batch, "cause": cause}:
            return [("exactness", Text(one_line(f"broken at batch {batch}. {cause}"), "bold red"))]
        case {"status": "verified", "checks": checks}:
            return [("exactness", f"verified at {plural(checks, 'resume')}")]
        case {"status": "unchecked"}:
            return [("exactness", "unchecked, since no resume has been compared")]
    return []  # the host is of an earlier release


def _flow(value: object) -> str:
    """Format part of a spec on one line, without the keys that are unset."""
    if isinstance(value, dict):
        pairs = [f"{key}: {shown}" for key, item in value.items() if (shown := _flow(item))]
        return f"{{{', '.join(pairs)}}}" if pairs else ""
    return "" if value in (None, []) else value if isinstance(value, str) else json.dumps(value)


def _local_time(timestamp: str) -> str:
    return datetime.fromisoformat(timestamp).astimezone().strftime("%Y-%m-%d %H:%M:%S")


def _percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.2%}"
