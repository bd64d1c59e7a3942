"""This machine: files, cores and memory, scratch folders, and where the app is."""
