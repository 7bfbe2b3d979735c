"""Sets up and ends a process that serves HTTP: a single server, an entry point or a replica."""

import os
import resource
import sys

from tokometer_exporter.logs import configure_logging

from .heap import map_large_blocks
from .settings import Settings

MOST_OPEN_FILES = 65536
OPEN_FILES_WITHOUT_A_HARD_LIMIT = 10240
SWITCH_SECONDS = 0.001


def prepare_process(settings: Settings) -> None:
    configure_logging(settings.log_format)
    raise_open_file_limit()
    map_large_blocks()
    # The event loop gives up the GIL at each system call. A busy thread would keep it for 5 ms every time.
    sys.setswitchinterval(SWITCH_SECONDS)
    prepare_libraries()


def prepare_libraries() -> None:
    """Before they are imported."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads would take the engine's cores
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


def open_file_limit() -> int:
    """The soft limit that a server sets. Each connection takes a descriptor, and the usual is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES_WITHOUT_A_HARD_LIMIT if hard == resource.RLIM_INFINITY else min(hard, MOST_OPEN_FILES)
    return max(soft, wanted)


def raise_open_file_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_file_limit(), hard))
