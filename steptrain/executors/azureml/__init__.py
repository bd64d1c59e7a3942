"""Steps as Azure ML command jobs."""
