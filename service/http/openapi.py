"""OpenAPI descriptions that FastAPI cannot infer, because the routes read their own bodies to enforce the limits."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from quantmill.service.http.auth import HEALTH_PATHS
from quantmill.service.http.body_reader import BINARY_MEDIA_TYPE, JSON_MEDIA_TYPE
from quantmill.service.http.problem_details import PROBLEM_MEDIA_TYPE, Problem

Content = dict[str, dict[str, Any]]
BINARY_CONTENT: Content = {BINARY_MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}}}
_REFERENCE_TEMPLATE = "#/components/schemas/{model}"
_SECURITY_SCHEME = {"type": "http", "scheme": "bearer", "description": "The value of QUANTMILL_API_KEY, if it is set."}
_referenced_models: dict[str, type[BaseModel]] = {}


def describe_json_content(model: type[BaseModel], example: object = None, media_type: str = JSON_MEDIA_TYPE) -> Content:
    _referenced_models[model.__name__] = model
    schema = {"schema": {"$ref": _REFERENCE_TEMPLATE.format(model=model.__name__)}}
    return {media_type: schema if example is None else schema | {"example": example}}


def describe_request_body(content: Content, required: bool = True) -> dict[str, Any]:
    return {"requestBody": {"required": required, "content": content}}


def describe_query_parameters(model: type[BaseModel]) -> dict[str, Any]:
    fields = model.model_json_schema()["properties"]
    return {
        "parameters": [
            {"name": name, "in": "query", "description": schema["description"], "schema": schema}
            for name, schema in fields.items()
        ]
    }


_PROBLEM_CONTENT = describe_json_content(Problem, media_type=PROBLEM_MEDIA_TYPE)
_RETRY_HEADERS = {"Retry-After": {"description": "Seconds to wait, with 429 and 503.", "schema": {"type": "integer"}}}
_RETRYABLE_PROBLEM = {"content": _PROBLEM_CONTENT, "headers": _RETRY_HEADERS}
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"description": "The request is rejected; see `detail`.", **_RETRYABLE_PROBLEM},
    "503": {"description": "The service is busy, starting or stopping.", **_RETRYABLE_PROBLEM},
}
INSUFFICIENT_STORAGE_RESPONSE: dict[int | str, dict[str, Any]] = {
    507: {"description": "The quota or the disk is full.", "content": _PROBLEM_CONTENT}
}


def finalize_openapi_document(app: FastAPI, has_api_key: bool) -> None:
    """Adds the referenced schemas and the security scheme to the cached document. Call after adding the routes."""
    document = app.openapi()
    _, schemas = models_json_schema(
        [(model, "validation") for model in _referenced_models.values()], ref_template=_REFERENCE_TEMPLATE
    )
    components = document.setdefault("components", {})
    components["schemas"] = schemas["$defs"] | components.get("schemas", {})
    components["securitySchemes"] = {"key": _SECURITY_SCHEME}
    for path, operations in document["paths"].items():
        for operation in operations.values():
            if path not in HEALTH_PATHS:
                operation["security"] = [{"key": []}] if has_api_key else [{"key": []}, {}]
