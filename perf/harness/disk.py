"""Times a bare synced write, which is the least that a durable acknowledgement can wait for."""

import errno
import mmap
import os
import statistics
import tempfile
import time
from pathlib import Path

from .results import Sample

BLOCK_BYTES = 4096
WRITES_PER_S = 1000


def bare_synced_write(directory: Path, duration_s: float) -> Sample:
    """Returns the median time of a synced write, or an empty sample if the file system refuses direct I/O."""
    blocks = max(1, int(duration_s * WRITES_PER_S))
    with tempfile.NamedTemporaryFile(dir=directory) as file:
        # The blocks are written beforehand, so that no timed write waits for the file system to allocate one.
        file.write(os.urandom(blocks * BLOCK_BYTES))
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        try:
            descriptor = os.open(file.name, os.O_WRONLY | os.O_DIRECT | os.O_DSYNC)
        except OSError as error:
            if error.errno == errno.EINVAL:
                return {}
            raise
        try:
            return {"bare_write_p50_ms": 1e3 * statistics.median(paced_writes_s(descriptor, blocks))}
        finally:
            os.close(descriptor)


def paced_writes_s(descriptor: int, blocks: int) -> list[float]:
    """Returns the duration of each write call alone, so that a late wake-up does not count against the disk."""
    times_s = []
    # Direct I/O needs an aligned buffer, and a mapping starts on a page.
    with mmap.mmap(-1, BLOCK_BYTES) as block:
        block.write(os.urandom(BLOCK_BYTES))
        first_s = time.perf_counter()
        for index in range(blocks):
            time.sleep(max(0, first_s + index / WRITES_PER_S - time.perf_counter()))
            began_s = time.perf_counter()
            os.pwrite(descriptor, block, index * BLOCK_BYTES)
            times_s.append(time.perf_counter() - began_s)
    return times_s
