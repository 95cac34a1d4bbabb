"""A job's options. A new option is one field here, which also gives it a flag and a field in the jobs API.

`quantmill --help` imports this module, so everything that loads torch is imported where it is used.
"""

# `declare_option` returns a `dataclasses.field`.
# ruff: noqa: RUF009
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, Self

from quantmill.checkpoint.datasets.identifiers import is_dataset_url
from quantmill.checkpoint.planning.option_spec import declare_option, get_option_specs, to_list
from quantmill.formats.errors import CheckpointError, format_unknown_name
from quantmill.formats.presets import PRESETS
from quantmill.formats.scheme import Scheme

if TYPE_CHECKING:
    import torch

    from quantmill.checkpoint.datasets.dataset import Dataset
    from quantmill.checkpoint.sources.source import Location, Source


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """Where a job runs, and which files it may open and copy. These affect the weights only under `calibrated`."""

    # A service matches each pattern recursively against the source's files during the request, so the limits are lower.
    include: Sequence[str] = declare_option(
        (), list[str], "Also copy source files matching these globs.", metavar="GLOB", max_items=256, max_length=1024
    )
    device: "torch.device | str" = declare_option(
        "auto", str, "The device for the kernels: cpu, cuda, cuda:N, or auto for a GPU if one is usable."
    )
    backend: str | None = declare_option(None, str, "Use this backend or fail.", default_help="the fastest")
    ray: str | None = declare_option(
        None, str, "Run the shards on the Ray cluster at HOST:PORT, or `local`.", metavar="ADDRESS", in_jobs_api=False
    )
    allow_pickle: bool = True
    allow_hub: bool = True

    def __post_init__(self) -> None:
        from quantmill.registry.devices import find_device
        from quantmill.registry.selection import parse_backend

        for name, spec in get_option_specs(type(self)).items():
            vars(self)[name] = spec.parse_value(name, getattr(self, name))
        vars(self).update(backend=parse_backend(self.backend), include=parse_include(self.include))
        if self.ray is None:
            find_device(self.device, self.backend)
        elif not self.ray:
            raise CheckpointError("ray must be HOST:PORT, auto or local, got an empty string")
        else:
            vars(self)["device"] = _parse_choice(
                "device for Ray, which picks the GPU itself,", self.device, ("auto", "cpu", "cuda")
            )

    @classmethod
    def from_keywords(cls, **options: Any) -> Self:
        field_names = [option.name for option in fields(cls)]
        if unknown_names := sorted(options.keys() - set(field_names)):
            raise CheckpointError(format_unknown_name("option", unknown_names[0], field_names))
        return cls(**options)

    def open_source(self, location: "Location") -> "Source":
        source = self._open_location(location)
        if self.include and not source.is_model:
            raise CheckpointError(f"include selects files of a model directory, and {source.label} is a single file")
        return source

    def _open_location(self, location: "Location") -> "Source":
        from quantmill.checkpoint.sources.source import open_source

        return open_source(location, allow_pickle=self.allow_pickle, allow_hub=self.allow_hub, include=self.include)


