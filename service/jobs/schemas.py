"""Request and response schemas of the job and upload routes."""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, create_model

from quantmill.checkpoint.planning.option_spec import OptionSpec
from quantmill.checkpoint.planning.options import JOB_OPTIONS
from quantmill.service.http.options import BoundedString, RequestOptions
from quantmill.service.jobs.storage.records import State
from quantmill.service.jobs.storage.uploads import ID_PATTERN


def _build_option_field(name: str, spec: OptionSpec) -> Any:
    string_type: Any = Annotated[str, Field(max_length=spec.max_length)]
    number_limits = Field(ge=spec.minimum, lt=spec.exclusive_maximum)
    annotations: dict[Any, Any] = {
        str: string_type,
        Path: string_type,
        int: Annotated[int, number_limits],
        float: Annotated[float, number_limits],
        bool: bool,
        list[str]: Annotated[list[string_type], Field(max_length=spec.max_items)],
        dict[str, str]: Annotated[dict[string_type, string_type], Field(max_length=spec.max_items)],
    }
    description = f"{spec.help} A file is a server path or an upload." if spec.value_type is Path else spec.help
    # Every job record stores its scheme. Any other omitted option is left to the library's default.
    if name == "scheme":
        return annotations[spec.value_type], Field(spec.default, description=description)
    if default_help := spec.describe_default():
        description += f" Default: {default_help}."
    return annotations[spec.value_type] | None, Field(None, description=description)


_option_fields = {name: _build_option_field(name, spec) for name, spec in JOB_OPTIONS.items() if spec.in_jobs_api}
_JobOptions: Any = create_model("JobOptions", __base__=RequestOptions, **_option_fields)


class JobRequest(_JobOptions):  # type: ignore[misc]
    source: BoundedString = Field(min_length=1, description="A path, a hub id, or an upload as `uploads/ID`.")
    output: BoundedString | None = Field(
        None, min_length=1, description="A path in the data directory. Default: `outputs/ID`."
    )
    delete_upload: str | None = Field(
        None, pattern=ID_PATTERN, description="The id of an upload to remove when the job ends."
    )


class File(BaseModel):
    name: str
    size: int


class Job(BaseModel):
    id: str
    state: State
    detail: str | None = Field(description="The reason why the job failed or was requeued.")
    source: str
    output: str = Field(description="The output path, relative to the data directory.")
    options: dict[str, Any]
    bytes_done: int = Field(description="The number of source bytes processed.")
    bytes_total: int | None = Field(description="The size of the source. Null until the source is opened.")
    bytes_per_second: float | None
    seconds_left: float | None
    attempts: int = Field(description="Greater than 1 if the job was resumed.")
    resumable: bool = Field(
        description="Whether the job failed, and the same request resumes from its completed shards."
    )
    created_at: datetime
    started_at: datetime | None
    ended_at: datetime | None
    files: list[File]
    private_output: bool = Field(description="For a succeeded job: whether a copy of the output must be owner-only.")
    report: dict[str, Any] | None = Field(description="The report without `tensors`. `/report` returns all of it.")


class Jobs(BaseModel):
    jobs: list[Job]


class Upload(BaseModel):
    id: str
    source: str = Field(description="The value for a job's `source`.")
    files: list[File]


class Uploads(BaseModel):
    uploads: list[Upload]


class StoredFile(File):
    source: str = Field(description="The value for a job's `source`.")
    sha256: str


def to_file_list(sizes: dict[str, int]) -> list[File]:
    return [File(name=name, size=size) for name, size in sizes.items()]
