"""The function app as Flex may run it: each activity gets a new process and an empty disk, which go when it ends.

A script. With no argument it is the host, which keeps only the orchestrators and the HTTP functions. With an
activity's name it is that activity's instance: the payload comes on stdin, and the result leaves on stdout.
"""

import functools
import json
import os
import subprocess
import sys
import tempfile
import threading
from dataclasses import replace
from pathlib import Path
from unittest import mock

from steptrain.embedded.home import Address, Home
from steptrain.host import Host
from steptrain.host.app import load_app
from steptrain.system.installation import app_root

KEY = "a-key-that-guards-nothing"


def own_disk(folder):
    """Make a home and a temporary folder in `folder`, and return the variables that send a process there."""
    home, temporary = folder / "home", folder / "tmp"
    home.mkdir(parents=True)
    temporary.mkdir()
    homes = dict.fromkeys(["HOME", "USERPROFILE", "XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME"], str(home))
    return homes | dict.fromkeys(["TMPDIR", "TEMP", "TMP", "STEPTRAIN_CACHE_DIR"], str(temporary))


def call_on_a_new_instance(name, payload):
    with tempfile.TemporaryDirectory(prefix="instance-") as disk:
        environ = os.environ | own_disk(Path(disk))
        command = [sys.executable, "-P", __file__, name]
        return json.loads(subprocess.check_output(command, input=json.dumps(payload).encode(), cwd=disk, env=environ))


def load_scattered_app(root):
    app = load_app(root)
    elsewhere = {
        key: replace(activity, code=functools.partial(call_on_a_new_instance, activity.name))
        for key, activity in app.activities.items()
        if not activity.client_parameters
    }
    return replace(app, activities={**app.activities, **elsewhere})


def be_the_host():
    home = Home.from_environment()
    home.create()
    host = Host(app_root(), home.database, key=KEY)
    with mock.patch("steptrain.host.lifecycle.load_app", load_scattered_app):
        host.start()
    home.publish(Address(host.url, os.getpid(), str(home.path), False, "", ""), KEY)
    threading.Event().wait()


def be_an_instance(name):
    sys.path.insert(0, str(app_root()))
    print(json.dumps(load_app(app_root()).activity(name).code(json.load(sys.stdin))))


if __name__ == "__main__":
    if sys.argv[1:]:
        be_an_instance(sys.argv[1])
    else:
        be_the_host()
