"""The base model and the validation of query parameters and JSON options."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, TypeVar, get_origin

from fastapi import HTTPException, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.datastructures import QueryParams

from quantmill.service.http.limits import MAX_LIST_LENGTH

_Item = TypeVar("_Item")
BoundedString = Annotated[str, Field(max_length=1024)]
BoundedList = Annotated[list[_Item], Field(max_length=MAX_LIST_LENGTH)]
StringList = BoundedList[BoundedString]


class RequestOptions(BaseModel):
    # Ignoring a misspelled option could silently select the wrong scheme, or make a parity gate pass.
    model_config = ConfigDict(extra="forbid")


def check_unique_names(location: str, names: Sequence[str]) -> None:
    if len(set(names)) < len(names):
        ((name, count),) = Counter(names).most_common(1)
        raise HTTPException(422, f"{location}.{name}: takes one value, but is given {count} times")


def parse_query(model: type[RequestOptions], query: QueryParams) -> dict[str, str | list[str]]:
    """Returns the input for `model`. Only a parameter whose field is a list may be repeated."""
    list_field_names = {name for name, field in model.model_fields.items() if get_origin(field.annotation) is list}
    check_unique_names("query", [name for name, _ in query.multi_items() if name not in list_field_names])
    return {name: query.getlist(name) if name in list_field_names else query[name] for name in query}


async def check_query(request: Request) -> None:
    """A route dependency that rejects repeated and unknown query parameters, which FastAPI would accept."""
    if request.scope["query_string"]:
        fields = request.scope["route"].dependant.query_params
        model = fields[0].field_info.annotation if fields else RequestOptions
        with locate_validation_errors("query"):
            model.model_validate(parse_query(model, request.query_params))


@contextmanager
def locate_validation_errors(location: str) -> Iterator[None]:
    """Converts a ValidationError to a RequestValidationError under `location`, which is "query" or "body"."""
    try:
        yield
    except ValidationError as error:
        errors = error.errors(include_input=False, include_url=False)
        raise RequestValidationError([entry | {"loc": (location, *entry["loc"])} for entry in errors]) from None
