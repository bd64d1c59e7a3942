"""The watchdog's orchestrator: sleep until it is due, then have one check of the runs carried out.

It is apart from the runs' own orchestrations, since Durable lets none end or continue as new while a lost activity is
open. Its own activity may be lost too, so it is called again until one answers.
"""

from collections.abc import Generator
from typing import Any

import azure.durable_functions as df

from orchestrators.training import sleep

NAME = "WatchdogOrchestrator"
ACTIVITY = "WatchdogActivity"

# Bounds the history, if the store is away for days.
MAX_CALLS = 500

blueprint = df.Blueprint()


def watch(context: df.DurableOrchestrationContext) -> Generator[Any, Any, None]:
    plan: Any = context.get_input()
    if (seconds_left := plan["due"] - context.current_utc_datetime.timestamp()) > 0:
        yield sleep(context, seconds_left)
    unanswered = 0
    for _ in range(MAX_CALLS):
        # Doubling, since a check that only waits for a slot looks the same as a lost one.
        now, seconds = context.current_utc_datetime.timestamp(), min(plan["timeout_seconds"] * 2**unanswered, 24 * 3600)
        payload = {"watchdog": context.instance_id, "resumed": plan["resumed"], "queued_at": now}
        check = context.call_activity(ACTIVITY, payload | {"awaited_until": 0 if unanswered else now + seconds})
        timeout = sleep(context, seconds)
        if (yield context.task_any([check, timeout])) is timeout:
            unanswered += 1
            continue
        timeout.cancel()
        if check.result is True:
            return
        yield sleep(context, plan["retry_seconds"])


blueprint.function_name(NAME)(blueprint.orchestration_trigger(context_name="context")(watch))