@dataclass(frozen=True, kw_only=True)
class QuantizeOptions(RunOptions):
    """Each field is a keyword of `quantize_checkpoint` and a key of the manifest."""

    scheme: Scheme | str = declare_option("int4", str, f"{', '.join(PRESETS)}, or scheme text such as int4,block=32.")
    method: str = declare_option("search", str, "absmax, search or calibrated.")
    calibration: str | os.PathLike[str] | None = declare_option(
        None,
        Path,
        "Texts or chats to calibrate on: a text, JSON, JSONL, CSV or Parquet file, a directory, or a Hub data set id.",
        metavar="FILE|DATASET",
        default_help="text sampled from the model",
    )
    calibration_field: str | None = declare_option(
        None, str, "The field with the text or chat, or PROMPT,COMPLETION.", metavar="NAME", default_help="detected"
    )
    calibration_subset: str | None = declare_option(
        None, str, "The subset (config) of the data set.", metavar="NAME", default_help="the data set's default"
    )
    calibration_split: str | None = declare_option(
        None, str, "The split of the data set.", metavar="NAME", default_help="train"
    )
    calibration_tokens: int | None = declare_option(
        None, int, "The number of tokens to calibrate on.", minimum=2, metavar="N", default_help="from the layer sizes"
    )
    sequence_length: int | None = declare_option(
        None, int, "The tokens in each calibration sequence.", minimum=2, metavar="N", default_help="256"
    )
    seed: int = declare_option(0, int, "The seed for sampling calibration text from the model or the data.")
    adapter: str | os.PathLike[str] | None = declare_option(
        None,
        str,
        "A LoRA adapter to merge into the source: a PEFT directory or a Hub id. `none` ignores the source's own.",
        metavar="PATH|ID",
    )
    format: str | None = declare_option(
        None, str, "The output format.", default_help="compressed-tensors for a model, native for a file"
    )
    keep: Sequence[str] = declare_option((), list[str], "Do not quantize tensors matching these globs.", metavar="GLOB")
    overrides: Mapping[str, Scheme | str] = declare_option(
        (), dict[str, str], "A scheme for each glob. The first match applies.", flag="--override", metavar="GLOB=SCHEME"
    )
    tensor_parallel: int = declare_option(
        1, int, "Align blocks with each layer's partitions for this many ranks.", minimum=1, metavar="N"
    )
    runtime: str | None = declare_option(None, str, "What must load the output: transformers, vllm or quantmill.")
    # The default is small enough to distribute a large model over many workers, and to lose little work in a crash.
    shard_bytes: int = declare_option(
        2 << 30, int, "The size of each weight file.", minimum=1, flag="--shard-size", metavar="SIZE", is_byte_size=True
    )
    dtype: "torch.dtype | str | None" = declare_option(
        None, str, "float32, float16 or bfloat16, for unquantized tensors and scales.", default_help="the source's"
    )

    def __post_init__(self) -> None:
        from quantmill.backends.dtypes import get_dtype_name
        from quantmill.checkpoint.output_formats.base import RUNTIMES
        from quantmill.checkpoint.output_formats.registry import OUTPUT_FORMATS
        from quantmill.ops.inputs import parse_float_dtype
        from quantmill.ops.quantization import METHODS

        super().__post_init__()
        vars(self).update(
            method=_parse_choice("method", self.method, (*METHODS, "calibrated")),
            format=None if self.format is None else _parse_choice("format", self.format, OUTPUT_FORMATS),
            runtime=None if self.runtime is None else _parse_choice("runtime", self.runtime, RUNTIMES),
            dtype=None if self.dtype is None else get_dtype_name(parse_float_dtype(self.dtype)),
        )
        if self.adapter is not None and not (isinstance(self.adapter, str | os.PathLike) and os.fspath(self.adapter)):
            raise CheckpointError(f"adapter must be a path or a Hub id, got {self.adapter!r}")
        for scheme in (self.scheme, *self.overrides.values()):
            Scheme.parse(scheme)
        if self.method != "calibrated" and (self.calibration is not None or self.seed):
            raise CheckpointError(f"calibration and seed require --method calibrated, got {self.method!r}")
        for name in ("calibration_field", "calibration_subset", "calibration_split"):
            if (value := getattr(self, name)) is not None and (self.calibration is None or not isinstance(value, str)):
                raise CheckpointError(f"{name} must be a string, and requires --calibration; got {value!r}")
        for name in ("calibration_tokens", "sequence_length"):
            if self.method != "calibrated" and getattr(self, name) is not None:
                raise CheckpointError(f"{name} requires --method calibrated, got {self.method!r}")
        if self.calibration_tokens and (self.sequence_length or 0) > self.calibration_tokens:
            raise CheckpointError(
                f"sequence_length ({self.sequence_length}) exceeds calibration_tokens ({self.calibration_tokens})"
            )
        if self.method == "calibrated" and self.ray is not None:
            raise CheckpointError("the method `calibrated` runs on one machine; omit --ray, or use `search`")

    def _open_location(self, location: "Location") -> "Source":
        from quantmill.checkpoint.sources.adapters.opening import open_adapted_source
        from quantmill.checkpoint.sources.hub import DownloadOptions

        download_options = DownloadOptions(self.allow_pickle, self.include)
        return open_adapted_source(location, self.adapter, self.allow_hub, download_options)

    def open_dataset(self) -> "Dataset | None":
        from quantmill.checkpoint.datasets.dataset import check_first_document, open_dataset

        if self.calibration is None:
            return None
        dataset = open_dataset(
            self.calibration,
            field=self.calibration_field,
            subset=self.calibration_subset,
            split=self.calibration_split,
            allow_hub=self.allow_hub,
        )
        check_first_document(dataset)
        return dataset

    def to_manifest(self, dataset: "Dataset | None") -> dict[str, Any]:
        """Returns the options that determine the output, as JSON. `dataset` is the result of `open_dataset`."""
        # The report has the adapter's label instead of its path.
        omitted_names = {"adapter", *(option.name for option in fields(RunOptions))}
        values = {name: value for name, value in vars(self).items() if name not in omitted_names}
        # An identity replaces the path, because the manifest is published and determines whether a run can resume.
        values["calibration"] = dataset and dataset.identity
        overrides = {pattern: str(scheme) for pattern, scheme in self.overrides.items()}
        return values | {"scheme": str(self.scheme), "overrides": overrides}


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """Parameters of `quantize_checkpoint` that the plan does not depend on."""

    overwrite: bool = declare_option(False, bool, "Replace an existing quantmill output.")
    dry_run: bool = declare_option(False, bool, "Report the plan and write nothing.")


# The order is part of the request digests in existing job stores.
JOB_OPTIONS = get_option_specs(QuantizeOptions) | get_option_specs(OutputOptions)


def list_input_files(options: Mapping[str, Any]) -> list[str]:
    """Returns the names of the entries of `options` that are paths of files to read."""
    names = [name for name, spec in JOB_OPTIONS.items() if spec.value_type is Path and options.get(name) is not None]
    return [name for name in names if not is_dataset_url(options[name])]


def parse_include(include: Any) -> list[str]:
    for pattern in (patterns := to_list(include)):
        is_valid = isinstance(pattern, str) and pattern and "\0" not in pattern
        if not is_valid or PurePosixPath(pattern).is_absolute() or ".." in PurePosixPath(pattern).parts:
            raise CheckpointError(
                f"include takes string patterns relative to the source directory, such as 'docs/*'; got {pattern!r}"
            )
    return patterns


def _parse_choice(label: str, value: object, choices: Collection[str]) -> str:
    if (normalized_value := str(value).lower().replace("_", "-")) not in choices:
        raise CheckpointError(format_unknown_name(label, value, choices))
    return normalized_value
