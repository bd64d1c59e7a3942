"""Turning exceptions into results that say whether a retry can help."""

import contextlib
import errno
import os
import re
import traceback
from collections.abc import Callable, Iterator
from typing import Literal

from steptrain.errors import SteptrainError, UnavailableError
from steptrain.runs.lifecycle import Failure
from steptrain.steps.payloads import NEEDS_NEW_PROCESS, StepResult
from steptrain.system.scratch import SCRATCH_PREFIX, without_scratch

# These keep a result well inside a message. The log gets the whole traceback.
_MAX_MESSAGE = 1500
_MAX_TRACEBACK = 6000

_DISK_ERRORS = {errno.EIO, errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.ESTALE, errno.EMFILE, errno.ENFILE}

NO_DETERMINISTIC_KERNEL = "no_deterministic_kernel"
OUT_OF_MEMORY = "out_of_memory"

_NO_DETERMINISTIC_KERNEL = " does not have a deterministic implementation"
_WRONG_SHAPE = re.compile(
    r"shape|size mismatch|must match the size|to match target|to have \d+ channels|Target \d+ is out of bounds"
)
# torch reports these as RuntimeError, or as a subclass of it.
_NO_GPU_MEMORY = re.compile(r"CUDA (?:error: )?out of memory|(?:CUBLAS|CUDNN)_STATUS_ALLOC_FAILED")
_NO_MEMORY = re.compile(r"can't allocate memory|DefaultCPUAllocator: not enough memory|std::bad_alloc")


class DivergedError(SteptrainError):
    code = "diverged"

    def __init__(self, problem: str, batch: int) -> None:
        remedy = "Lower the learning rate or clip the gradients, then resume"
        super().__init__(f"training diverged: {problem} at batch {batch}. {remedy}")


class NeedsNewProcessError(UnavailableError):
    """The executor repeats the work in a new process. It is no failure of the run."""

    code = NEEDS_NEW_PROCESS


class RaisedInBatch(Exception):
    """The model's or the recipe's code raised this exception's cause, while working on a batch."""

    def __init__(self, place: str, aftermath: str) -> None:
        self.place, self.aftermath = place, aftermath


class FailedElsewhere(Exception):
    """Another worker has failed, and has judged its own exception."""

    def __init__(self, rank: int, result: StepResult, text: str) -> None:
        self.rank, self.result, self.text = rank, result, text

    def judged(self, aftermath: str) -> tuple[StepResult, str]:
        assert self.result.error is not None
        message = f"{self.result.error.message} (on worker {self.rank})\n{aftermath}".strip()
        result = self.result.model_copy(update={"error": self.result.error.model_copy(update={"message": message})})
        return result, f"On worker {self.rank}:\n{self.text}\n{aftermath}".strip()


@contextlib.contextmanager
def blaming(place: str, aftermath: Callable[[], str] = str) -> Iterator[None]:
    try:
        yield
    except SteptrainError:
        raise
    except (Exception, SystemExit) as error:
        raise RaisedInBatch(place, aftermath()) from error


def judge(error: BaseException, raised_before_at: str | None, mask: Callable[[str], str]) -> tuple[StepResult, str]:
    """The result for an exception, and the text for the run's log. `mask` hides secrets in both."""

    def clean(text: str) -> str:
        return without_scratch(mask(text)).encode(errors="replace").decode()

    if isinstance(error, SteptrainError):
        failure = Failure(code=error.code, message=clean(error.message)[:_MAX_MESSAGE])
        transient = isinstance(error, UnavailableError)
        return StepResult(status="retry" if transient else "failed", error=failure), clean(error.message)
    place, aftermath, cause = "set-up", "", error
    if isinstance(error, RaisedInBatch) and error.__cause__ is not None:
        place, aftermath, cause = error.place, clean(error.aftermath), error.__cause__
    if isinstance(cause, FailedElsewhere):
        return cause.judged(aftermath)
    if isinstance(cause, RuntimeError) and _NO_DETERMINISTIC_KERNEL in str(cause):
        kernel = clean(str(cause).partition(_NO_DETERMINISTIC_KERNEL)[0]).rpartition("\n")[2][-200:]
        message = f"torch has no deterministic kernel for {kernel}"
        return StepResult(status="retry", error=Failure(code=NO_DETERMINISTIC_KERNEL, message=message)), message
    memory = _exhausted_memory(cause)
    # An exception in a batch may come from a flaky disk or a short lack of memory, so it gets a second try.
    transient = memory is not None or (isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError))
    may_pass = transient or (cause is not error and not _WRONG_SHAPE.search(str(cause)))
    problem = str(cause)
    if memory is not None:
        problem = f"{_memory_advice(memory, in_batch=cause is not error)}\n{problem}".strip()
    summary, trace = clean(f"{type(cause).__name__} in {place}: {problem}"), clean(_traceback(cause))
    failure = Failure(
        code="exception" if memory is None else OUT_OF_MEMORY,
        message=f"{summary[:_MAX_MESSAGE]}\n{aftermath}".strip(),
        traceback=trace[-_MAX_TRACEBACK:],
    )
    retry = may_pass and place != raised_before_at
    result = StepResult(status="retry" if retry else "failed", error=failure, raised_at=place)
    cannot_import = cause is error and type(cause) in (ModuleNotFoundError, ImportError, SyntaxError)
    if cannot_import or _is_of_disk_or_network(cause):
        result = result.model_copy(update={"shared_fault": True})
    return result, f"{trace}{aftermath}".strip()


def _is_of_disk_or_network(error: BaseException) -> bool:
    """Not every OSError is: libraries also raise them for a model's name or an image that they cannot use."""
    names = " ".join(kind.__name__ for kind in type(error).__mro__)  # requests has classes of its own
    return isinstance(error, OSError) and (error.errno in _DISK_ERRORS or "Connection" in names or "Timeout" in names)


def _exhausted_memory(error: BaseException) -> Literal["machine", "GPU"] | None:
    """Whose memory ran out, if that is what the error says."""
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return "machine"
    text = str(error) if isinstance(error, RuntimeError) else ""
    return "GPU" if _NO_GPU_MEMORY.search(text) else "machine" if _NO_MEMORY.search(text) else None


def _memory_advice(memory: Literal["machine", "GPU"], *, in_batch: bool) -> str:
    less = "Lower batch_size or set micro_batch_size" if in_batch else "Build a smaller model or load less data at once"
    other = "set precision: bf16" if memory == "GPU" else "use fewer resources.workers and data.loader_workers"
    return f"the {memory} ran out of memory. {less}, {other}, or use a {memory} with more memory. Then resume."


def _traceback(error: BaseException) -> str:
    """From the first frame in the user's own code, if there is one."""
    report = traceback.TracebackException.from_exception(error)
    own = [index for index, frame in enumerate(report.stack) if os.sep + SCRATCH_PREFIX in frame.filename]
    del report.stack[: own[0] if own else 0]
    return "".join(report.format())
