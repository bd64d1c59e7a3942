"""What a request shows: runs, searches, curves and timelines, read from the store."""
