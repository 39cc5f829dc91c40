"""Runs the commands of harness/guests.py with confluent-kafka, in a process that may have a hosts file of its own."""

import sys
from pathlib import Path

from harness.guests import Confluent
from harness.secure import Access


def read_access(path: Path) -> Access:
    settings = dict(line.split("=", 1) for line in path.read_text(encoding="utf-8").splitlines() if line)
    return Access(settings["bootstrap.servers"], Path(settings["ssl.ca.location"]), others=settings)


def main() -> None:
    for line in sys.stdin:
        command, settings, topic, *words = line.split()
        access = read_access(Path(settings))
        if command == "send":
            visit = Confluent().send(access, topic, words)
        else:
            visit = Confluent().receive(access, topic, int(words[0]))
        for value in visit.values:
            print("value", value)
        if visit.refusal:
            print("refused", visit.refusal)
        print("done", flush=True)


if __name__ == "__main__":
    main()
