"""What a module finds as `self.logger`."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

from steptrain.system.scratch import new_scratch_folder
from steptrain.training.adapters.lightning.package import unsupported
from steptrain.training.adapters.lightning.reporting import Reporting
from steptrain.training.adapters.tensorboard import SummaryWriter
from steptrain.training.recipes.context import RecipeContext


class Logger:
    """Stands in for Lightning's default, the TensorBoardLogger."""

    name, version = "steptrain", 0

    def __init__(self, context: RecipeContext, reporting: Reporting, log_image: Callable[[str, Any], None]) -> None:
        self.experiment = SummaryWriter("Lightning", reporting.log_scalar, log_image)
        self._context = context
        self._folder: Path | None = None
        self._seen: dict[Path, tuple[int, int]] = {}

    @property
    def log_dir(self) -> str:
        """It is empty whenever the module is built."""
        self._folder = self._folder or new_scratch_folder()
        return str(self._folder)

    save_dir = root_dir = log_dir

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        for name, value in metrics.items():
            self.experiment.add_scalar(name, value)

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """The run's spec has them."""

    def keep_files(self) -> None:
        """Give what has been written to `log_dir` to the checkpoint that is being made."""
        for name, file in self._changed_files():
            with self._context.logbook.open(self._context.cursor.batch, None):
                self._context.logbook.add_file(name, file)

    def warn_of_lost_files(self, stage: str) -> None:
        """Call after a stage that no checkpoint follows."""
        if any(self._changed_files()):
            self._context.warn(f"The files that the {stage} stage writes to log_dir are not kept.")

    def forget_files(self) -> None:
        """Call before such a stage. Those that building the module wrote have been kept in training."""
        list(self._changed_files())

    def _changed_files(self) -> Iterator[tuple[str, Path]]:
        if self._folder is None:
            return
        for file in sorted(filter(Path.is_file, self._folder.rglob("*"))):
            status = file.stat()
            if self._seen.get(file) != (stamp := (status.st_mtime_ns, status.st_size)):
                self._seen[file] = stamp
                yield file.relative_to(self._folder).as_posix()[-100:], file

    def __getattr__(self, name: str) -> NoReturn:
        raise unsupported(f"logger.{name}")
