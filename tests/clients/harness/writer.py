"""A process that produces steadily with its library's default settings.

It is run as `PROGRAM BOOTSTRAP TOPIC`, and sends records with the keys 0, 1, 2 and so on until stdin ends. For each
it prints a line: the key once it is acknowledged, or `KEY failed: REASON`.
"""

import subprocess
from pathlib import Path

from harness.builds import Command
from harness.waiting import DEADLINE_S, wait_until


class Writer:
    def __init__(self, program: Command, bootstrap: str, topic: str, directory: Path) -> None:
        self.topic = topic
        self._outcomes = directory / f"{topic}.outcomes"
        with self._outcomes.open("wb") as outcomes:
            self._process = subprocess.Popen([*program, bootstrap, topic], stdin=subprocess.PIPE, stdout=outcomes)

    def advance(self, records: int) -> None:
        goal = len(self._lines()) + records
        wait_until(lambda: len(self._lines()) >= goal, f"{records} more records in {self.topic}", interval_s=0.05)

    def finish(self) -> int:
        """Stops the writer, and returns how many records it wrote. Fails if any record failed."""
        self._process.stdin.close()
        assert self._process.wait(DEADLINE_S) == 0
        lines = self._lines()
        assert [line for line in lines if not line.isdigit()] == []
        return len(lines)

    def close(self) -> None:
        with self._process:
            self._process.kill()

    def _lines(self) -> list[str]:
        return self._outcomes.read_text().splitlines()
