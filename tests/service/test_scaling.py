"""A request's cost, in Python calls and SQLite instructions, is independent of the number of jobs and uploads."""

import json
import sqlite3
import sys
import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
from fastapi import HTTPException

from quantmill.service.jobs.execution import scheduler
from quantmill.service.jobs.manager import JobManager
from quantmill.service.jobs.schemas import JobRequest
from quantmill.service.jobs.storage.records import State
from quantmill.service.jobs.storage.store import JobStore
from quantmill.service.settings import Settings

from tests.support.service_helpers import BODY


def count_steps(job_manager, action):
    step_count = 0

    def count_step(*_):
        nonlocal step_count
        step_count += 1

    job_manager.store._database.set_progress_handler(count_step, 1)
    sys.setprofile(count_step)
    try:
        action()
    finally:
        sys.setprofile(None)
        job_manager.store._database.set_progress_handler(None, 1)
    return step_count


def upload_file(job_manager, upload_id, name, content=BODY):
    job_manager.resolve_upload_path(upload_id, name)
    with job_manager.quota.open_reservation() as reserve, job_manager.uploads.begin_file(upload_id) as partial_upload:
        reserve(len(content))
        partial_upload.write_chunks([content])
        job_manager.commit_upload(partial_upload, upload_id, name)


def measure_requests(directory, stored_count):
    for index in range(stored_count):
        (directory / f"uploads/{index}").mkdir(parents=True)
        (directory / f"uploads/{index}/w.safetensors").write_bytes(BODY)
    job_manager = JobManager(Settings(data_dir=directory))
    job_manager.store._database.execute("PRAGMA synchronous = OFF")
    for index in range(stored_count):
        record = job_manager.submit_job(JobRequest(source=f"uploads/{index}"), None)
        job_manager.store.insert_job(replace(record, id=f"ended-{index}", state=State.SUCCEEDED, output_bytes=1))
    with mock.patch.object(scheduler.JobAttempt, "start"):
        job_scheduler = scheduler.Scheduler(job_manager, threading.Event())
        job_scheduler._schedule_jobs([])
        actions = {
            "upload": lambda: upload_file(job_manager, "new", "w.safetensors"),
            "remove upload": lambda: job_manager.remove_upload("new"),
            "submit": lambda: job_manager.submit_job(JobRequest(source="uploads/0"), "key"),
            "schedule": lambda: job_scheduler._schedule_jobs([]),
            "list": lambda: job_manager.store.list_newest_jobs(list(State), 5, 0),
            "list one state": lambda: job_manager.store.list_newest_jobs([State.RUNNING], 5, 0),
            "metrics": lambda: (job_manager.store.count_jobs_by_state(), job_manager.quota.used_bytes),
        }
        return {name: count_steps(job_manager, action) for name, action in actions.items()}


def test_request_cost_is_independent_of_upload_and_job_count(tmp_path):
    baseline_steps = measure_requests(tmp_path / "small", 10)
    for action_name, step_count in measure_requests(tmp_path / "large", 300).items():
        assert step_count <= 1.2 * baseline_steps[action_name], action_name


def test_quota_tracks_replaced_and_removed_files(tmp_path):
    job_manager = JobManager(Settings(data_dir=tmp_path, max_storage_bytes=100_000))
    for upload_id, size in (("a", 10_000), ("a", 20_000), ("b", 1), ("c", 60_000)):
        upload_file(job_manager, upload_id, "file", bytes(size))
    assert job_manager.quota.used_bytes == 20_000 + 4096 + 60_000
    job_manager.remove_upload("a")
    assert job_manager.quota.used_bytes == 4096 + 60_000
    with pytest.raises(HTTPException, match="QUANTMILL_MAX_STORAGE_BYTES"):
        upload_file(job_manager, "d", "file", bytes(50_000))
    (tmp_path / "uploads/c/file").unlink()
    upload_file(job_manager, "d", "file", bytes(50_000))
    assert job_manager.quota.used_bytes == 4096 + 50_000


def test_version_1_migration_adds_totals_and_omits_plans_from_listings(tmp_path):
    plan = {"source_bytes": 7, "bits_per_weight": 4.1234567890123456, "notes": ["\ud800"], "tensors": {"w": {}}}
    with closing(sqlite3.connect(tmp_path / "jobs.sqlite")) as database, database:
        database.executescript(Path(__file__).with_name("job_store_v1.sql").read_text())
        statement = "UPDATE jobs SET state = 'succeeded', options = ?, report = ? WHERE id = 'b2'"
        database.execute(statement, (json.dumps({"dry_run": True}), json.dumps(plan)))
    store = JobStore(tmp_path / "jobs.sqlite")
    assert (+store.count_jobs_by_state(), store.get_output_bytes()) == ({"succeeded": 2}, 464)
    assert (json.loads(store.get_plan_json("b2")), store.get_plan_json("a1")) == (plan, None)
    del plan["tensors"]
    assert [record.report for record in store.list_newest_jobs(list(State), 5, 0)] == [plan, {"format": "native"}]
    assert [record.id for record in store.list_newest_jobs(list(State), 1, 1)] == ["a1"]
    store.delete_job("b2")
    assert (+store.count_jobs_by_state(), store.get_plan_json("b2")) == ({"succeeded": 1}, None)
