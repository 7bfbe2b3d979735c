import subprocess
import sys

BODIES_COME_AND_GO = """
import psutil
from tokometer.heap import map_large_blocks

map_large_blocks()
earlier_body = b" " * 16_000_000
del earlier_body
before = psutil.Process().memory_info().rss
bodies = [b" " * 8_000_000 for _ in range(16)]
del bodies[:-1]
print(psutil.Process().memory_info().rss - before)
"""


def test_a_freed_body_goes_back_to_the_system_while_a_later_one_is_held():
    kept_bytes = int(subprocess.check_output([sys.executable, "-c", BODIES_COME_AND_GO]))
    assert kept_bytes < 2 * 8_000_000
