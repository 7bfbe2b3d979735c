"""The exporter's routes over a ledger, in a process that can import neither the server nor PyTorch."""

import socket
import subprocess
import sys
from contextlib import contextmanager

PROGRAM = """
import asyncio, sys
sys.modules.update(dict.fromkeys(["tokometer", "tokometer_kernels", "torch", "transformers", "numpy"]))

import hypercorn.asyncio
from tokometer_exporter.ledger import Ledger
from tokometer_exporter.records import ModelFacts, ModelStatus
from tokometer_exporter.routes import create_app

ledger = Ledger(["watched"])
ledger.publish("watched", ModelStatus(ModelFacts(ctx=64), ready=sys.argv[2] == "True", loaded=True))
now = ledger.clock()
account = ledger.open("first", "watched", now - 4)
account.admit(now - 3)
account.prefill(now - 1, 10)
account.output(now - 1, 1)
account.output(now, 3)
ledger.close(account, now, "stop")

config = hypercorn.Config.from_mapping(bind=f"fd://{sys.argv[1]}")
asyncio.run(hypercorn.asyncio.serve(create_app(ledger, "1.2"), config))
"""


@contextmanager
def exporter_alone(ready=True):
    """Yields its URL. One request has ended: 10 tokens in 2 s, and 4 generated."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        command = [sys.executable, "-c", PROGRAM, str(listener.fileno()), str(ready)]
        process = subprocess.Popen(command, pass_fds=[listener.fileno()])
    with process:
        try:
            yield url
        finally:
            process.kill()
