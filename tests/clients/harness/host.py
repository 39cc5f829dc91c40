"""What the host allows the tests' processes to do."""

import ctypes
import errno

SYS_IO_URING_SETUP = 425


def allows_io_uring() -> bool:
    # The call has no parameters to read, so it fails with EFAULT if it gets past seccomp and the sysctl.
    ctypes.CDLL(None, use_errno=True).syscall(SYS_IO_URING_SETUP, 1, None)
    return ctypes.get_errno() == errno.EFAULT
