"""Damages the files of one partition on a stopped node."""

import random
import shutil
from collections.abc import Callable
from pathlib import Path

from chaos.plan import Fault
from harness.segments import log_files

DAMAGING_FAULTS = (Fault.EMPTY, Fault.ROLL_BACK, Fault.FLIP)


def back_up(data_dir: Path, topic: str, partition: int) -> dict[str, bytes]:
    """Copies a partition's files while the node is running, so the copy may be inconsistent like a naive backup."""
    files = {}
    for path in (data_dir / f"{topic}-{partition}").iterdir():
        try:
            files[path.name] = path.read_bytes()
        except FileNotFoundError:
            continue
    return files


def inflict(
    fault: Fault, data_dir: Path, name: tuple[str, int], backup: dict[str, bytes], rng: random.Random
) -> Callable[[], bool]:
    """Damages a partition, and returns a function that says whether a flipped bit has been repaired.

    The repair of the other kinds of damage shows in the ISR.
    """
    directory = data_dir / "{}-{}".format(*name)
    if fault is Fault.FLIP:
        segment = rng.choice([log for log in log_files(data_dir, *name) if log.stat().st_size])
        sound = segment.read_bytes()
        damaged = bytearray(sound)
        damaged[rng.randrange(len(sound))] ^= 1 << rng.randrange(8)
        segment.write_bytes(damaged)
        return lambda: segment.read_bytes().startswith(sound)
    shutil.rmtree(directory)
    directory.mkdir()
    for file, content in backup.items() if fault is Fault.ROLL_BACK else ():
        (directory / file).write_bytes(content)
    return lambda: True
