"""Lets a front fork its engines from a process that has imported PyTorch already.

Each engine runs the real `main`, and is the front's own child, so tests can stop, kill and watch it as usual.
"""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from types import SimpleNamespace

from tokometer.engine import process
from tokometer.serving import link

ENGINE_NAME = "forked-engine"  # its command line is still the front's
PR_SET_NAME = 15
PR_SET_CHILD_SUBREAPER = 36
STANDARD_INPUT = 0


def prctl(option, value):
    assert ctypes.CDLL(None).prctl(option, value, 0, 0, 0) == 0


def run_engine(lifeline, descriptor):
    prctl(PR_SET_NAME, ENGINE_NAME.encode())
    os.dup2(lifeline, STANDARD_INPUT)
    sys.stdin = os.fdopen(STANDARD_INPUT)
    sys.argv = [process.__file__, str(descriptor)]
    process.main()


def fork_on_request(front):
    """Answers each pair of descriptors with a line that has an engine's process id, until the front goes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    while descriptors := socket.recv_fds(front, 1, 2)[1]:
        if not os.fork():  # this one ends at once, so that the front adopts the engine
            if pid := os.fork():
                front.sendall(b"%d" % pid)
                os._exit(0)
            front.close()
            run_engine(*descriptors)
        os.wait()
        front.sendall(b"\n")
        for descriptor in descriptors:
            os.close(descriptor)


class ForkedEngine:
    """As much of `Popen` as a ProcessLink uses."""

    def __init__(self, pid, stdin):
        self.pid = pid
        self.stdin = stdin
        self._status = None
        self._waiting = threading.Lock()

    def kill(self):
        if self._status is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def wait(self):
        with self._waiting:
            if self._status is None:
                self._status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self._status


def fork_engines():
    """Call it in the front before that has threads, which a fork would lose with their locks held."""
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    ours, theirs = socket.socketpair()
    if not os.fork():
        try:
            ours.close()
            fork_on_request(theirs)
        finally:
            os._exit(0)
    theirs.close()
    answers = ours.makefile()
    asking = threading.Lock()

    def start(command, stdin, pass_fds):
        reader, writer = os.pipe()
        with asking, os.fdopen(reader):
            socket.send_fds(ours, [b"?"], [reader, *pass_fds])
            return ForkedEngine(int(answers.readline()), os.fdopen(writer, "wb"))

    link.subprocess = SimpleNamespace(Popen=start, PIPE=subprocess.PIPE)
