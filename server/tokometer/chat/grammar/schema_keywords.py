"""What each keyword of a JSON schema holds, and which values it bears on."""

import sys
from typing import Any

from .schema_subset import TYPES

# Keywords that hold no schema, by the type that they limit. Where two cannot be enforced together,
# the earlier one stays.
LIMITS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "array": ("minItems", "maxItems"),
    "object": ("minProperties", "maxProperties"),
}
# Keywords that llguidance lacks, by the type that they limit.
UNSUPPORTED = {
    "any": ("not", "if", "$dynamicRef", "$recursiveRef"),
    "array": ("uniqueItems", "contains", "unevaluatedItems"),
    "object": ("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
}
# The other keywords that bear on one type alone.
STRUCTURE = {
    "array": ("prefixItems", "items", "additionalItems"),
    "object": ("properties", "required", "patternProperties", "additionalProperties", "propertyNames"),
}
COUNTS = ("minLength", "maxLength", *LIMITS["array"], *LIMITS["object"])
SINGLE_SCHEMAS = ("additionalProperties", "additionalItems", "propertyNames")
# The formats that llguidance knows.
FORMATS = frozenset(
    {"date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri", "unknown"}
)
# Beside each of these formats, zod writes a pattern that says the same.
SPELLED_OUT_FORMATS = frozenset(
    {"starts_with", "ends_with", "includes", "lowercase", "uppercase", "base64", "base64url", "hex"}
    | {"cuid", "cuid2", "ulid", "nanoid", "xid", "ksuid", "guid", "e164", "cidrv4", "cidrv6"}
)


def is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def idle_keywords(schema: dict[str, Any]) -> set[str]:
    """The keywords that bear only on types that the schema rules out."""
    names = schema.get("type")
    if unmet_form("type", names):
        return set()
    names = [names] if isinstance(names, str) else names
    types = {"any", *("number" if name == "integer" else name for name in names or ())}
    tables = (LIMITS, UNSUPPORTED, STRUCTURE)
    return {keyword for table in tables for name in table.keys() - types for keyword in table[name]}


def unmet_form(keyword: str, value: Any) -> str | None:
    """What the keyword's value must be, if it is not."""
    match keyword:
        case "type":
            names = value if isinstance(value, list) else [value]
            valid = all(isinstance(name, str) and name in TYPES for name in names)
            form = f"one or more of {', '.join(sorted(TYPES))}"
        case "$ref" | "pattern" | "format":
            valid, form = isinstance(value, str), "a string"
        case "enum" | "allOf" | "anyOf" | "oneOf" | "prefixItems":
            valid, form = isinstance(value, list), "a list"
        case "properties" | "patternProperties":
            valid, form = isinstance(value, dict), "an object"
        case "required":
            valid = isinstance(value, list) and all(isinstance(name, str) for name in value)
            form = "a list of names"
        case "items":
            valid, form = is_schema(value) or isinstance(value, list), "a schema"
        case "exclusiveMinimum" | "exclusiveMaximum":  # a boolean in draft 4
            valid, form = isinstance(value, int | float), "a number"
        case _ if keyword in LIMITS["number"]:
            valid, form = is_number(value), "a number"
        case _ if keyword in COUNTS:
            valid, form = is_number(value) and value >= 0 and value == int(value), "a whole number"
        case _ if keyword in SINGLE_SCHEMAS:
            valid, form = is_schema(value), "a schema"
        case _:
            return None
    return None if valid else form


def allows_all(schema: Any) -> bool:
    return schema is True or schema == {}


def limits_nothing(keyword: str, schema: dict[str, Any]) -> bool:
    """Generators write such keywords, and a strict schema is not refused for them."""
    value = schema[keyword]
    match keyword:
        case "uniqueItems":
            return not value or schema.get("maxItems") in (0, 1)
        case "if":
            return "then" not in schema and "else" not in schema
        case "not":
            return value is False
        case "unevaluatedItems":
            return allows_all(value) or is_schema(schema.get("items"))
        case "unevaluatedProperties":
            return allows_all(value) or "additionalProperties" in schema
        case "dependencies" | "dependentRequired" | "dependentSchemas":
            return not value
        case "minimum":
            return bool(value <= -sys.float_info.max)
        case "maximum":
            return bool(value >= sys.float_info.max)
        case "format":
            has_pattern = any(
                isinstance(part, dict) and "pattern" in part for part in [schema, *schema.get("allOf", ())]
            )
            return value in SPELLED_OUT_FORMATS and has_pattern
    return False
