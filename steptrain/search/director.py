"""What SearchActivity does: read the trials' reports, decide, and say which are to train next.

It works from the store alone. So a first call, a duplicate, and one after a crash or a pause all take the same path.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from steptrain.errors import SteptrainError, UnavailableError
from steptrain.runs import catalog, heartbeat, lifecycle, logs
from steptrain.runs.catalog import RunRecord
from steptrain.runs.heartbeat import Heartbeat
from steptrain.runs.lifecycle import Failure, Leg, Transition
from steptrain.runs.records import RunFolder
from steptrain.search import trial_runs
from steptrain.search.blame import blame_for, earlier_failures
from steptrain.search.board import Board, Trial, newest_board, next_board, ranked, save_board
from steptrain.search.searchers import brackets_of, search_warnings
from steptrain.search.trial_runs import TrialRun
from steptrain.settings import Settings
from steptrain.steps import generations, limits
from steptrain.steps.generations import first_plan
from steptrain.steps.payloads import RunRef, SearchRequest, SearchResult, StepResult

_MAX_WARNINGS = 20
# How often a trial that has used up its attempts in an outage is started again, before the search fails.
_OUTAGE_RESTARTS = 3


@dataclass
class _TrialError(Exception):
    """A trial's failure that fails the whole search."""

    failure: Failure


def direct(settings: Settings, request: SearchRequest) -> StepResult:
    folder, ref = RunFolder(settings.store, request.run.nonce), request.run
    try:
        transition, record = lifecycle.current(folder), catalog.find(settings.store, ref.id)
        if record is None or record.nonce != ref.nonce or not generations.is_wanted(transition, ref):
            return generations.last_result(transition, ref)
        if transition.spec.search is None:
            return StepResult(status="failed", error=Failure(code="invalid_input", message=f"{ref.id} is no search"))
        director, reply = _Director(settings, record, transition), None
        try:
            reply = director.advance(request)
        except UnavailableError:
            raise
        except _TrialError as error:
            director.end("failed", error=error.failure)
        except SteptrainError as error:
            director.end("failed", error=Failure.of(error))
        # Look again: whoever stopped the search meanwhile may have missed the trials that were just begun.
        transition = lifecycle.current(folder)
        if reply is not None and generations.is_wanted(transition, ref):
            return reply
        trial_runs.settle_trials(settings.store, record, director.board)
        return generations.last_result(transition, ref)
    except SteptrainError as error:
        return StepResult.of_error(error)


