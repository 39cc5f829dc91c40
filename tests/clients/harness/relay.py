"""Carries the connections that one node opens to another, until a test cuts it."""

import socket
import threading
from contextlib import suppress


class Relay:
    def __init__(self, target: tuple[str, int]) -> None:
        self._target = target
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._is_whole = threading.Event()
        self._is_whole.set()
        threading.Thread(target=self._keep_accepting, daemon=True).start()

    def cut(self) -> None:
        """Stops relaying bytes, without closing either connection."""
        self._is_whole.clear()

    def close(self) -> None:
        self._is_whole.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _keep_accepting(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._connect, args=self._listener.accept()[:1], daemon=True).start()

    def _connect(self, near: socket.socket) -> None:
        with suppress(OSError), near, socket.create_connection(self._target) as far:
            back = threading.Thread(target=self._carry, args=(far, near), daemon=True)
            back.start()
            self._carry(near, far)
            back.join()

    def _carry(self, source: socket.socket, target: socket.socket) -> None:
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (data := source.recv(1 << 16)) and self._is_whole.wait():
                target.sendall(data)
        self._is_whole.wait()
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
