"""An ext4 file system in an image file, on a loop device. Mounting it needs root."""

import fcntl
import os
import struct
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Self

from harness.commands import run
from harness.waiting import wait_until

IMAGE_BYTES = 4 << 30
"""The image is sparse, so only what has been written takes space."""

MOUNT_OPTIONS = "loop,commit=600,noinit_itable"
"""With these options the file system writes nothing in the background, so little but a sync reaches the image."""

LOOP_DEVICE_MAJOR = 7
EXT4_IOC_SHUTDOWN = 0x8004587D
SHUTDOWN_WITHOUT_FLUSH = 2


class Activity(NamedTuple):
    """A block device's requests since it appeared."""

    finished_writes: int
    finished_discards: int
    in_flight: int


class Disk:
    def __init__(self, image: Path, mount_point: Path) -> None:
        self.image = image
        self.mount_point = mount_point

    def format(self) -> Self:
        with self.image.open("xb") as file:
            file.truncate(IMAGE_BYTES)
        # Every copy carries the used part of the journal of ext4, so that is kept small.
        run("mkfs.ext4", "-q", "-b", "4096", "-J", "size=16", "-E", "lazy_journal_init=1", self.image)
        return self

    def mount(self) -> None:
        self.mount_point.mkdir(exist_ok=True)
        run("mount", "-t", "ext4", "-o", MOUNT_OPTIONS, self.image, self.mount_point)

    def unmount(self) -> None:
        """Also frees the loop device. It does nothing if the disk is not mounted."""

        def is_unmounted() -> bool:
            return subprocess.run(["umount", self.mount_point], stderr=subprocess.DEVNULL, check=False).returncode == 0

        if self.mount_point.is_mount():
            # The kernel closes the files of a killed process's rings some time after the process has gone.
            wait_until(is_unmounted, f"{self.mount_point} to be unmounted", interval_s=0.02)

    def fail(self) -> None:
        """Makes every operation fail until the disk is mounted again, and drops what has not reached the device."""
        self._check_is_mounted()
        descriptor = os.open(self.mount_point, os.O_RDONLY)
        try:
            fcntl.ioctl(descriptor, EXT4_IOC_SHUTDOWN, struct.pack("I", SHUTDOWN_WITHOUT_FLUSH))
        finally:
            os.close(descriptor)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Makes every write hang until the block ends."""
        self._check_is_mounted()
        run("fsfreeze", "--freeze", self.mount_point)
        try:
            yield
        finally:
            run("fsfreeze", "--unfreeze", self.mount_point)

    def _check_is_mounted(self) -> None:
        """Keeps a fault from hitting the file system beneath the mount point."""
        if not self.mount_point.is_mount() or self.device[0] != LOOP_DEVICE_MAJOR:
            raise RuntimeError(f"{self.image} is not mounted on {self.mount_point}")

    def trim(self) -> None:
        """Turns the blocks of deleted files into holes, which a copy of the image need not read."""
        run("fstrim", self.mount_point)

    def copy_as_after_power_cut(self, copy: Path) -> None:
        """Copies what has reached the device, without what is only in the mounted file system's page cache.

        A killed process's last writes may still be under way, and the kernel may start writing back at any time. A copy
        that overlaps a write could hold a state that the device never had, so it is made again.
        """

        def is_copied_undisturbed() -> bool:
            before = self._activity()
            assert before.finished_writes, "the loop device does not count its writes, so a torn copy would not show"
            if before.in_flight:
                return False
            copy_image(self.image, copy)
            return self._activity() == before

        wait_until(is_copied_undisturbed, f"a copy of {self.image} that no write disturbed")

    @property
    def device(self) -> tuple[int, int]:
        """The major and minor number of the loop device."""
        number = self.mount_point.stat().st_dev
        return os.major(number), os.minor(number)

    def _activity(self) -> Activity:
        major, minor = self.device
        counters = [*map(int, Path(f"/sys/dev/block/{major}:{minor}/stat").read_text().split())]
        return Activity(finished_writes=counters[4], finished_discards=counters[11], in_flight=counters[8])


def copy_image(image: Path, copy: Path) -> None:
    # Where a file is truncated and written again, ext4 flushes it as it is closed. A new file is spared that wait.
    copy.unlink(missing_ok=True)
    run("cp", "--sparse=always", image, copy)
