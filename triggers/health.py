"""The host's checks of itself, for `steptrain doctor`."""

import asyncio

import azure.durable_functions as df

import steptrain
from steptrain.control import doctor
from steptrain.control.findings import Finding, Health
from triggers.web import Call, route

blueprint = df.Blueprint()

_HISTORY_SECONDS = 60


@route(blueprint, "GET", "health")
async def check_health(call: Call) -> Health:
    """Check the host's task hub, store, torch, limits and executors

    The answer is 200 whatever they find. It loads torch in a new process, so it takes seconds.
    """
    hub, findings = await asyncio.gather(_check_hub(call), asyncio.to_thread(doctor.examine, call.settings))
    hidden = [doctor.without_values(finding, call.settings) for finding in findings]
    return Health(version=steptrain.__version__, findings=[hub, *hidden])


async def _check_hub(call: Call) -> Finding:
    try:
        await asyncio.wait_for(call.durable.get_status("steptrain-doctor"), _HISTORY_SECONDS)
    except Exception:  # the SDK has no types for its errors, and their text may hold the hub's key
        return Finding(
            check="hub",
            status="broken",
            detail="Durable's task hub cannot be read.",
            remedy="See the host's log. An identity needs the roles Storage Queue and Table Data Contributor.",
        )
    return Finding(check="hub", status="ok", detail="Durable's task hub answers.")
