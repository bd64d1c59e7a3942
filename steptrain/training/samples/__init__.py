"""Samples that can be fetched by index, and cutting them into batches."""
