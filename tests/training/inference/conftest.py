from tests.support.trained_runs import (  # noqa: F401
    desk,
    digits_run,
    letters_run,
    photo_run,
    server,
    train,
    unbroken_letters_run,
)
