"""The orchestration engine: history in SQLite, replay, and the tasks and timers that follow from it."""
