"""Ray writes the same bytes as a single process. Every cluster in these tests is private and on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import quantmill as qm
from quantmill.checkpoint import quantize_checkpoint
from quantmill.checkpoint.streaming.ray_executor import count_task_slots
from quantmill.checkpoint.streaming.ray_session import create_private_cluster_environment

from tests.support.models import copy_model, read_weight_files, save_llama
from tests.support.processes import COMMAND, run_command, wait_until

JOB_ARGUMENTS = ("--scheme", "nvfp4", "--shard-size", "60kB", "--json")


@pytest.mark.ray
def test_local_cluster_output_matches_single_process(llama, tmp_path):
    result = run_command("quantize", llama, tmp_path / "ray", *JOB_ARGUMENTS, "--ray", "local")
    assert result.returncode == 0, result.stderr
    report = quantize_checkpoint(llama, tmp_path / "local", "nvfp4", shard_bytes=60_000)
    assert read_weight_files(tmp_path / "ray") == read_weight_files(tmp_path / "local")
    assert json.loads(result.stdout)["relative_error"] == pytest.approx(report["relative_error"])


# Ray's GPU is only a resource count here, and Triton runs emulated.
GPU_TASKS_SCRIPT = """
import json, os, pathlib, sys
from quantmill.checkpoint.streaming.executors import open_executor

class WorkerInfoTask:
    def run_task(self, *_):
        return {"pid": os.getpid(), "gpu": os.environ["CUDA_VISIBLE_DEVICES"], "directory": os.getcwd()}

with open_executor("local", "auto", "triton", pathlib.Path.cwd()) as execute:
    workers = [result for _, result in execute([WorkerInfoTask(), WorkerInfoTask()], None)]
    print(json.dumps([workers, sys.modules["ray"].get_runtime_context().runtime_env.get("working_dir")]))
