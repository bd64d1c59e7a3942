"""Runs the app's orchestrators on Microsoft's in-memory backend, with activities that answer from a script.

A script for Python 3.13 and azure-functions-durable 2.x: nothing imports it. It prints a line once it listens, reads
`{"start": {id: [orchestrator, input]}, "answers": {id: [answer, ...]}}`, and prints what became of each instance.
An answer that is text is raised.
"""

import json
import sys
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

import grpc
from azure.durable_functions.internal.compat.orchestration_context import wrap_orchestrator
from durabletask.client import TaskHubGrpcClient
from durabletask.testing import InMemoryOrchestrationBackend
from durabletask.worker import TaskHubGrpcWorker

WAIT_SECONDS = 90

seen = defaultdict(lambda: {"calls": [], "statuses": [], "timers": 0, "endings": 0})


class WatchedBackend(InMemoryOrchestrationBackend):
    """Notes what passes, since continue_as_new and a reused id both wipe the history."""

    def CompleteOrchestratorTask(self, request, context):
        notes = seen[request.instanceId]
        notes["statuses"].append(json.loads(request.customStatus.value or "null"))
        notes["timers"] += sum(action.HasField("createTimer") for action in request.actions)
        notes["endings"] += sum(action.HasField("completeOrchestration") for action in request.actions)
        return super().CompleteOrchestratorTask(request, context)


def start_on_loopback(backend):
    """Left to itself it listens on every interface. Returns its address."""
    make_server, ports = grpc.server, []

    def loopback_server(*arguments, **options):
        server = make_server(*arguments, **options)
        bind = server.add_insecure_port
        server.add_insecure_port = lambda _everywhere: ports.append(bind("127.0.0.1:0"))
        return server

    with mock.patch.object(grpc, "server", loopback_server):
        backend.start()
    return f"127.0.0.1:{ports[0]}"


def stand_in(name, answers):
    def activity(context, payload):
        seen[context.orchestration_id]["calls"].append({"name": name, "payload": payload, "at": time.time()})
        answer = answers[context.orchestration_id].pop(0)
        if isinstance(answer, str):
            raise RuntimeError(answer)
        return answer

    return activity


def register_app(worker, answers):
    sys.path[0] = str(Path.cwd())
    from function_app import app

    for function in app.get_functions():
        name, kind = function.get_function_name(), function.get_trigger().get_binding_name()
        if kind == "orchestrationTrigger":
            orchestrator = wrap_orchestrator(function.get_user_function().orchestrator_function)
            orchestrator.__name__ = name
            worker.add_orchestrator(orchestrator)
        elif kind == "activityTrigger":
            activity = stand_in(name, answers)
            activity.__name__ = name
            worker.add_activity(activity)


def main():
    backend = WatchedBackend()
    address = start_on_loopback(backend)
    print(address, flush=True)
    script = json.load(sys.stdin)
    client = TaskHubGrpcClient(host_address=address)
    try:
        with TaskHubGrpcWorker(host_address=address) as worker:
            register_app(worker, script["answers"])
            worker.start()
            for instance, (name, plan) in script["start"].items():
                client.schedule_new_orchestration(name, input=plan, instance_id=instance)
            for instance in script["start"]:
                client.wait_for_orchestration_completion(instance, timeout=WAIT_SECONDS)
            for instance, notes in seen.items():
                state = client.get_orchestration_state(instance)
                notes["state"] = state.runtime_status.name
                notes["output"] = json.loads(state.serialized_output or "null")
                notes["custom_status"] = json.loads(state.serialized_custom_status or "null")
                notes["failure"] = state.failure_details and state.failure_details.message
    finally:
        backend.stop()
    print(json.dumps(seen))


if __name__ == "__main__":
    main()
