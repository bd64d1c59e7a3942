"""Steps as jobs on a Ray cluster."""
