"""Turns users' files into samples and labels, and packs them into shards. No torch.

`discovery` picks the reader for a path. A new format is a `Source` (see `source`), added there.
"""
