"""Optimizations that rely on torch's internals. docs/performance.md gives the measured gain of each."""
