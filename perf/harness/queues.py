"""Measures what it costs a broker to deliver a record to a share group and to take its acknowledgement."""

from dataclasses import dataclass

from . import load
from .brokers import Broker, Kafka
from .lab import Lab
from .results import Sample

RECORD_BYTES = 100


@dataclass(frozen=True)
class Queue:
    """16 consumers work off a topic of 4 partitions, whose batches each hold the records of one fetch."""

    fetch_records: int
    fetch_size: str
    """About one batch. Kafka walks through every batch within this size, so a larger one would slow it needlessly."""
    stored_records: int

    def on(self, broker: Broker, duration_s: float, warmup_s: float = 0) -> Sample:
        fill_bytes = int(self.stored_records * broker.options.data_fraction) * RECORD_BYTES
        flags = f"queue --consumers 16 --partitions 4 --fetch-records {self.fetch_records} --record-size {RECORD_BYTES}"
        flags += f" --fetch-size {self.fetch_size} --fill {fill_bytes}"
        flags += f" --warmup {warmup_s:.3f} --duration {duration_s:.3f}"
        # Raudal's whole directory is removed after each sample, which is quicker than deleting the topic first.
        report = load.bench(broker, flags if isinstance(broker, Kafka) else f"{flags} --keep-topic")
        return load.summarize(report, RECORD_BYTES, len(broker.options.broker_cpus), paced=False) | {
            "cpu_us_per_record": report["broker"]["cpu_us_per_record"],
            "records_per_s": report["consumed"]["records_per_s"],
        }

    def __call__(self, lab: Lab, name: str) -> Sample:
        with lab.broker(name) as broker:
            return lab.once_compiled(broker, lambda: self.on(broker, lab.options.duration_s, lab.options.warmup_s))

    def warm(self, kafka: Broker, duration_s: float) -> None:
        """Warms up for at least `duration_s`. It takes longer, so that filling the topic is the smaller part."""
        self.on(kafka, 2 * duration_s, 2 * duration_s)
