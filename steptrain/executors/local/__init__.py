"""Steps that compute in child processes of the Functions worker."""
