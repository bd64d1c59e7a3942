"""The queries and answers that several routes share."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, WithJsonSchema

from steptrain.runs.ids import RUN_ID, check_run_id, new_run_id
from steptrain.runs.records import Record
from steptrain.spec.validation import Strict
from steptrain.views.runs import RunView
from steptrain.views.searches import SearchView

RunId = Annotated[str, AfterValidator(check_run_id), WithJsonSchema({"type": "string", "pattern": f"^{RUN_ID}$"})]

AnyRun = SearchView | RunView


class NewId(Strict):
    id: RunId = Field(default_factory=new_run_id, description="Naming the id makes the request safe to repeat.")


class Deleted(Record):
    id: str
    deleted: Literal[True] = True


class Problem(Record):
    code: str
    message: str
    field: str | None = Field(description="The dotted path of the key at fault, where there is one.")


class Refusal(Record):
    error: Problem
