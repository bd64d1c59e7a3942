"""The tests put this folder on PYTHONPATH, so every Python that they start runs this first."""

import os

import forks
import server_guard

server_guard.install()
if forks.FOLDER_VARIABLE in os.environ:
    os.fsync = lambda _descriptor: None  # only a power cut could tell the difference
    forks.hand_over()
