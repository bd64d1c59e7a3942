"""The management URLs that the host hands out: in check-status bodies and in the durableClient binding."""

import json
from dataclasses import dataclass, field
from urllib.parse import quote, urlencode

MANAGEMENT_PATH = ("runtime", "webhooks", "durabletask")


@dataclass(frozen=True)
class Links:
    hub_name: str
    key: str | None = field(repr=False)  # None where callers need none

    def for_instance(self, origin: str, instance_id: str) -> dict[str, str]:
        url = f"{_base(origin)}/instances/{quote(instance_id, safe=':')}"
        query = self._query()
        return {
            "id": instance_id,
            "statusQueryGetUri": f"{url}?{query}",
            "sendEventPostUri": f"{url}/raiseEvent/{{eventName}}?{query}",
            "terminatePostUri": f"{url}/terminate?reason={{text}}&{query}",
            "rewindPostUri": f"{url}/rewind?reason={{text}}&{query}",
            "purgeHistoryDeleteUri": f"{url}?{query}",
            "restartPostUri": f"{url}/restart?{query}",
            "suspendPostUri": f"{url}/suspend?reason={{text}}&{query}",
            "resumePostUri": f"{url}/resume?reason={{text}}&{query}",
        }

    def client_binding(self, origin: str, rpc_base_url: str) -> str:
        create = f"{_base(origin)}/orchestrators/{{functionName}}[/{{instanceId}}]"
        wait = "timeout={timeoutInSeconds}&pollingInterval={intervalInSeconds}"
        return json.dumps(
            {
                "taskHubName": self.hub_name,
                "creationUrls": {
                    "createNewInstancePostUri": f"{create}?{self._query()}",
                    "createAndWaitOnNewInstancePostUri": f"{create}?{wait}&{self._query()}",
                },
                "managementUrls": self.for_instance(origin, "INSTANCEID"),
                "baseUrl": _base(origin),
                "rpcBaseUrl": rpc_base_url,
            }
        )

    def _query(self) -> str:
        values = {"taskHub": self.hub_name, "connection": "Storage"}
        return urlencode(values if self.key is None else values | {"code": self.key}, quote_via=quote)


def _base(origin: str) -> str:
    return "/".join((origin, *MANAGEMENT_PATH))
