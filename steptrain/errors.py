"""The errors that steptrain raises on purpose. Each says what happened, to what, and what to do next."""

from typing import ClassVar


class SteptrainError(Exception):
    """An error whose message is written for the user, so no traceback needs to be shown."""

    code: ClassVar[str] = "error"
    http_status: ClassVar[int] = 500

    def __init__(self, message: str, *, field: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.field = field


class InputError(SteptrainError):
    """The caller sent something wrong. `field` is its dotted path, where there is one."""

    code = "invalid_input"
    http_status = 400


class TooLargeError(InputError):
    code = "too_large"
    http_status = 413


class MediaTypeError(InputError):
    code = "unsupported_media_type"
    http_status = 415


class ForbiddenError(SteptrainError):
    """The key is missing or wrong, or the request came from a foreign web page."""

    code = "forbidden"
    http_status = 403


class NotFoundError(SteptrainError):
    code = "not_found"
    http_status = 404


class ConflictError(SteptrainError):
    """The request is well formed, but does not fit the run's present state."""

    code = "conflict"
    http_status = 409


class UnavailableError(SteptrainError):
    """A store or host cannot be used just now. The only kind of error that a retry can fix."""

    code = "unavailable"
    http_status = 503


class SettingError(SteptrainError):
    """An environment variable or host setting is missing or wrong. `field` names it."""

    code = "bad_setting"


class DataError(SteptrainError):
    """A data set is missing or cannot be read."""

    code = "bad_data"


class UnknownMetricError(InputError):
    """The spec asks for a metric that the recipe does not report."""

    code = "unknown_metric"


class UnsupportedError(InputError):
    """Users' code asks for a part of Determined that the adapter lacks."""

    code = "unsupported"


class DamagedError(SteptrainError):
    """Stored bytes are not what was written."""

    code = "damaged"
    http_status = 409


class NewerFormatError(SteptrainError):
    """Stored data was written by a later release. Unlike damaged data, it is never moved aside."""

    code = "newer_format"
    http_status = 409
