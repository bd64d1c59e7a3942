"""Opens the Azure ML backend. Its SDK is an optional extra and slow to import, so it is loaded only here."""

import sys
from importlib import import_module

from steptrain.errors import SettingError
from steptrain.executors.azureml.workspace import read_workspace
from steptrain.executors.remote.backend import Backend
from steptrain.settings import Settings


def from_settings(settings: Settings) -> Backend:
    workspace = read_workspace(settings)
    try:
        import_module("azure.ai.ml")
    except ImportError:
        raise SettingError(
            f"the host needs the azureml extra: run `{sys.executable} -m pip install azure-ai-ml`",
            field="resources.executor",
        ) from None
    from steptrain.executors.azureml.jobs import AzureMl

    return AzureMl(workspace, settings.store)
