"""GET /v1/capabilities and /v1/schemes."""

from itertools import product
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, ConfigDict, Field

from quantmill.backends.dtypes import FLOAT_TYPES
from quantmill.backends.problem import get_problem
from quantmill.formats.presets import PRESETS
from quantmill.formats.scales import SCALES
from quantmill.formats.scheme import STORES, Scheme
from quantmill.formats.values import VALUES
from quantmill.ops.quantization import METHODS
from quantmill.registry.report import capabilities
from quantmill.service.http.options import RequestOptions, StringList
from quantmill.service.http.request_context import RequestContext

router = APIRouter(prefix="/v1", tags=["catalogue"])
_EXAMPLE_SHAPE = (4096, 4096)


class CapabilitiesQuery(RequestOptions):
    scheme: StringList = Field([], description="Schemes to report instead of the presets.")


class Capabilities(BaseModel):
    model_config = ConfigDict(extra="allow")

    version: str
    devices: list[dict[str, Any]] = Field(description="The probed properties of each device.")
    backends: list[str]
    choices: list[dict[str, Any]] = Field(description="The kernel for each operation, scheme, device and dtype.")
    dropped: list[dict[str, str]] = Field(description="The kernels that failed their self-check.")


class Schemes(BaseModel):
    presets: dict[str, dict[str, str]]
    values: dict[str, dict[str, int | float]]
    scales: dict[str, dict[str, str | float]]
    stores: list[str]
    methods: list[str]


@router.get("/capabilities")
async def get_capabilities(request: Request, query: Annotated[CapabilitiesQuery, Query()]) -> Capabilities:
    """Returns the devices, the kernel selected for each request, and why the other kernels were not selected."""
    request_context, schemes = RequestContext(request), map(Scheme.parse, query.scheme)
    request_context.resources.kernel_quota.reserve_kernels(
        get_problem(scheme, _EXAMPLE_SHAPE, dtype) for scheme, dtype in product(schemes, FLOAT_TYPES)
    )
    report = await request_context.run_in_thread(lambda: capabilities(query.scheme or PRESETS, _EXAMPLE_SHAPE))
    return Capabilities(**report)


@router.get("/schemes")
async def get_schemes() -> Schemes:
    """Returns the presets, and the value, scale and storage types of custom schemes."""
    return Schemes(
        presets={name: {"scheme": str(Scheme.parse(name)), "alias": preset.alias} for name, preset in PRESETS.items()},
        values={row.name: {"bits": row.bits, "lo": row.quant_min, "hi": row.quant_max} for row in VALUES.values()},
        scales={row.name: {"dtype": row.torch_dtype, "largest": row.max_value} for row in SCALES.values()},
        stores=list(STORES),
        methods=list(METHODS),
    )
