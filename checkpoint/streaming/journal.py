"""Records a job's finished tasks in its staging directory, so that the job can resume after it is killed."""

import json
import uuid
from pathlib import Path

from quantmill.checkpoint.stages import TaskResult
from quantmill.checkpoint.storage.checksums import compute_sha256
from quantmill.checkpoint.storage.json_files import read_json
from quantmill.checkpoint.storage.staging import StagingDirectory, remove_path
from quantmill.formats.errors import FileError
from quantmill.ops.files.path_checks import path_exists


class Journal:
    """Tasks write to `scratch_directory`. Only the holder of the staging lock moves their files into the output."""

    def __init__(self, staging: StagingDirectory, fingerprint: str) -> None:
        self._output_directory, self._records_directory = staging.new_output, staging.records_directory / fingerprint
        # Whether finished work was discarded because its fingerprint differs.
        self.has_restarted = not path_exists(self._records_directory) and staging.has_finished_work
        if not path_exists(self._records_directory):
            remove_path(staging.records_directory)
        record_paths = set(self._records_directory.glob("*.json"))
        for entry in self._output_directory.glob("*"):
            if self._get_record_path(entry.name) not in record_paths:
                remove_path(entry)
        remove_path(staging.scratch_directory)
        # A unique name, so that orphaned workers of a killed run cannot write here.
        self.scratch_directory = staging.scratch_directory / uuid.uuid4().hex
        for directory in (self._output_directory, self._records_directory, self.scratch_directory):
            directory.mkdir(parents=True, exist_ok=True)

    def get_stage_directory(self, stage_name: str) -> Path:
        (self._records_directory / stage_name).mkdir(exist_ok=True)
        return self._records_directory / stage_name

    def load_result(self, task_name: str) -> TaskResult | None:
        """Returns None if the record is missing or truncated, or if the task's file has another checksum."""
        try:
            result = read_json(self._get_record_path(task_name))
            is_intact = "sha256" not in result or compute_sha256(self._output_directory / task_name) == result["sha256"]
        except FileError:
            return None
        return result if is_intact else None

    def save_result(self, task_name: str, result: TaskResult) -> None:
        """If `result` has a checksum, moves the file that it names into the output, under the name of the task."""
        if "sha256" in result:
            (self.scratch_directory / result["file"]).rename(self._output_directory / task_name)
        self._get_record_path(task_name).write_text(json.dumps(result), encoding="utf-8")

    def _get_record_path(self, task_name: str) -> Path:
        return self._records_directory / f"{task_name}.json"
