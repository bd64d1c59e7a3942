"""Other frameworks' training code, run as a Recipe."""
