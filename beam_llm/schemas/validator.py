"""Validates answers against a standardized schema."""

import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker, ValidationError
from jsonschema.validators import extend

# jsonschema knows more formats when optional packages are installed, so workers could disagree.
_CHECKED_FORMATS = ("date", "email", "ipv4", "ipv6", "uuid")


def _multiple_of(validator: Any, step: float, value: Any, schema: Any) -> Iterator[ValidationError]:
    """Compares decimals as they are written. In binary, 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    r"""To JSON Schema and the decoder "é" is `\W`, and to Python it is `\w`. Either reading passes."""
    if isinstance(value, str) and not (re.search(pattern, value) or re.search(pattern, value, re.ASCII)):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


_Validator = extend(Draft202012Validator, {"multipleOf": _multiple_of, "pattern": _pattern})


def validator_of(standard: Any) -> Any:
    return _Validator(standard, format_checker=FormatChecker(_CHECKED_FORMATS))
