"""What the orchestrator, the executors and the trainer share: payloads, the plan, a step's context and its attempt."""
