"""Says why a connection failed, without the HTTP libraries' own messages, which can quote a signed URL."""

from collections.abc import Iterator


def timed_out(error: BaseException) -> bool:
    return any(isinstance(cause, TimeoutError) for cause in _causes(error))


def explain(error: BaseException) -> str:
    if timed_out(error):
        return "it did not answer in time"
    reasons = (cause.strerror for cause in _causes(error) if isinstance(cause, OSError))
    return next((reason for reason in reasons if isinstance(reason, str)), "the connection broke")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        # The Azure SDK keeps the cause in an attribute of its own.
        error = getattr(error, "inner_exception", None) or error.__cause__ or error.__context__
