"""The watchdog's activity. Unlike the steps it is a coroutine, since it calls the task hub."""

import azure.durable_functions as df

from orchestrators import watchdog
from steptrain.settings import current_settings
from steptrain.spec.validation import parse
from triggers import recovery
from triggers.hub import ActivityCaller

blueprint = df.Blueprint()


async def check(payload: object, client: df.DurableOrchestrationClient) -> bool:
    settings = current_settings()
    caller = ActivityCaller(client, settings, settings.store)
    await recovery.check(caller, parse(recovery.CheckRequest, payload, "the payload"))
    return True


with_client = blueprint.durable_client_input(client_name="client")(check)
blueprint.function_name(watchdog.ACTIVITY)(blueprint.activity_trigger("payload")(with_client))
