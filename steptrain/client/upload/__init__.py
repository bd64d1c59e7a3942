"""Uploading the local code, data and weights that a spec names."""
