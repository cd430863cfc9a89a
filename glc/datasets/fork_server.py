"""A multiprocessing context whose processes are forked from a private, single-threaded server.

The `fork` start method can deadlock, because a process that uses PyTorch has threads. The standard
`forkserver` method has one server for the whole program, so its signal mask and preloaded modules
belong to the application. It also runs the main script again in each process, which fails for a
script that has no `if __name__ == "__main__"` guard.
"""

import io
import multiprocessing
import os
import signal
import sys
from functools import cache
from multiprocessing import (
    context,
    forkserver,
    popen_forkserver,
    reduction,
    resource_tracker,
    spawn,
    util,
)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# The server imports these once, so that no process has to. It skips any that cannot be imported.
PRELOADED_MODULES = ["glc.engine.evaluators", "glc.video"]


@cache
def _get_server(owner_pid: int) -> forkserver.ForkServer:
    """Return the server of process `owner_pid`. A forked child cannot use its parent's."""
    server = forkserver.ForkServer()
    # On macOS, a process cannot safely fork once it has loaded system frameworks.
    server.set_forkserver_preload(PRELOADED_MODULES if sys.platform == "linux" else [])
    return server


def _start_server() -> forkserver.ForkServer:
    """Start the server unless it is running. It and its processes have STOP_SIGNALS blocked."""
    server = _get_server(os.getpid())
    resource_tracker.ensure_running()  # must come first, because it can unblock these signals
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        server.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
    return server


class _Popen(popen_forkserver.Popen):
    def _serialize_process(self, process: multiprocessing.Process) -> bytes:
        """Pickle the interpreter state and `process`, leaving out the main module."""
        interpreter_state = spawn.get_preparation_data(process.name)
        interpreter_state.pop("init_main_from_name", None)
        interpreter_state.pop("init_main_from_path", None)
        buffer = io.BytesIO()
        context.set_spawning_popen(self)
        try:
            reduction.dump(interpreter_state, buffer)
            reduction.dump(process, buffer)
        finally:
            context.set_spawning_popen(None)
        return buffer.getvalue()

    def _launch(self, process: multiprocessing.Process) -> None:
        # Early 3.14 releases fix the global start method as a side effect of the next two calls.
        start_method = multiprocessing.get_start_method(allow_none=True)
        server = _start_server()
        payload = self._serialize_process(process)
        multiprocessing.set_start_method(start_method, force=True)

        inherited_fds = self._fds  # type: ignore[attr-defined]
        self.sentinel, payload_fd = server.connect_to_new_process(inherited_fds)
        # `payload_fd` stays open: the child detects the death of its parent when it closes.
        close_fds = util.close_fds  # type: ignore[attr-defined]
        self.finalizer = util.Finalize(self, close_fds, (payload_fd, self.sentinel))
        with open(payload_fd, "wb", closefd=False) as pipe:
            pipe.write(payload)
        self.pid = forkserver.read_signed(self.sentinel)


class _Process(context.ForkServerProcess):
    _Popen = _Popen

    def start(self) -> None:
        self._environment = dict(os.environ)  # the server's copy dates from its own start
        super().start()

    def run(self) -> None:
        os.environ.clear()
        os.environ.update(self._environment)
        super().run()


class PrivateForkServerContext(context.ForkServerContext):
    """Starts processes that have STOP_SIGNALS blocked and do not import the main module."""

    Process = _Process