"""


@pytest.mark.ray
def test_gpu_tasks_under_uv_run_get_new_workers_and_upload_nothing(tmp_path):
    (tmp_path / "job.py").write_text(GPU_TASKS_SCRIPT)
    command = [Path(sys.executable).with_name("uv"), "run", "--no-project", "--python", sys.executable, "job.py"]
    environment = os.environ | {"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}'}
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True, timeout=180)
    workers, uploaded_directory = json.loads(output.splitlines()[-1])
    assert uploaded_directory is None
    assert [(worker["gpu"], worker["directory"]) for worker in workers] == [("0", str(tmp_path))] * 2
    assert workers[0]["pid"] != workers[1]["pid"]


def test_ray_is_not_imported_by_default(llama, tmp_path):
    code = "import sys, quantmill.checkpoint as c; c.quantize_checkpoint(*sys.argv[1:]); sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, llama, tmp_path / "out"], check=False).returncode == 0


@pytest.mark.parametrize(
    ("device", "backend", "slots"),
    [
        ("auto", None, {"cuda": 2, "cpu": 5}),
        ("cpu", None, {"cpu": 5}),
        ("cuda", None, {"cuda": 2}),
        ("auto", "numba", {"cpu": 5}),
        ("auto", "triton", {"cuda": 2}),
    ],
)
def test_task_slots_respect_device_and_backend(device, backend, slots):
    actual_slots, cpus_per_task = count_task_slots([{}, {"CPU": 6.0}, {"CPU": 16.0, "GPU": 2.0}], device, backend)
    assert (+actual_slots, cpus_per_task) == (slots, 4)


def test_cuda_device_is_rejected_on_cluster_without_gpu():
    with pytest.raises(qm.QuantmillError, match="has no GPU"):
        count_task_slots([{"CPU": 2.0}], "cuda", None)


@pytest.mark.ray
def test_unreachable_address_fails_immediately(llama, tmp_path):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        result = run_command("quantize", llama, tmp_path / "out", "--ray", f"127.0.0.1:{reserved.getsockname()[1]}")
    assert result.stderr.startswith("error: cannot use Ray at")
    assert not list(tmp_path.iterdir())


def kill_process_tree(process):
    with suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()


# Two nodes with a raylet and workers each, until standard input closes. `ray start` adds none to a loopback cluster.
TWO_NODES_SCRIPT = """
import sys
from ray.cluster_utils import Cluster
size = {"num_cpus": 1, "object_store_memory": 100_000_000}
cluster = Cluster(initialize_head=True, head_node_args=size | {"include_dashboard": False})
second = cluster.add_node(**size)
print(cluster.address, second.all_processes["raylet"][0].process.pid, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.fixture
def cluster(tmp_path_factory):
    """Yields the address, the environment that authenticates a client, and the second node's raylet process."""
    environment = os.environ | create_private_cluster_environment(tmp_path_factory.mktemp("ray"))
    # By default, Ray takes 30 seconds to detect a dead node.
    environment |= {"RAY_health_check_period_ms": "1000", "RAY_health_check_initial_delay_ms": "0"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", TWO_NODES_SCRIPT], env=environment, **pipes) as owner:
        address, raylet = owner.stdout.readline().split()
        yield address, environment, psutil.Process(int(raylet))


def is_writing_shard(process):
    with suppress(psutil.NoSuchProcess):
        return any("/scratch/" in file.path for file in process.open_files())
    return False


@pytest.mark.full
@pytest.mark.ray
def test_job_completes_after_one_of_two_nodes_is_killed(llama, tmp_path, cluster):
    address, environment, second_node = cluster
    source = save_llama(tmp_path / "in", hidden_size=768, intermediate_size=2048, num_hidden_layers=8)
    command = [COMMAND, "quantize", source, tmp_path / "ray", "--scheme", "nvfp4", "--shard-size", "1MB"]
    command += ["--method", "absmax"]
    # The reference backend is slow enough that the node can be killed while it writes a shard.
    with subprocess.Popen([*command, "--backend", "reference", "--ray", address], env=environment) as job:
        try:
            wait_until(lambda: any(map(is_writing_shard, second_node.children(recursive=True))))
            assert not (tmp_path / "ray").exists()
            kill_process_tree(second_node)
            assert job.wait(150) == 0
        finally:
            job.send_signal(signal.SIGKILL)
    quantize_checkpoint(source, tmp_path / "local", "nvfp4", method="absmax", shard_bytes=1_000_000)
    assert read_weight_files(tmp_path / "ray") == read_weight_files(tmp_path / "local")

    non_finite_source = copy_model(
        llama, tmp_path / "bad", lambda tensors: tensors["model.norm.weight"][7].fill_(float("nan"))
    )
    result = run_command(
        "quantize", non_finite_source, tmp_path / "out", *JOB_ARGUMENTS, "--ray", address, env=environment
    )
    assert result.stderr.splitlines()[-1].startswith("error: tensor 'model.norm.weight': found nan at index [7]")
    assert not list(tmp_path.glob("*out*"))


# No cluster starts: each accepted session fails in `_probe_address`, after Ray is imported.
SESSIONS_SCRIPT = """
import sys
from unittest.mock import patch
from quantmill import QuantmillError
from quantmill.checkpoint.streaming import ray_session
for address in sys.argv[1:]:
    try:
        with patch.object(ray_session, "_probe_address", side_effect=ValueError("accepted")):
            with ray_session.open_ray_session(address):
                pass
    except QuantmillError as error:
        print(sys.modules["ray"]._private.ray_constants.ENABLE_RAY_CLUSTER, error)
"""


@pytest.mark.parametrize(
    ("first", "other", "message"),
    [("local", "127.0.0.1:1", "from a new process"), ("127.0.0.1:1", "local", "could not be kept on loopback")],
)
@pytest.mark.ray
def test_process_cannot_mix_private_and_external_clusters(first, other, message):
    lines = subprocess.check_output(
        [sys.executable, "-c", SESSIONS_SCRIPT, first, other, first], text=True
    ).splitlines()
    assert ["accepted" in line for line in lines] == [True, False, True]
    assert message in lines[1]
    assert {line.split()[0] for line in lines} == {str(first != "local")}
