"""The Python client."""

from steptrain.client.client import Client, Run

__all__ = ["Client", "Run"]
