"""The Prometheus metrics. Every label has bounded cardinality."""

from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from quantmill.formats.presets import PRESETS
from quantmill.formats.scheme import Scheme

METRICS_REGISTRY = CollectorRegistry()
ProcessCollector(registry=METRICS_REGISTRY)
_KERNEL_LABELS = ("operation", "backend", "scheme")
_LATENCY_BUCKETS = (0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600)
_PRESET_NAMES = {Scheme.parse(name): name for name in PRESETS}

_REQUESTS = Counter(
    "quantmill_requests", "Completed requests.", ("route", "method", "status"), registry=METRICS_REGISTRY
)
_REQUEST_SECONDS = Histogram(
    "quantmill_request_seconds",
    "Request duration in seconds.",
    ("route",),
    buckets=_LATENCY_BUCKETS,
    registry=METRICS_REGISTRY,
)
_KERNEL_BYTES = Counter(
    "quantmill_kernel_bytes", "Unquantized bytes processed.", _KERNEL_LABELS, registry=METRICS_REGISTRY
)
_KERNEL_SECONDS = Counter(
    "quantmill_kernel_seconds", "Time spent in kernels.", _KERNEL_LABELS, registry=METRICS_REGISTRY
)
JOBS_ENDED = Counter("quantmill_jobs_ended", "Jobs that have ended.", ("state",), registry=METRICS_REGISTRY)
JOBS = Gauge("quantmill_jobs", "Jobs in the store.", ("state",), registry=METRICS_REGISTRY)
QUEUE_DEPTH = Gauge("quantmill_queue_depth", "Queued jobs.", registry=METRICS_REGISTRY)
WAITING_REQUESTS = Gauge("quantmill_requests_waiting", "Requests waiting for a resource.", registry=METRICS_REGISTRY)
RESERVED_MEMORY_BYTES = Gauge(
    "quantmill_memory_in_flight_bytes", "Memory reserved by requests.", registry=METRICS_REGISTRY
)
STORAGE_BYTES = Gauge("quantmill_storage_bytes", "Bytes counted against the disk quota.", registry=METRICS_REGISTRY)
RESERVED_KERNELS = Gauge("quantmill_kernels_admitted", "Kernels counted against the quota.", registry=METRICS_REGISTRY)
DISABLED_KERNELS = Gauge(
    "quantmill_dropped_kernels", "Kernels that failed a self-check.", ("backend",), registry=METRICS_REGISTRY
)


def record_request_metrics(route: str, method: str, status: int, seconds: float) -> None:
    request_counter, latency_histogram = _get_request_series(route, method, status)
    request_counter.inc()
    latency_histogram.observe(seconds)


def record_kernel_metrics(operation: str, backend: str, scheme: Scheme, byte_count: int, seconds: float) -> None:
    byte_counter, seconds_counter = _get_kernel_series(operation, backend, scheme)
    byte_counter.inc(byte_count)
    seconds_counter.inc(seconds)


@cache
def _get_request_series(route: str, method: str, status: int) -> tuple[Counter, Histogram]:
    return _REQUESTS.labels(route, method, status), _REQUEST_SECONDS.labels(route)


@cache
def _get_kernel_series(operation: str, backend: str, scheme: Scheme) -> tuple[Counter, Counter]:
    labels = operation, backend, _PRESET_NAMES.get(scheme, str(scheme))
    return _KERNEL_BYTES.labels(*labels), _KERNEL_SECONDS.labels(*labels)
