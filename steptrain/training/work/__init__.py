"""One module for each kind of activity: a step, an evaluation, a dry run, and those outside a run."""
