"""Indexes of the queued and running jobs, so that neither a request nor the scheduler scans the queue."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from quantmill.checkpoint.planning.options import list_input_files
from quantmill.service.jobs.placement import PlacementKey, get_placement_key
from quantmill.service.jobs.storage.records import JobRecord

# Maps a path to {job id: the job's stored path}.
_PathIndex = defaultdict[Path, dict[str, str]]


class ActiveJobs:
    """Not thread-safe: callers hold `JobManager.lock`."""

    def __init__(self, data_directory: Path, records: Iterable[JobRecord]) -> None:
        self._data_directory, self._sequence_numbers = data_directory, itertools.count()
        self._by_path: _PathIndex = defaultdict(dict)
        self._by_ancestor: _PathIndex = defaultdict(dict)
        # One queue for each set of eligible devices. A queue maps job ids to sequence numbers, oldest first.
        self.queues: defaultdict[PlacementKey, dict[str, int]] = defaultdict(dict)
        for record in records:
            self.add_job(record)

    def __contains__(self, job_id: str) -> bool:
        return any(job_id in queue for queue in self.queues.values())

    def add_job(self, record: JobRecord) -> None:
        self.queues[get_placement_key(record.options)][record.id] = next(self._sequence_numbers)
        for index, path, stored_path in self._list_entries(record):
            index[path][record.id] = stored_path

    def remove_job(self, record: JobRecord) -> None:
        self.queues[get_placement_key(record.options)].pop(record.id, None)
        for index, path, _ in self._list_entries(record):
            index[path].pop(record.id, None)
            if not index[path]:
                del index[path]

    def find_job_using(self, path: Path) -> tuple[str, str] | None:
        """Returns the id and the stored path of a job that uses `path`, an ancestor or a descendant of it."""
        matches = (self._by_ancestor.get(path), *map(self._by_path.get, (path, *path.parents)))
        return next((next(iter(jobs.items())) for jobs in matches if jobs), None)

    def _list_entries(self, record: JobRecord) -> Iterator[tuple[_PathIndex, Path, str]]:
        input_files = [record.options[name] for name in list_input_files(record.options)]
        local_source = None if record.from_hub else record.source
        for stored_path in filter(None, (record.output, *input_files, local_source, record.local_adapter)):
            path = self._data_directory / stored_path
            yield self._by_path, path, stored_path
            yield from ((self._by_ancestor, parent, stored_path) for parent in path.parents)
