"""Starts step processes, hosts and commands as forks of a server that has imported their modules already. Linux only.

Importing torch takes seconds, and most tests need it for a fraction of one. The process that a test starts becomes a
stand-in: it hands its arguments, environment and pipes to a fork, passes on signals, and ends as the fork does. If it
is killed, the kernel kills the fork. There is a server for each source tree and each environment that imports depend
on. It starts when it is first needed, and ends when its folder is removed.
"""

import contextlib
import gc
import importlib
import importlib.util
import io
import json
import os
import select
import signal
import socket
import sys
from pathlib import Path

FOLDER_VARIABLE = "PYTEST_FORKS_FOLDER"
# Further modules for step processes, separated by spaces.
MODULES_VARIABLE = "PYTEST_FORKS_MODULES"

_STEP_MODULES = {
    "steptrain.executors.local.child": "steptrain.training.work.entry",
    "steptrain.executors.child": "steptrain.training.entry",  # the first release's
}
# Not the app itself, which a host imports once its settings are in place.
_COMMAND_MODULES = ["steptrain.cli.app", "steptrain.host", "steptrain.executors.dispatch", "azure.durable_functions"]
_READ_BY_IMPORTS = (
    *("ATEN_", "CUDA_", "DNNL_", "GOMP_", "MKL_", "OMP_", "ONEDNN_", "OPENBLAS_", "NPY_", "TORCH", "PYTORCH", "HF_"),
    *("MALLOC_", "GLIBC_", "LD_", "PYTHON", "LANG", "LC_", "TZ", "HOME", "TMPDIR", "COLUMNS", "TERM", "NO_COLOR"),
    *("PATH", FOLDER_VARIABLE),
)


def hand_over():
    """Return only if this process has to do its work itself."""
    match sys.orig_argv[1:]:
        case ["-c", code, *path] if os.environ.get("PYTHONHASHSEED") == "0":  # forks would share a random seed
            modules = [entry for child, entry in _STEP_MODULES.items() if f"from {child} import main" in code]
            if modules:
                _stand_in([*modules, *os.environ.get(MODULES_VARIABLE, "").split()], path, code, ["-c", *path])
        case ["-P", "-m", "steptrain", *rest]:
            _stand_in(_COMMAND_MODULES, sys.path, _run_module("steptrain"), ["-m", *rest])
        case ["-m", "steptrain.embedded", *rest]:
            _stand_in(_COMMAND_MODULES, [str(Path.cwd()), *sys.path], _run_module("steptrain.embedded"), ["-m", *rest])


def _run_module(name):
    return f"import runpy; runpy.run_module({name!r}, run_name='__main__', alter_sys=True)"


def working_pid(pid):
    """The id of the fork that this process stands in for, or else its own."""
    with contextlib.suppress(KeyError, OSError, ValueError):
        return int(_pid_file(pid).read_text())
    return pid


def _pid_file(pid):
    started = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]  # since ids are reused
    return Path(os.environ[FOLDER_VARIABLE], f"{pid}-{started}.pid")


def _stand_in(modules, path, code, arguments):
    call = json.dumps([code, arguments, path, dict(os.environ), str(Path.cwd())]).encode() + b"\n"
    connection = _connect(modules, path)
    socket.send_fds(connection, [b"!"], [0, 1, 2])
    connection.sendall(call)
    answers = connection.makefile("rb")
    pid = int(answers.readline())
    _pid_file(os.getpid()).write_text(str(pid))
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _frame: _send(pid, number))
    os.closerange(0, 3)
    exit_code = int(answers.readline() or -signal.SIGKILL)
    if exit_code < 0:
        with contextlib.suppress(OSError):
            signal.signal(-exit_code, signal.SIG_DFL)
        os.kill(os.getpid(), -exit_code)
    os._exit(exit_code)


def _send(pid, number):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def _connect(modules, path):
    import fcntl
    import hashlib

    sys.path[:] = path
    environ = {name: value for name, value in sorted(os.environ.items()) if name.startswith(_READ_BY_IMPORTS)}
    inherited = os.sched_getaffinity(0), Path("/proc/self/ns/net").readlink()
    kind = [modules, importlib.util.find_spec("steptrain").origin, sys.executable, inherited, environ]
    address = Path(os.environ[FOLDER_VARIABLE], hashlib.sha256(repr(kind).encode()).hexdigest()[:16])
    with address.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        connection = socket.socket(socket.AF_UNIX)
        if connection.connect_ex(str(address)):
            _start_server(address, modules, path, environ)
            connection.connect(str(address))
    return connection


def _start_server(address, modules, path, environ):
    import subprocess

    address.unlink(missing_ok=True)
    code = f"import sys, forks; sys.path[:] = {path!r}; forks.serve({modules!r})"
    with socket.socket(socket.AF_UNIX) as listener, address.with_suffix(".log").open("ab") as log:
        listener.bind(str(address))
        listener.listen()
        how = {"stdin": listener, "stdout": log, "stderr": log, "cwd": "/", "start_new_session": True}
        subprocess.run([sys.executable, "-P", "-c", code], env=environ, check=True, **how)


def serve(modules):
    if os.fork():  # it is nobody's child, so a test that kills a family of processes spares it
        os._exit(0)
    listener, environ = socket.socket(fileno=os.dup(0)), dict(os.environ)
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    set_by_imports, running = dict(os.environ.items() - environ.items()), {}
    while Path(listener.getsockname()).exists():
        for ready in select.select([listener, *running], [], [], 1)[0]:
            if ready is not listener:
                pid, connection = running.pop(ready)
                os.close(ready)
                with connection, contextlib.suppress(OSError):
                    connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                continue
            connection = listener.accept()[0]
            if pid := os.fork():
                running[os.pidfd_open(pid)] = pid, connection
                continue
            listener.close()
            for descriptor, (_, other) in running.items():
                os.close(descriptor)
                other.close()
            _run(connection, set_by_imports)
            sys.exit()
    os._exit(0)


def _run(connection, set_by_imports):
    import fcntl

    os.setsid()
    for target, descriptor in enumerate(socket.recv_fds(connection, 1, 3)[1]):
        os.dup2(descriptor, target)
        os.close(descriptor)
    _reopen_streams()
    if not (line := connection.makefile("rb").readline()).endswith(b"\n"):
        os._exit(0)
    code, sys.argv, sys.path[:], environ, folder = json.loads(line)
    # Nothing more is sent, so the only event on this socket is the stand-in's death.
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)
    try:
        connection.sendall(b"%d\n" % os.getpid())
    except OSError:  # it has died already
        os._exit(0)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(set_by_imports | environ)
    # Every new process has its own random state. Python's `random` sees to that itself.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    exec(code, {"__name__": "__main__"})


def _reopen_streams():
    """Python's stream objects remember what kind of file they were opened on."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        old, mode = getattr(sys, name), "wb" if descriptor else "rb"
        raw = os.fdopen(descriptor, mode, 0 if descriptor and old.write_through else -1, closefd=False)
        new = io.TextIOWrapper(raw, old.encoding, old.errors, None, old.line_buffering, old.write_through)
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)
