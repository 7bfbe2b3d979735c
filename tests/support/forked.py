"""Forks a server's front from a process that has imported it already, which saves most of a start.

The fork runs the real command, with its own variables, folder and sockets. Its engines are forked too.
"""

import multiprocessing
import multiprocessing.forkserver
import os
import subprocess

from tests.support.forked_engines import fork_engines
from tokometer.cli import main

PRELOADED = ["tokometer.cli", "tokometer.serve", "tokometer.serving.model", "tokometer.engine.startup"]
STANDARD_ERROR = 2


def run_command(arguments, env, cwd, log, prepare):
    os.dup2(log.fileno(), STANDARD_ERROR)
    log.close()
    os.environ.clear()
    os.environ.update(env)
    if cwd:
        os.chdir(cwd)
    if prepare:
        prepare()
    fork_engines()
    main(arguments, prog_name="tokometer")


class Fork:
    """A `tokometer` command, with as much of `Popen` as the tests use.

    Libraries read their variables when they are imported, so those in `env` do not reach them.
    `prepare` is called in the fork, and what it changes holds in the engines too.
    """

    def __init__(self, arguments, env, cwd, prepare=None):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        reader, writer = context.Pipe(duplex=False)
        with reader, writer:
            self._process = context.Process(target=run_command, args=(arguments, env, cwd, writer, prepare))
            self._process.start()
            self.stderr = os.fdopen(os.dup(reader.fileno()))
        self.pid = self._process.pid
        self.kill = self._process.kill
        self.terminate = self._process.terminate

    def send_signal(self, number):
        if self._process.is_alive():
            os.kill(self.pid, number)

    def wait(self, seconds):
        self._process.join(seconds)
        if self._process.exitcode is None:
            raise subprocess.TimeoutExpired("tokometer", seconds)
        return self._process.exitcode
