"""What a request changes: starting, stopping and forking runs, garbage collection, and the host's checks of itself."""
