"""The validated description of a run."""

from steptrain.spec.changes import check_search, merge
from steptrain.spec.schema import Spec
from steptrain.spec.validation import parse

__all__ = ["Spec", "merge", "parse_spec"]


def parse_spec(value: object) -> Spec:
    """Validate a spec as users write it. None is the empty spec. Raises InputError naming the field."""
    spec = parse(Spec, {} if value is None else value, "the spec")
    if spec.search is not None:
        check_search(spec)
    return spec
