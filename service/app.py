"""The FastAPI application."""

import asyncio
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from quantmill.service import health
from quantmill.service.http.middleware import RequestMiddleware
from quantmill.service.http.openapi import ERROR_RESPONSES, finalize_openapi_document
from quantmill.service.http.options import check_query
from quantmill.service.http.problem_details import build_error_response
from quantmill.service.http.shared_resources import SharedResources
from quantmill.service.jobs.api import job_routes, upload_routes
from quantmill.service.jobs.execution.scheduler import Scheduler
from quantmill.service.jobs.manager import JobManager
from quantmill.service.lifecycle import Lifecycle
from quantmill.service.settings import Settings
from quantmill.service.tensors import batch, capabilities, parity


def create_app(settings: Settings) -> FastAPI:
    """Builds the application, and locks `settings.data_dir` for this process."""
    app = FastAPI(
        title="quantmill",
        summary="Weight quantization, with the same bytes on every backend.",
        version=version("quantmill"),
        lifespan=_manage_lifespan,
        redoc_url=None,
        responses=ERROR_RESPONSES,
        exception_handlers={HTTPException: _handle_exception, RequestValidationError: _handle_exception},
        # A route's `name`, which defaults to its function's name, is its public operationId.
        generate_unique_id_function=lambda route: route.name,
        redirect_slashes=False,
    )
    app.state.lifecycle = lifecycle = Lifecycle()
    app.state.resources = SharedResources(settings, lifecycle.stopping)
    app.state.job_manager = JobManager(settings)
    app.add_middleware(RequestMiddleware, settings)
    # The batch routes parse their own query.
    app.include_router(batch.router)
    for module in (parity, capabilities, job_routes, upload_routes):
        app.include_router(module.router, dependencies=[Depends(check_query)])
    app.include_router(health.router)
    finalize_openapi_document(app, has_api_key=settings.api_key is not None)
    return app


async def _handle_exception(_: Request, error: Exception) -> Response:
    return build_error_response(error)


@asynccontextmanager
async def _manage_lifespan(app: FastAPI) -> AsyncIterator[None]:
    lifecycle: Lifecycle = app.state.lifecycle
    scheduler = Scheduler(app.state.job_manager, lifecycle.stopping)
    threads = [threading.Thread(target=component.run_loop, daemon=True) for component in (lifecycle, scheduler)]
    for thread in threads:
        thread.start()
    yield
    lifecycle.stopping.set()
    for thread in threads:
        await asyncio.to_thread(thread.join)
