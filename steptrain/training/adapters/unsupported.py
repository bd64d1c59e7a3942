"""The error for a part of another framework that an adapter does not provide."""

from steptrain.errors import UnsupportedError


class UnsupportedAttributeError(UnsupportedError, AttributeError):
    """Also an AttributeError, so that `hasattr` and `getattr` with a default still work."""


def unsupported_in(framework: str, name: str) -> UnsupportedAttributeError:
    manual = f"docs/{framework.lower()}.md"
    return UnsupportedAttributeError(
        f"{name} is a part of {framework} that steptrain does not provide. {manual} lists what it does"
    )
