"""Starts the host's parts on a thread of their own, and stops them in reverse order."""

import asyncio
import concurrent.futures
import os
import secrets
import sys
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path

from azure.durable_functions.models.utils import http_utils

from steptrain.errors import ConflictError, SettingError
from steptrain.host.app import Invoker, load_app
from steptrain.host.engine.database import Database
from steptrain.host.engine.dispatcher import Engine
from steptrain.host.engine.harsh import HarshEngine
from steptrain.host.harshness import read_harshness
from steptrain.host.http.gateway import Gateway
from steptrain.host.http.harsh import HarshManagement
from steptrain.host.http.listener import is_loopback, listen, serving, url_of
from steptrain.host.http.management import Management
from steptrain.host.idleness import Idleness
from steptrain.system.host_config import read_host_config

_sdk_session_in_use = threading.Lock()


class Host:
    """Runs the function app in `app_root`. All methods are safe to call from any thread but the host's own.

    `key` guards /admin, and everything else too unless `bind` is a loopback address. Port 0 picks a free port.
    On loopback too it guards /api/NAME/... for each lower-case NAME in `keyed_routes`.
    """

    def __init__(
        self,
        app_root: Path,
        database: Path,
        *,
        key: str,
        bind: str = "127.0.0.1",
        port: int = 0,
        keyed_routes: frozenset[str] = frozenset(),
    ) -> None:
        self.stop_requested = threading.Event()
        self._app_root = app_root.resolve()
        self._database = database
        self._key = key
        self._keyed_routes = keyed_routes
        self._bind = bind
        self._port = port
        self._idleness = Idleness()
        self._thread: threading.Thread | None = None
        self._url: concurrent.futures.Future[str] = concurrent.futures.Future()
        self._stopping: concurrent.futures.Future[None] = concurrent.futures.Future()

    @property
    def url(self) -> str:
        if not self._url.done():
            raise RuntimeError("the host has not been started")
        return self._url.result()

    def start(self) -> None:
        """Return once the host is listening, or raise a SteptrainError that says why it cannot."""
        if self._thread is not None:
            raise RuntimeError("a Host starts only once")
        self._thread = threading.Thread(target=self._run, name="host", daemon=True)
        self._thread.start()
        try:
            self._url.result()
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        """Stop promptly. Running activities are abandoned, and delivered again at the next start."""
        if self._thread is not None:
            with suppress(concurrent.futures.InvalidStateError):
                self._stopping.set_result(None)
            self._thread.join()

    def busy(self) -> bool:
        """Whether an orchestration is pending or running, or an activity is executing."""
        return self._idleness.busy()

    def idle_seconds(self) -> float:
        """How long ago the host was last busy or served a request, not counting those to /admin."""
        return self._idleness.idle_seconds()

    def _run(self) -> None:
        # Not asyncio.run(), which at its end waits for every thread that a function has started.
        with closing(asyncio.new_event_loop()) as loop:
            try:
                loop.run_until_complete(self._serve())
            except BaseException as error:
                if self._url.done():
                    raise
                self._url.set_exception(error)

    async def _serve(self) -> None:
        if not self._key:
            raise SettingError("the host's key must not be empty", field="key")
        config, harshness = read_host_config(self._app_root, os.environ), read_harshness(os.environ)
        async with AsyncExitStack() as stack:
            public = stack.enter_context(listen(self._bind, self._port))
            rpc = stack.enter_context(listen("127.0.0.1", 0))
            database = stack.enter_context(closing(Database(self._database, self._idleness)))
            await stack.enter_async_context(_sdk_session())
            stack.push_async_callback(_cancel_other_tasks)
            stack.enter_context(_importable(self._app_root))
            app = load_app(self._app_root)

            url, loopback, rpc_token = url_of(public), is_loopback(public), secrets.token_hex(16)
            hub = (database, app, config.hub_name, None if loopback else self._key)
            management = HarshManagement(*hub, harshness) if harshness else Management(*hub)
            binding = management.client_binding(url, f"{url_of(rpc)}/{rpc_token}/")
            invoker = Invoker(self._app_root, binding, config.function_timeout_seconds, (self._key, rpc_token))
            access = (self._key, loopback, self._keyed_routes)
            gateway = Gateway(
                url, *access, rpc_token, app, invoker, management, self._idleness, self.stop_requested, bool(harshness)
            )
            await stack.enter_async_context(serving(rpc, gateway.rpc))
            await stack.enter_async_context(serving(public, gateway.public))

            # Last to start and first to stop, so that no failure caused by stopping is ever recorded.
            work = (database, app, invoker, self._idleness, config.activity_slots)
            engine = HarshEngine(*work, harshness) if harshness else Engine(*work)
            engine.start()
            stack.push_async_callback(engine.stop)
            self._url.set_result(url)
            await asyncio.wrap_future(self._stopping)


@contextmanager
def _importable(root: Path) -> Iterator[None]:
    sys.path.insert(0, str(root))
    try:
        yield
    finally:
        with suppress(ValueError):
            sys.path.remove(str(root))


@asynccontextmanager
async def _sdk_session() -> AsyncIterator[None]:
    """Reserve the HTTP session and lock of the SDK's client. A process has one of each, tied to one event loop."""
    if not _sdk_session_in_use.acquire(blocking=False):
        raise ConflictError("another Host is running in this process: stop it first")
    try:
        http_utils._session_lock = asyncio.Lock()
        yield
    finally:
        try:
            await http_utils._close_session()
        finally:
            _sdk_session_in_use.release()


async def _cancel_other_tasks() -> None:
    if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=1)
