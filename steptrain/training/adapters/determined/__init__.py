"""Runs Determined's PyTorchTrial as a Recipe. docs/determined.md lists what it covers."""
