"""Starts a plan's process as a fork of one that has imported torch, which saves most of a short plan's time.

The fork enters the whole sandbox by itself, as a new process does. Only seccomp's filter is inherited, from the
server, and its calls go to the guards of the plan that is running. But modules are imported ahead of the redirect, so
a function that one of them holds as a default argument, as `tempfile` does `os.unlink`, stays the real one.
"""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from oomkit.check import environment
from oomkit.check.child.sandbox import seccomp

MAX_MESSAGE = 2**17


class ForkServer:
    """The tests' side. `start` takes the place of `oomkit.check.process._start`."""

    def __init__(self, folder):
        (folder / "tmp").mkdir()
        self._guards = None
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        variables = environment.variables(folder) | {"PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-P", __file__, str(theirs.fileno())]

        def start():
            return subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])

        with theirs:
            self._server = seccomp.start_watched(start, lambda call: self._guards(call) if self._guards else 0)
        assert self._channel.recv(MAX_MESSAGE) == b"ready"

    def start(self, job, scratch, sink, guards):
        self._guards = guards
        request = {"scratch": str(scratch), "cwd": str(Path.cwd()), "variables": environment.variables(scratch)}
        stdout = 1 if job.show_output else sink.fileno()
        socket.send_fds(self._channel, [json.dumps(request).encode()], [stdout, sink.fileno()])
        return _Fork(self._channel)

    def close(self):
        self._channel.close()
        self._server.wait()


class _Fork:
    """As much of `subprocess.Popen` as a plan uses."""

    def __init__(self, channel):
        self._channel = channel
        self.pid = int(channel.recv(MAX_MESSAGE))
        self.returncode = None

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self._channel], [], [], timeout)[0]:
            self.returncode = int(self._channel.recv(MAX_MESSAGE))
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired("a plan", timeout)

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):  # it has just ended
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def serve(channel):
    """Fork for each request, and report the fork's id and then its exit status. Only a fork returns."""
    channel.send(b"ready")
    while True:
        message, outputs, _, _ = socket.recv_fds(channel, MAX_MESSAGE, 2)
        if not message:
            os._exit(0)
        pid = os.fork()
        if pid == 0:
            return json.loads(message), outputs
        for output in outputs:
            os.close(output)
        channel.send(b"%d" % pid)
        _, status = os.waitpid(pid, 0)
        channel.send(b"%d" % os.waitstatus_to_exitcode(status))


if __name__ == "__main__":
    import oomkit.check.child.run  # noqa: F401
    from oomkit.check.child.main import main
    from oomkit.memory.internals import import_lazy_modules

    import_lazy_modules()
    with socket.socket(fileno=int(sys.argv[1])) as channel:
        request, (stdout, stderr) = serve(channel)
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["variables"])
    tempfile.tempdir = None  # so that it is read from those variables
    main(request["scratch"])