class _Director:
    def __init__(self, settings: Settings, record: RunRecord, transition: Transition) -> None:
        self._settings, self._record, self._generation = settings, record, transition.generation
        self._spec, self._search = transition.spec, transition.spec.searching
        self._brackets = brackets_of(transition.spec)
        self._folder = RunFolder(settings.store, record.nonce)
        self.board = Board()

    def advance(self, request: SearchRequest) -> SearchResult | None:
        """Return the next wave, or None if the search has ended."""
        for each in request.gave_up:
            failure = Failure(code="gave_up", message=each.message)
            trial = RunFolder(self._folder.store, each.run.nonce)
            lifecycle.end(trial, each.run.generation, "failed", error=failure, cause=each.code)
        while True:
            self.board = newest_board(self._folder)
            for number in self.board.ended:
                self._run(number).complete(len(self.board.trials[number - 1].metrics) - 1)
            for number in self.board.dropped:
                self._run(number).drop_checkpoints()
            if self.board.is_decided:
                return self._conclude()
            reports = {trial.number: self._report(trial) for trial in self.board.running}
            if waiting := [trial for trial in self.board.running if reports[trial.number] is None]:
                # The longest first, so that the wave's end leaves few cores idle.
                waiting.sort(key=lambda trial: -self._brackets[trial.bracket].rungs[len(trial.metrics)])
                return self._begin(waiting[: self._search.wave_size])
            self._decide({number: report for number, report in reports.items() if report is not None})

    def end(self, state: lifecycle.State, **details: object) -> None:
        lifecycle.end(self._folder, self._generation, state, **details)

    def _run(self, number: int) -> TrialRun:
        return TrialRun(self._folder.store, self._record, number)

    def _report(self, trial: Trial) -> lifecycle.RungReport | None:
        run, rung = self._run(trial.number), len(trial.metrics)
        if report := lifecycle.read_rung(run.folder, rung):
            return report
        transition = lifecycle.current(run.folder)
        if transition is None or transition.state != "failed" or not self._counts_against(run, transition):
            return None
        # The batches of its last rung, since those of its last checkpoint depend on the clock.
        lifecycle.write_rung(run.folder, rung, lifecycle.RungReport(batches=trial.batches, error=transition.error))
        return lifecycle.read_rung(run.folder, rung)

    def _counts_against(self, run: TrialRun, failed: Transition) -> bool:
        """True if the trial has lost, False if it is to start again. Otherwise the search fails, and can be resumed."""
        blame = blame_for(failed)
        if blame == "trial":
            return True
        if failed.error is None or failed.leg is None or failed.leg.search_generation != self._generation:
            return False  # the search has been resumed since, so the cause may have been fixed
        message, earlier = f"trial {run.id}: {failed.error.message}", earlier_failures(run.folder, failed)
        if blame == "outage" and earlier.count(self._generation) < _OUTAGE_RESTARTS:
            logs.write(self._folder, [logs.line("warning", f"Starting again after an outage: {message}")])
            return False
        if blame == "unclear" and earlier:
            logs.warn(self._folder, f"Trial {run.id} ranks last, as it failed again after a resume. It might have won.")
            return True
        if blame == "unclear":
            message += "\nResume the search to try it again. If it fails again, it ranks last and the search goes on."
        raise _TrialError(failed.error.model_copy(update={"message": message}))

    def _decide(self, reports: dict[int, lifecycle.RungReport]) -> None:
        spent = {number: self._run(number).spent_seconds() for number in reports}
        board = next_board(self._spec, self.board, reports, spent)
        for warning in self._warnings([trial for trial in self.board.running if not trial.metrics]):
            logs.warn(self._folder, warning)
        save_board(self._folder, board)
        if lines := [logs.line("info", self._describe(board.trials[number - 1])) for number in sorted(reports)]:
            logs.write(self._folder, lines)

    def _warnings(self, trials: list[Trial]) -> Iterator[str]:
        """Yield the trials' warnings, each once. Most are the same in every trial."""
        if self.board.wave == 0:
            yield from search_warnings(self._spec)
        room = _MAX_WARNINGS - len(self._folder.names("warnings"))
        found = (warning for trial in trials if room > 0 for warning in logs.warnings(self._run(trial.number).folder))
        yield from list(dict.fromkeys(found))[:room]

    def _describe(self, trial: Trial) -> str:
        if trial.state == "failed":
            return f"Trial {trial.number} failed: {trial.error}"
        verdict = {"running": "goes on", "stopped": "is stopped", "completed": "is completed"}[trial.state]
        metric = "not finite" if trial.metric is None else f"{trial.metric:.6g}"
        return f"Trial {trial.number} {verdict} at batch {trial.batches}: {self._search.metric} {metric}."

    def _begin(self, trials: list[Trial], *, final: bool = False) -> SearchResult | None:
        spent, left = self._account(trials)
        if left <= 0:
            self.end("paused", cause="compute_limit")
            return None
        plans = []
        for trial in trials:
            run, lengths = self._run(trial.number), self._brackets[trial.bracket].rungs
            rung = len(trial.metrics) - 1 if final else len(trial.metrics)
            leg = Leg(
                rung=rung,
                length=lengths[rung] if rung < len(lengths) - 1 else None,
                metric=self._search.metric,
                final=final,
                search_generation=self._generation,
                compute_seconds=None if math.isinf(left) else spent[trial.number] + left / len(trials),
            )
            if (transition := run.begin(self._spec, trial, leg)) is not None:
                ref = RunRef(id=run.id, nonce=run.folder.nonce, generation=transition.generation)
                plans.append(first_plan(run.folder, transition, ref, trial=True))
        ended = len(self.board.trials) - len(self.board.running)
        counts = {"wave": self.board.wave, "trials_done": ended, "trials_total": self._search.trial_count}
        return SearchResult(status="continue", wave=plans, standing=counts)

    def _account(self, trials: list[Trial]) -> tuple[dict[int, float], float]:
        """Return the seconds that each trial has used, and those left. The search's heartbeat gets the sum."""
        spent = {trial.number: trial.compute_seconds for trial in self.board.trials}
        spent |= {trial.number: self._run(trial.number).spent_seconds() for trial in [*self.board.running, *trials]}
        beat = Heartbeat(generation=self._generation, step=self.board.wave, compute_seconds=sum(spent.values()))
        heartbeat.write(self._folder, beat)
        return spent, limits.limit_seconds(self._spec, self._settings) - beat.compute_seconds

    def _conclude(self) -> SearchResult | None:
        """Evaluate the winner, and make its result the search's."""
        winner = ranked(self._spec, self.board.trials)[0]
        run = self._run(winner.number)
        transition = lifecycle.current(run.folder)
        if winner.metric is None:
            cause = winner.error or f"its {self._search.metric} was not finite"
            message = f"no trial gave a result. Trial {run.id}: {cause}"
            traceback = transition.error.traceback if transition and transition.error else None
            raise _TrialError(Failure(code="no_result", message=message, traceback=traceback))
        if transition is not None and transition.state == "failed":
            self._counts_against(run, transition)  # a winner's never does, but it may fail the search
        if transition is None or transition.result is None or transition.leg is None or not transition.leg.final:
            return self._begin([winner], final=True)
        self._account([winner])
        for warning in logs.warnings(run.folder):
            logs.warn(self._folder, warning)
        if failed := [trial for trial in self.board.trials if trial.state == "failed"]:
            first = f"The first was trial {failed[0].number}: {failed[0].error}"
            logs.warn(self._folder, f"{len(failed)} of {len(self.board.trials)} trials failed, and rank last. {first}")
        logs.write(self._folder, [logs.line("info", f"Trial {winner.number} wins.")])
        self.end("completed", result=transition.result.model_copy(update={"best_trial": run.id}))
        return None
