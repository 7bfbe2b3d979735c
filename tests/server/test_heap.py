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

COLLECTIONS_DURING_AND_AFTER = """
import gc
from tokometer.heap import long_lived_objects

collections = []
with long_lived_objects():
    gc.callbacks.append(lambda *_: collections.append(1))
    lasting = [[] for _ in range(100_000)]
    print(len(collections), end=" ")
print(gc.get_freeze_count() > len(lasting), end=" ")
later = [[] for _ in range(100_000)]
print(len(collections) > 0)
"""


def test_the_collector_passes_over_long_lived_objects_and_goes_on_afterwards():
    said = subprocess.check_output([sys.executable, "-c", COLLECTIONS_DURING_AND_AFTER], text=True)
    assert said == "0 True True\n"


def test_a_freed_body_goes_back_to_the_system_while_a_later_one_is_held():
    kept_bytes = int(subprocess.check_output([sys.executable, "-c", BODIES_COME_AND_GO]))
    assert kept_bytes < 2 * 8_000_000
