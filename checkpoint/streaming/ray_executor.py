"""Runs a job's tasks over the CPUs and GPUs of a Ray cluster. Ray is imported only when one is used."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from quantmill.checkpoint.stages import Task, TaskResult
from quantmill.checkpoint.storage.interruptions import ClusterLostError, JobInterruptedError
from quantmill.formats.errors import QuantmillError
from quantmill.ops.files.path_checks import is_directory
from quantmill.registry.devices import can_use_gpu, find_device

# A task scales poorly beyond this CPU count, so a large node runs several tasks.
_MAX_CPUS_PER_TASK = 4
_MAX_RETRIES = 3
# The maximum delay before a new node receives tasks.
_POLL_SECONDS = 2


def count_task_slots(nodes: Sequence[dict[str, float]], device: str, backend: str | None) -> tuple[Counter[str], int]:
    """Returns the task slots of each device type and the CPUs per CPU task. `nodes` holds each node's resources."""
    node_cpu_counts = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    cpus_per_task = min([_MAX_CPUS_PER_TASK, *node_cpu_counts]) if node_cpu_counts else 1
    slots = Counter(
        cuda=sum(int(node.get("GPU", 0)) for node in nodes),
        cpu=sum(cpu_count // cpus_per_task for cpu_count in node_cpu_counts),
    )
    if device == "cuda" or (device == "auto" and backend and can_use_gpu(backend)):
        if not slots["cuda"]:
            raise JobInterruptedError(
                f"the Ray cluster has no GPU for device={device!r}, backend={backend!r}; omit both to use its CPUs"
            )
        return Counter(cuda=slots["cuda"]), cpus_per_task
    # One task is submitted even without a CPU, so that an autoscaling cluster starts a node.
    gpu_count = slots["cuda"] if device == "auto" and not backend else 0
    return Counter(cuda=gpu_count, cpu=max(1, slots["cpu"])), cpus_per_task


def run_ray_tasks(
    tasks: Sequence[Task], device: str, backend: str | None, scratch_directory: Path
) -> Iterator[tuple[Task, TaskResult]]:
    import ray

    options: dict[str, Any] = {"max_retries": _MAX_RETRIES, "scheduling_strategy": "SPREAD"}
    cpu_function = ray.remote(**options)(_run_remote_task)
    # CUDA reads CUDA_VISIBLE_DEVICES once, so a reused worker would stay on its first GPU and keep memory there.
    gpu_function = ray.remote(num_gpus=1, num_cpus=0, max_calls=1, **options)(_run_remote_task)
    pending, driver_version = deque(tasks), version("quantmill")
    running: dict[Any, tuple[Task, str]] = {}
    try:
        while pending or running:
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
            slots, cpus_per_task = count_task_slots(nodes, device, backend)
            for device_type in (slots - Counter(device_type for _, device_type in running.values())).elements():
                if pending:
                    task = pending.popleft()
                    # With device="auto", a worker whose GPU is unsupported falls back to its CPU.
                    task_device = device if device_type == "cuda" else "cpu"
                    function = gpu_function if device_type == "cuda" else cpu_function.options(num_cpus=cpus_per_task)
                    object_ref = function.remote(task, task_device, backend, scratch_directory, driver_version)
                    running[object_ref] = task, device_type
            for object_ref in ray.wait(list(running), timeout=_POLL_SECONDS)[0]:
                yield running.pop(object_ref)[0], ray.get(object_ref)
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), QuantmillError | OSError):
            raise cause from None
        reason = f"Ray could not finish a task: {str(error).strip().splitlines()[-1].rstrip('.')}"
        errors = ray.exceptions
        transient_errors = errors.NodeDiedError | errors.LocalRayletDiedError | errors.RpcError | errors.ObjectLostError
        if isinstance(error, transient_errors):
            raise ClusterLostError(reason) from None
        # Other errors are not transient.
        raise JobInterruptedError(f"{reason}. Every node needs quantmill installed") from None
    finally:
        for object_ref in running:
            ray.cancel(object_ref, force=True)


def _run_remote_task(
    task: Task, device: str, backend: str | None, scratch_directory: Path, driver_version: str
) -> TaskResult:
    if version("quantmill") != driver_version:
        raise JobInterruptedError(f"a Ray worker has quantmill {version('quantmill')}; all nodes need {driver_version}")
    if not is_directory(scratch_directory):
        raise JobInterruptedError(
            f"a Ray worker cannot access {scratch_directory.parents[2]}; "
            "all nodes need the source and output at the same paths"
        )
    return task.run_task(find_device(device, backend), backend, lambda *_: None)
