"""The SQLite job store. A change is durable when its method returns."""

import json
import sqlite3
import threading
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from quantmill.formats.errors import QuantmillError
from quantmill.service.jobs.storage.records import TERMINAL_STATES, JobRecord, State

# Each entry upgrades the schema by one version. Add entries; never edit one that was released.
MIGRATIONS = (
    """
    CREATE TABLE jobs (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        id TEXT NOT NULL UNIQUE,
        state TEXT NOT NULL,
        source TEXT NOT NULL,
        from_hub INTEGER NOT NULL,
        is_model INTEGER NOT NULL,
        output TEXT NOT NULL,
        options TEXT NOT NULL,
        created_at REAL NOT NULL,
        idempotency_key TEXT UNIQUE,
        request_digest TEXT NOT NULL,
        started_at REAL,
        ended_at REAL,
        attempts INTEGER NOT NULL,
        cancelling INTEGER NOT NULL,
        detail TEXT NOT NULL,
        bytes_done INTEGER NOT NULL,
        bytes_total INTEGER,
        output_bytes INTEGER NOT NULL,
        earlier_output TEXT,
        files TEXT NOT NULL,
        report TEXT NOT NULL
    );
    CREATE INDEX jobs_by_state ON jobs (state, ended_at, output_bytes);
    CREATE INDEX jobs_by_output ON jobs (output);
    """,
    """
    ALTER TABLE jobs ADD COLUMN crash_count INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE jobs ADD COLUMN finished_file_count INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE jobs ADD COLUMN delete_upload TEXT;
    ALTER TABLE jobs ADD COLUMN private_output INTEGER NOT NULL DEFAULT 1;

    -- A dry run's report lists every tensor, so it is stored apart from the row that listings read.
    CREATE TABLE plans (job_id TEXT PRIMARY KEY, report TEXT NOT NULL);
    INSERT INTO plans SELECT id, report FROM jobs WHERE state = 'succeeded' AND json_extract(options, '$.dry_run');
    UPDATE jobs SET report = json_remove(report, '$.tensors') WHERE id IN (SELECT job_id FROM plans);

    DROP INDEX jobs_by_output;
    CREATE INDEX stored_jobs_by_output ON jobs (output) WHERE output_bytes > 0;
    CREATE INDEX resumable_jobs ON jobs (request_digest) WHERE state = 'failed' AND output_bytes > 0;
    CREATE INDEX hub_jobs ON jobs (source, state) WHERE from_hub;
    CREATE INDEX jobs_by_age ON jobs (state, number);

    CREATE TABLE totals (state TEXT PRIMARY KEY, job_count INTEGER NOT NULL, output_bytes INTEGER NOT NULL);
    INSERT INTO totals
        SELECT column1, count(id), coalesce(sum(output_bytes), 0)
        FROM (VALUES ('queued'), ('running'), ('succeeded'), ('failed'), ('cancelled'))
        LEFT JOIN jobs ON state = column1 GROUP BY column1;
    CREATE TRIGGER after_insert AFTER INSERT ON jobs BEGIN
        UPDATE totals SET job_count = job_count + 1, output_bytes = output_bytes + new.output_bytes
            WHERE state = new.state;
    END;
    CREATE TRIGGER after_update AFTER UPDATE OF state, output_bytes ON jobs BEGIN
        UPDATE totals SET job_count = job_count - 1, output_bytes = output_bytes - old.output_bytes
            WHERE state = old.state;
        UPDATE totals SET job_count = job_count + 1, output_bytes = output_bytes + new.output_bytes
            WHERE state = new.state;
    END;
    CREATE TRIGGER after_delete AFTER DELETE ON jobs BEGIN
        UPDATE totals SET job_count = job_count - 1, output_bytes = output_bytes - old.output_bytes
            WHERE state = old.state;
        DELETE FROM plans WHERE job_id = old.id;
    END;
    """,
    """
    ALTER TABLE jobs ADD COLUMN hub_adapter TEXT;
    CREATE INDEX hub_adapter_jobs ON jobs (hub_adapter, state) WHERE hub_adapter IS NOT NULL;
    """,
)
_JSON_COLUMNS = ("options", "detail", "files", "report")
_BOOLEAN_COLUMNS = ("from_hub", "is_model", "cancelling", "private_output")


