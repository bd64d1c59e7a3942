"""Where a step computes. `dispatch` sends it to `local` processes, or to `remote` to be run as a job.

To add an executor NAME:
1. Write `NAME/backend.py` here, with a `from_settings(settings)` that returns a `remote.backend.Backend`.
2. Add "NAME" to the values of `executor` in `spec/schema.py`.
"""
