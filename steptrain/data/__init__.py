"""Readers that turn files into samples and labels. No torch."""
