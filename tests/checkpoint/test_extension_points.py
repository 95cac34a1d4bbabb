"""A new output format or stage needs only its own class."""

from dataclasses import dataclass, field, replace

import pytest

import quantmill as qm
from quantmill.checkpoint import inspect_checkpoint, plan_checkpoint, quantize_checkpoint
from quantmill.checkpoint.output_formats.native import NativeFormat
from quantmill.checkpoint.output_formats.registry import OUTPUT_FORMATS
from quantmill.checkpoint.pipeline import run_plan
from quantmill.checkpoint.planning.options import RunOptions
from quantmill.checkpoint.stages import Stage


class SingleFileFormat(NativeFormat):
    name = "single-file"
    supports_partial_blocks = False

    def create_container(self, has_config):
        return replace(super().create_container(has_config), is_directory=False)

    def build_config(self, config, model, tensors, load_dtype):
        return None


def test_registered_format_writes_model_as_single_file(llama, tmp_path, monkeypatch):
    monkeypatch.setitem(OUTPUT_FORMATS, SingleFileFormat.name, SingleFileFormat())
    with pytest.raises(qm.QuantmillError, match="does not divide 192 inputs, as single-file requires"):
        plan_checkpoint(llama, "int4,block=128", format="single-file")
    for overwrite in (False, True):
        report = quantize_checkpoint(llama, tmp_path / "q", format="single-file", shard_bytes=1, overwrite=overwrite)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["q", "q.quantmill.html", "q.quantmill.json"]
    assert (report["format"], qm.load_file(tmp_path / "q").keys()) == ("single-file", report["tensors"].keys())
    assert inspect_checkpoint(tmp_path / "q", verify=True)["verified"]["checked"]


@dataclass
class RecordingStage(Stage):
    name = "recording"

    setting: int
    is_interrupted: bool = False
    global_scale_names: set[str] = field(default_factory=set)

    def run_stage(self, context, results):
        self.global_scale_names |= results.global_scales.keys()
        if self.is_interrupted:
            raise KeyboardInterrupt

    def get_fingerprint_inputs(self):
        return self.setting


@pytest.mark.parametrize(("setting", "expected_resumed_shards"), [(1, 1), (2, 0)])
def test_added_stage_receives_results_and_extends_fingerprint(llama, tmp_path, setting, expected_resumed_shards):
    plan = plan_checkpoint(llama, "nvfp4")

    def run_with_stage(stage):
        return run_plan(replace(plan, stages=[*plan.stages, stage]), tmp_path / "q", RunOptions(), False, None)

    with pytest.raises(KeyboardInterrupt):
        run_with_stage(RecordingStage(1, is_interrupted=True))
    assert run_with_stage(stage := RecordingStage(setting)).resumed_shards == expected_resumed_shards
    assert stage.global_scale_names == plan.quantized.keys()
