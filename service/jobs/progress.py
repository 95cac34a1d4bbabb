"""The progress and throughput of a running job."""

from collections import deque

# Long enough to average out the pauses between shards.
_WINDOW_SECONDS = 10


class JobProgress:
    """Written by the job's thread and read by others. Kept in memory, because the store can fail on a full disk."""

    def __init__(self, bytes_done: int = 0) -> None:
        self.bytes_done = bytes_done
        self.bytes_per_second: float | None = None
        self._samples: deque[tuple[float, int]] = deque()

    def add_sample(self, bytes_done: int, now: float) -> None:
        """The first sample counts the bytes of previous attempts, which are excluded from the rate."""
        self._samples.append((now, bytes_done))
        while len(self._samples) > 2 and self._samples[1][0] < now - _WINDOW_SECONDS:
            self._samples.popleft()
        start_time, start_bytes = self._samples[0]
        self.bytes_done, self.bytes_per_second = (
            bytes_done,
            (bytes_done - start_bytes) / (now - start_time) if bytes_done > start_bytes and now > start_time else None,
        )
