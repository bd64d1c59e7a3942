"""One worker of an Azure ML job. Where there are several, Azure ML has set torch's RANK, MASTER_ADDR and the rest."""

import os
import sys

from steptrain.errors import SteptrainError
from steptrain.executors.azureml.start import RESOURCES
from steptrain.executors.remote.refusals import refusal
from steptrain.executors.remote.work import work
from steptrain.spec.schema import ResourcesSpec
from steptrain.training.workers import join_from_environment


def main() -> None:
    try:
        rank = join_from_environment(ResourcesSpec.model_validate_json(os.environ[RESOURCES]))
    except SteptrainError as error:
        sys.exit(refusal(error.code, error.message))
    work(rank)


if __name__ == "__main__":
    main()
