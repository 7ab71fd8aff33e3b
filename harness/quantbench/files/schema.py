"""Between parsed JSON and annotated types. pydantic does the checking, and is imported on first use."""

from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from quantbench.phrases import printable

if TYPE_CHECKING:
    from pydantic import TypeAdapter
    from pydantic_core import ErrorDetails

Value = TypeVar("Value")

_WANTED = {
    "string_type": "text",
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a finite number",
    "finite_number": "a finite number",
    "list_type": "a list",
    "tuple_type": "a list",
    "dict_type": "an object",
    "dataclass_type": "an object",
}


class WrongField(ValueError):
    """Names the field. The caller names the file."""


class Bounds:
    """For `Annotated`, as pydantic's `Field(gt=0)` is, but with no import."""

    def __init__(self, **bounds: Any) -> None:
        self._bounds = bounds

    def __get_pydantic_core_schema__(self, kind: Any, handler: Any) -> Any:
        return handler(kind) | self._bounds


Positive = Annotated[float, Bounds(gt=0)]
Number = Annotated[int | float, Bounds(custom_error_type="float_type")]  # as `float`, 3 would come back as 3.0


def read_as(kind: type[Value], content: Any, name: str = "it") -> Value:
    """Strictly: "1" is no number, and nor is NaN, which would compare as never slower. Unknown fields are passed over.

    A ValueError from a dataclass's `__post_init__` becomes a WrongField with the same words.
    """
    import pydantic_core

    try:
        return _adapter(kind).validate_json(pydantic_core.to_json([content]))[0]  # type: ignore[arg-type]
    except pydantic_core.ValidationError as error:
        raise WrongField(printable(_explain(error.errors()[0], name))) from None
    except pydantic_core.PydanticSerializationError:
        raise WrongField(f"{name} holds text that is not Unicode, or is nested too deeply") from None


def as_plain(value: Any) -> Any:
    """Dataclasses as objects and tuples as lists, ready for `json.dumps`."""
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value)


@cache
def _adapter(kind: Any) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter

    # In a list, since a plain dataclass takes its settings only from what holds it.
    return TypeAdapter(list[kind], config={"strict": True, "allow_inf_nan": False})


def _explain(error: "ErrorDetails", name: str) -> str:
    field = next((part for part in reversed(error["loc"]) if isinstance(part, str)), name)
    if error["type"] == "missing":
        return f"{field} is missing" if isinstance(error["loc"][-1], str) else f"{field} lacks an item"
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    found = f"{field} is {repr(error['input'])[:40]}"
    wanted = _WANTED.get(error["type"]) or error["msg"].partition("Input should be ")[2]
    return f"{found}, not {wanted}" if wanted else f"{found}: {error['msg']}"
