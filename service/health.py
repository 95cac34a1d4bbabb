"""Liveness, readiness and metrics. The first two run on the event loop, so busy threads cannot delay them."""

from collections import Counter

from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest

from quantmill.registry.selection import REGISTRY
from quantmill.service.http import metrics
from quantmill.service.http.problem_details import build_unavailable_error
from quantmill.service.http.shared_resources import SharedResources
from quantmill.service.jobs.manager import JobManager
from quantmill.service.jobs.storage.records import State
from quantmill.service.lifecycle import Lifecycle

router = APIRouter(tags=["health"])


@router.get("/healthz", name="healthz")
async def get_liveness() -> dict[str, str]:
    """Liveness: returns 200 while the process responds."""
    return {"status": "ok"}


@router.get("/readyz", name="readyz")
async def get_readiness(request: Request) -> dict[str, str]:
    """Readiness: returns 200 after the devices are probed and the default scheme's kernels have run."""
    lifecycle: Lifecycle = request.app.state.lifecycle
    if lifecycle.stopping.is_set():
        raise build_unavailable_error("the service is stopping")
    if not lifecycle.is_ready:
        raise build_unavailable_error("the kernels are warming up")
    return {"status": "ready"}


@router.get("/metrics", response_class=PlainTextResponse)
def get_metrics(request: Request) -> PlainTextResponse:
    """Returns the metrics in the Prometheus text format."""
    resources: SharedResources = request.app.state.resources
    job_manager: JobManager = request.app.state.job_manager
    job_counts = job_manager.store.count_jobs_by_state()
    disabled_counts = Counter(disabled.kernel.backend for disabled in REGISTRY.disabled_kernels)
    for state in State:
        metrics.JOBS.labels(state).set(job_counts[state])
    for backend in REGISTRY.backends:
        metrics.DISABLED_KERNELS.labels(backend).set(disabled_counts[backend])
    metrics.QUEUE_DEPTH.set(job_counts[State.QUEUED])
    metrics.STORAGE_BYTES.set(job_manager.quota.used_bytes)
    metrics.WAITING_REQUESTS.set(resources.waiting_count)
    metrics.RESERVED_MEMORY_BYTES.set(resources.body_memory.used + resources.compute_memory.used)
    metrics.RESERVED_KERNELS.set(len(resources.kernel_quota.kernel_keys))
    return PlainTextResponse(generate_latest(metrics.METRICS_REGISTRY), media_type="text/plain; version=0.0.4")
