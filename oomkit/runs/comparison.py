"""The table that ends a sweep: a row a job, with the settings that varied, its score, its peak memory and its time."""

from pathlib import Path
from typing import Any, TypedDict

from rich.table import Table

from oomkit.support.console import console
from oomkit.support.units import format_bytes

_SHOWN: dict[str, Any] = {"peak_tensor_bytes": format_bytes, "peak_rss_bytes": format_bytes, "seconds": "{:.1f}".format}
_HEADINGS = {"peak_tensor_bytes": "tensors", "peak_rss_bytes": "RSS"}


class JobRecord(TypedDict):
    """What a job's job.json holds."""

    number: int
    settings: list[str]  # its overrides
    exit_status: int
    result: dict[str, Any]  # its result.json, or nothing if it left none


def show_table(jobs: list[JobRecord], path: Path) -> None:
    """Print the table of a sweep's jobs, and save it as CSV."""
    if not jobs:
        return
    import pyarrow as pa

    from oomkit.data.writer import write_blocks

    varied = _varied_keys(jobs)
    monitors = [job["result"]["monitor"] for job in jobs if job["result"].get("monitor")]
    rows = [_row(job, varied, monitors) for job in jobs]
    write_blocks([pa.Table.from_pylist(rows)], path)
    _print_rows(rows, monitors)
    console.print(f"Table: {path}")


def _settings_of(job: JobRecord) -> dict[str, str]:
    settings = {}
    for word in job["settings"]:
        key, _, value = word.lstrip("+").partition("=")
        settings[key] = value
    return settings


def _varied_keys(jobs: list[JobRecord]) -> list[str]:
    settings = [_settings_of(job) for job in jobs]
    keys = dict.fromkeys(key for own in settings for key in own)
    return [key for key in keys if len({own.get(key) for own in settings}) > 1]


def _row(job: JobRecord, varied: list[str], monitors: list[str]) -> dict[str, Any]:
    settings = _settings_of(job)
    result = job["result"]
    row: dict[str, Any] = {"job": job["number"]}
    for key in varied:
        row[key] = settings.get(key, "").strip("'")
    row["status"] = result.get("status", f"exit {job['exit_status']}")
    for name in monitors:
        row[name] = result.get("metrics", {}).get(name)
    for name in ("peak_tensor_bytes", "peak_rss_bytes"):
        row[name] = result.get("memory", {}).get(name)
    row["seconds"] = result.get("seconds")
    return row


def _print_rows(rows: list[dict[str, Any]], monitors: list[str]) -> None:
    table = Table(*(_HEADINGS.get(name, name) for name in rows[0]), box=None)
    formats = _SHOWN | dict.fromkeys(monitors, "{:.4f}".format)
    for row in rows:
        cells = ["-" if value is None else formats.get(name, str)(value) for name, value in row.items()]
        table.add_row(*cells)
    console.print()
    console.print(table, width=None if console.is_terminal else 200, crop=False)
