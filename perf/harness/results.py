"""Reads and writes the results file, which merges the samples of separate runs by row and variant."""

import json
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Sample = dict[str, Any]


@dataclass(frozen=True)
class Spread:
    median: float
    lowest: float
    highest: float


@dataclass(frozen=True)
class Origin:
    """The build and the `--fsync` mode of the Raudal that a series of samples was measured with."""

    build: str
    fsync: str | None


class Results:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._rows: dict[str, dict[str, dict[str, Any]]] = {}
        self._setups: dict[str, dict[str, str]] = {}
        if path.exists():
            saved = json.loads(path.read_text())
            self._rows = saved["rows"]
            self._setups = saved["setups"]

    def add(
        self, run: str, setup: dict[str, str], row: str, variant: str, sample: Sample | None, fsync: str | None
    ) -> None:
        """Saves a sample, or None for a failure, and drops what earlier runs measured for this row and variant."""
        variants = self._rows.setdefault(row, {})
        if variants.get(variant, {}).get("run") != run:
            variants[variant] = {"run": run, "fsync": fsync, "samples": []}
        if sample is not None:
            variants[variant]["samples"].append(_rounded(sample))
        used = {series["run"] for variants in self._rows.values() for series in variants.values()}
        self._setups = {name: kept for name, kept in {**self._setups, run: setup}.items() if name in used}
        self._save()

    def retain(self, row: str, variants: tuple[str, ...]) -> None:
        """Forgets the variants that a row no longer has, since no later run would replace them."""
        self._rows[row] = {name: series for name, series in self._rows.get(row, {}).items() if name in variants}

    def origin(self, row: str, variant: str) -> Origin | None:
        if not self.samples(row, variant):
            return None
        series = self._rows[row][variant]
        return Origin(self._setups[series["run"]].get("Raudal", "an unknown commit"), series["fsync"])

    def variants(self, row: str) -> list[str]:
        return [variant for variant in self._rows.get(row, {}) if self.samples(row, variant)]

    def samples(self, row: str, variant: str) -> list[Sample]:
        return list(self._rows.get(row, {}).get(variant, {}).get("samples", []))

    def spread(self, row: str, variant: str, key: str) -> Spread | None:
        values = [sample[key] for sample in self.samples(row, variant) if key in sample]
        return Spread(statistics.median(values), min(values), max(values)) if values else None

    def setups(self) -> list[dict[str, str]]:
        return list(self._setups.values())

    def _save(self) -> None:
        """Writes a line per row, which keeps the file short and its diffs readable."""
        rows = ",\n".join(f"  {json.dumps(row)}: {json.dumps(series)}" for row, series in self._rows.items())
        setups = json.dumps(self._setups, indent=2, ensure_ascii=False)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_suffix(".tmp")
        draft.write_text(f'{{"setups": {setups},\n"rows": {{\n{rows}\n}}}}\n')
        draft.replace(self.path)


def _rounded(value: object) -> object:
    if isinstance(value, dict):
        return {key: _rounded(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_rounded(inner) for inner in value]
    return float(f"{value:.6g}") if isinstance(value, float) else value