class JobStore:
    def __init__(self, path: Path) -> None:
        self._lock = threading.Lock()
        try:
            self._database = sqlite3.connect(path, isolation_level=None, check_same_thread=False, timeout=30)
            # With a persistent journal, the store opens and most updates succeed on a full disk.
            self._database.executescript("PRAGMA journal_mode = PERSIST; PRAGMA synchronous = FULL")
            self._migrate_schema(path)
        except sqlite3.Error as error:
            raise QuantmillError(f"cannot use the job store {path}: {error}") from None
        self._database.row_factory = sqlite3.Row

    def insert_job(self, record: JobRecord) -> None:
        values = _encode_columns(vars(record))
        self._execute_statement(
            f"INSERT INTO jobs ({', '.join(values)}) VALUES ({_format_placeholders(len(values))})", *values.values()
        )

    def update_job(self, job_id: str, **changes: Any) -> None:
        values = _encode_columns(changes)
        self._execute_statement(f"UPDATE jobs SET {' = ?, '.join(values)} = ? WHERE id = ?", *values.values(), job_id)

    def delete_job(self, job_id: str) -> None:
        self._execute_statement("DELETE FROM jobs WHERE id = ?", job_id)

    def find_job(self, job_id: str) -> JobRecord | None:
        return next(iter(self._select_records("id = ?", job_id)), None)

    def find_job_by_key(self, idempotency_key: str) -> JobRecord | None:
        return next(iter(self._select_records("idempotency_key = ?", idempotency_key)), None)

    def find_jobs_by_output(self, output: str) -> list[JobRecord]:
        """Returns the jobs that have files, a staging directory or a quota reservation at `output`."""
        return self._select_records("output = ? AND output_bytes > 0", output)

    def find_resumable_jobs(self, request_digest: str) -> list[JobRecord]:
        return self._select_records("request_digest = ? AND state = 'failed' AND output_bytes > 0", request_digest)

    def has_other_hub_job(self, record: JobRecord, states: Sequence[State]) -> bool:
        """Returns whether another job in one of `states` has the same `download_id`."""
        others = f"id != ? AND state IN ({_format_placeholders(len(states))}) LIMIT 1"
        return any(
            self._select_records(f"{condition} AND {others}", record.download_id, record.id, *states)
            for condition in ("from_hub AND source = ?", "NOT from_hub AND hub_adapter = ?")
        )

    def put_plan(self, job_id: str, report: dict[str, Any]) -> None:
        self._execute_statement("INSERT OR REPLACE INTO plans VALUES (?, ?)", job_id, json.dumps(report))

    def get_plan_json(self, job_id: str) -> str | None:
        return next(
            (str(row[0]) for row in self._execute_statement("SELECT report FROM plans WHERE job_id = ?", job_id)), None
        )

    def list_jobs_in_states(self, *states: State) -> list[JobRecord]:
        """Returns the matching jobs, oldest first."""
        return self._select_records(f"state IN ({_format_placeholders(len(states))}) ORDER BY number", *states)

    def list_jobs_ended_before(self, cutoff_time: float) -> list[JobRecord]:
        return self._select_records(
            f"state IN ({_format_placeholders(len(TERMINAL_STATES))}) AND ended_at < ? ORDER BY +number DESC",
            *TERMINAL_STATES,
            cutoff_time,
        )

    def list_newest_jobs(self, states: Sequence[State], limit: int, offset: int) -> list[JobRecord]:
        # Merging one index range for each state reads only the page's rows, where `state IN` would sort all of them.
        unique_states = set(states)
        ranges = " UNION ALL ".join(["SELECT number FROM jobs WHERE state = ?"] * len(unique_states))
        condition = f"number IN ({ranges} ORDER BY number DESC LIMIT ? OFFSET ?) ORDER BY number DESC"
        return self._select_records(condition, *unique_states, limit, offset)

    def count_jobs_by_state(self) -> Counter[str]:
        return Counter(dict(self._execute_statement("SELECT state, job_count FROM totals")))

    def get_output_bytes(self) -> int:
        return int(self._execute_statement("SELECT sum(output_bytes) FROM totals")[0][0])

    def _migrate_schema(self, path: Path) -> None:
        (stored_version,) = self._database.execute("PRAGMA user_version").fetchone()
        if stored_version > len(MIGRATIONS):
            raise QuantmillError(
                f"{path} has schema version {stored_version}, but this release supports at most {len(MIGRATIONS)}; "
                "upgrade quantmill"
            )
        for version, script in enumerate(MIGRATIONS[stored_version:], stored_version + 1):
            with self._database:
                self._database.executescript(f"BEGIN; {script} PRAGMA user_version = {version};")

    def _select_records(self, condition: str, *values: Any) -> list[JobRecord]:
        return [
            _decode_row(dict(row)) for row in self._execute_statement(f"SELECT * FROM jobs WHERE {condition}", *values)
        ]

    def _execute_statement(self, statement: str, *values: Any) -> list[Any]:
        with self._lock:
            return self._database.execute(statement, values).fetchall()


def _format_placeholders(count: int) -> str:
    return ", ".join("?" * count)


def _encode_columns(values: dict[str, Any]) -> dict[str, Any]:
    return {name: json.dumps(value) if name in _JSON_COLUMNS else value for name, value in values.items()}


def _decode_row(row: dict[str, Any]) -> JobRecord:
    del row["number"]
    row |= {name: json.loads(row[name]) for name in _JSON_COLUMNS} | {
        name: bool(row[name]) for name in _BOOLEAN_COLUMNS
    }
    row["state"] = State(row["state"])
    return JobRecord(**row)
