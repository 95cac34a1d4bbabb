"""The service's settings, from QUANTMILL_* variables."""

import ipaddress
import re
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from quantmill.formats.errors import QuantmillError
from quantmill.formats.geometry import MAX_RANK
from quantmill.ops.files.file_io import translate_file_errors
from quantmill.ops.files.path_checks import is_directory
from quantmill.ops.files.paths import is_url
from quantmill.service.environment import VARIABLE_PREFIX, check_variable_names, is_service_link

_SIZE_PATTERN = re.compile(r"[0-9_]+|[0-9]*\.?[0-9]+\s*[A-Za-z]+")
# In many locales, a dot before exactly three digits separates thousands.
_AMBIGUOUS_NUMBER_PATTERN = re.compile(r"\+?[1-9][0-9]{0,2}\.[0-9]{3}(?![0-9]|[eE][-+0-9])")


def _check_size(value: object) -> object:
    """Rejects a string of which pydantic would parse only a prefix: it reads 2,000,000 and 2.000 as 2."""
    if isinstance(value, str) and not _SIZE_PATTERN.fullmatch(value):
        raise ValueError(f"{value!r} is not a size such as 2000000, 2MB or 1.5GiB")
    return value


def _check_local_path(value: object) -> object:
    if isinstance(value, str | Path) and is_url(value):
        raise ValueError(f"{str(value)!r} is a URL, and only local directories are supported")
    return value


Size = Annotated[ByteSize, Field(gt=0), BeforeValidator(_check_size)]
DirectoryPath = Annotated[
    Path, BeforeValidator(_check_local_path), AfterValidator(lambda path: path.expanduser().resolve())
]
# Splits on colons like PATH, but not at "://", so that `_check_local_path` can report a URL.
_PATH_LIST_VALIDATOR = BeforeValidator(
    lambda text: [*filter(None, re.split(r":(?!//)", text))] if isinstance(text, str) else text
)


class Settings(BaseSettings):
    """Each field is read from QUANTMILL_ plus its `validation_alias`, or plus its name if it has no alias."""

    model_config = SettingsConfigDict(
        env_prefix=VARIABLE_PREFIX, env_prefix_target="all", env_ignore_empty=True, frozen=True
    )

    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    root_path: str = ""
    api_key: SecretStr | None = None
    require_gpu: bool = False
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(str.lower)] = "info"
    compute_threads: PositiveInt = 4
    shutdown_timeout: PositiveInt = Field(20, validation_alias="shutdown_seconds")

    data_dir: DirectoryPath = Path("~/.local/share/quantmill")
    model_roots: Annotated[list[DirectoryPath], NoDecode, _PATH_LIST_VALIDATOR] = []
    allow_hub: bool = True
    ray: str | None = None
    retention_hours: PositiveFloat | None = None

    max_body_bytes: Size = ByteSize(2 << 30)
    max_header_bytes: Size = ByteSize(16 << 20)
    max_json_bytes: Size = ByteSize(1 << 20)
    max_json_depth: int = Field(40, ge=4, le=200)
    max_tensors: PositiveInt = 20_000
    max_rank: int = Field(MAX_RANK, ge=1, le=MAX_RANK)
    max_response_bytes: Size = Field(ByteSize(4 << 30), validation_alias="max_answer_bytes")
    max_parity_cases: PositiveInt = 5_000
    max_parity_elements: PositiveInt = 1 << 30
    max_kernels: int = Field(1024, ge=0)
    max_memory_bytes: Size = ByteSize(8 << 30)
    max_waiting_requests: int = Field(256, ge=0, validation_alias="max_waiting")
    max_connections: PositiveInt = 900
    queue_timeout: PositiveFloat = Field(30, validation_alias="wait_seconds")
    stall_timeout: float = Field(60, gt=0, allow_inf_nan=False, validation_alias="stall_seconds")
    max_queued_jobs: PositiveInt = 1000
    max_storage_bytes: Size = ByteSize(2 << 40)

    @model_validator(mode="before")
    @classmethod
    def _normalize_values(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Strips the spaces and carriage returns that a .env file can leave, and ignores Kubernetes' QUANTMILL_PORT."""
        stripped = {name: value.strip() if isinstance(value, str) else value for name, value in values.items()}
        if is_service_link(stripped.get("port")):
            del stripped["port"]
        # Keep a blank `api_key`, so that validation rejects it instead of treating it as unset.
        return {name: value for name, value in stripped.items() if value != "" or name == "api_key"}

    @field_validator("*", mode="wrap")
    @classmethod
    def _check_thousands_separator(cls, value: object, parse: ValidatorFunctionWrapHandler) -> Any:
        parsed = parse(value)
        if isinstance(parsed, int | float) and isinstance(value, str) and _AMBIGUOUS_NUMBER_PATTERN.match(value):
            raise ValueError(
                f"the dot in {value!r} could be a thousands separator; remove it, or write more or fewer decimals"
            )
        return parsed

    @field_validator("root_path")
    @classmethod
    def _normalize_root_path(cls, root_path: str) -> str:
        segments = [segment for segment in root_path.split("/") if segment]
        if not all(re.fullmatch(r"[A-Za-z0-9._~@+=-]+", segment) for segment in segments):
            raise ValueError(f"{root_path!r} is not a URL path such as /quantmill")
        return "".join(f"/{segment}" for segment in segments)

    @field_validator("api_key", mode="before")
    @classmethod
    def _validate_api_key(cls, key: str | None) -> str | None:
        """Strips whitespace: a key read from a file ends in a newline, which is invalid in an HTTP header."""
        if key is not None and not (key.strip() and key.strip().isprintable()):
            raise ValueError("the API key must be a single printable line that is not blank")
        return key and key.strip()


def load_settings(**overrides: Any) -> Settings:
    """Reads and validates the environment variables. Each override that is not None takes precedence."""
    check_variable_names(map(get_variable_name, Settings.model_fields))
    try:
        settings = Settings(**{name: value for name, value in overrides.items() if value is not None})
    except ValidationError as error:
        messages = (f"{get_variable_name(str(entry['loc'][0]))}: {entry['msg']}" for entry in error.errors())
        raise QuantmillError("; ".join(messages)) from None
    if settings.api_key is None and not is_loopback(settings.host):
        raise QuantmillError(f"host {settings.host!r} is not loopback; set QUANTMILL_API_KEY, or use 127.0.0.1")
    for root in settings.model_roots:
        with translate_file_errors("use QUANTMILL_MODEL_ROOTS", root):
            if not is_directory(root):
                raise QuantmillError(f"QUANTMILL_MODEL_ROOTS: {root} is not a directory")
    return settings


def get_variable_name(setting_name: str) -> str:
    """`setting_name` is a field of `Settings`, or a field's alias."""
    field = Settings.model_fields.get(setting_name)
    return f"{VARIABLE_PREFIX}{(field and field.validation_alias) or setting_name}".upper()


@lru_cache(maxsize=16)
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
