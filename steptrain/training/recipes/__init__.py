"""The Recipe class, and finding, building and checking a user's own."""
