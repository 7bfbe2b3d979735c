"""Holds the arguments of a call in Gemma 4's notation to the tool's schema.

llguidance holds the numbers, booleans and nulls. Strings, lists and objects are not written as in JSON, so
their rules are written here.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

from ..gemma import BARE_KEY, QUOTE, write_key
from ..json_text import type_of
from .grammar_check import GrammarError, Probes
from .lark import ANY_TEXT, AddedToken, Rules, containing, either, json_rule, literal, regex, tag_of
from .raw_values import NO_TEXT, RawValues, all_of, listed_values
from .schema_keywords import LIMITS
from .schema_subset import UNIONS, Schema, Subset, never

SCALARS = frozenset({"null", "boolean", "integer", "number"})
SCALAR_KEYWORDS = ("type", "enum", "const", *LIMITS["number"])
OBJECT_KEYWORDS = ("patternProperties", *LIMITS["object"])  # those that are not enforced
Conjuncts = list[Schema]  # a value must fit them all


class GemmaStrings:
    """Puts a text between Gemma's quotes."""

    hazard = literal(QUOTE[:2])  # a lexeme that may hold this could run on into the closing quote

    def __init__(self, rules: Rules, added_token: AddedToken) -> None:
        self._rules = rules
        self._quote = tag_of(QUOTE, added_token)
        self._has_token = added_token(QUOTE) is not None

    def around_terminal(self, text: str) -> str:
        text = self._rules.terminal(f"{text} & ~{containing(literal(QUOTE))}")
        return self.around_rule(text) if self._has_token else self._rules.terminal(self.around_rule(text))

    def around_rule(self, expression: str) -> str:
        return f"{self._quote} {expression} {self._quote}"


def own_keywords(schema: Schema) -> Schema:
    """Without those that lead to other schemas of the same value."""
    return {keyword: value for keyword, value in schema.items() if keyword not in ("$ref", "allOf", *UNIONS)}


def only(value: Any) -> Schema:
    """A schema for one value, which says so without `const` for a list or an object."""
    if isinstance(value, dict):
        properties = {key: only(member) for key, member in value.items()}
        closed = {"required": list(value), "additionalProperties": never()}
        return {"type": ["object"], "properties": properties} | closed
    if isinstance(value, list):
        items = [only(item) for item in value]
        return {"type": ["array"], "prefixItems": items, "minItems": len(value), "maxItems": len(value)}
    return {"const": value}


class GemmaArguments:
    """Writes the arguments of one tool. The subset is told what is skipped.

    Members come in alphabetical order, which is how the model's template shows them, or in the schema's.
    """

    def __init__(self, subset: Subset, rules: Rules, probes: Probes, strings: GemmaStrings) -> None:
        self._subset = subset
        self._rules = rules
        self._strings = strings
        self._raw = RawValues(subset, rules, probes)
        # By the id() of each schema, which the key's own entry keeps alive.
        self._written: dict[frozenset[int], tuple[Conjuncts, str | None]] = {}

    def write(self) -> str:
        arguments = self._value([self._subset.root, {"type": ["object"]}])
        if not arguments:
            raise GrammarError("no arguments fit it")
        return arguments

    def _value(self, schemas: Conjuncts) -> str | None:
        """The rule for the values that fit all of the schemas, or None if none does."""
        schemas = [schema for schema in schemas if schema]
        key = frozenset(map(id, schemas))
        if key not in self._written:
            name = self._rules.new_name()
            self._written[key] = (schemas, name)  # a part may refer to the whole
            options = [option for branch in self._branches(schemas) for option in self._options(branch)]
            self._rules.define(name, either(options or [NO_TEXT]))
            if not options:
                self._written[key] = (schemas, None)
        return self._written[key][1]

    def _branches(self, schemas: Conjuncts) -> Iterator[Conjuncts]:
        """Each way to choose among the unions, with all that the value must then fit."""
        for chosen in product(*(self._branches_of(schema) for schema in schemas)):
            yield [schema for branch in chosen for schema in branch]

    def _branches_of(self, schema: Schema) -> list[Conjuncts]:
        members = list(schema.get("allOf", ()))
        if "$ref" in schema:
            members.append(self._subset.definitions[schema["$ref"]])
        choices = [list(self._branches(members))]
        for keyword in UNIONS:
            if keyword in schema:
                choices.append([branch for member in schema[keyword] for branch in self._branches_of(member)])
        return [[schema, *(part for branch in chosen for part in branch)] for chosen in product(*choices)]

    def _options(self, branch: Conjuncts) -> list[str]:
        types = self._raw.types({"allOf": [own_keywords(schema) for schema in branch]})
        options = []
        if types & SCALARS:
            options.append(self._scalar(branch, sorted(types & SCALARS)))
        if "string" in types:
            options.append(self._string(branch))
        for kind, write in (("array", self._array), ("object", self._object)):
            if kind in types:
                options += [write([*branch, *listed]) for listed in listed_containers(branch, kind)]
        return [option for option in options if option]

    def _scalar(self, branch: Conjuncts, types: list[str]) -> str | None:
        limits = [{key: schema[key] for key in SCALAR_KEYWORDS if key in schema} for schema in branch]
        schema = all_of([*limits, {"type": types}])
        return None if self._raw.is_unsatisfiable(schema) else self._rules.rule(json_rule(schema))

    def _string(self, branch: Conjuncts) -> str | None:
        keywords = ("enum", "const", *LIMITS["string"])
        limits = [{key: schema[key] for key in keywords if key in schema} for schema in branch]
        if any(limits) and self._raw.is_unsatisfiable(all_of([*limits, {"type": ["string"]}])):
            return None
        conditions = [condition for schema in branch for condition in self._raw.string_limits(schema)]
        return self._strings.around_terminal(self._rules.terminal(" & ".join(conditions) or ANY_TEXT))

    def _array(self, branch: Conjuncts) -> str | None:
        least = max((schema.get("minItems", 0) for schema in branch), default=0)
        most = min((schema["maxItems"] for schema in branch if "maxItems" in schema), default=None)
        # These have a rule each. The first always does, since no comma comes before it.
        placed = max([1, *(len(schema.get("prefixItems", ())) for schema in branch)])
        items = []
        for place in range(placed + 1):
            item = None if place == most else self._value([item_at(schema, place) for schema in branch])
            if not item:
                most = place
                break
            items.append(item)
        if most is not None and most < least:
            return None
        rest = ""
        if len(items) > placed:
            rest = f'("," {items.pop()}){{{max(0, least - placed)},{"" if most is None else most - placed}}}'
        for place in reversed(range(len(items))):
            comma = '","' if place else ""
            rest = self._rules.rule(f"{comma} {items[place]} {rest}") + ("" if place < least else "?")
        return f'"[" {rest} "]"'

    def _object(self, branch: Conjuncts) -> str | None:
        for schema, keyword in product(branch, OBJECT_KEYWORDS):
            if keyword in schema:
                self._raw.skip(schema, keyword)
        required = {name: None for schema in branch for name in schema.get("required", ())}
        names = {name: None for schema in branch for name in schema.get("properties", ())} | required
        members = {}
        for name in names:
            if value := self._value([member_at(schema, name) for schema in branch]):
                members[name] = f"{self._key(name)} {value}"
            elif name in required:
                return None
        other = self._value([member_at(schema, None) for schema in branch])
        other = other and self._rules.rule(f"{self._other_key(list(names))} {other}")
        orders = dict.fromkeys([tuple(sorted(members, key=str.lower)), tuple(members)])
        bodies = [
            self._members([(members[name], name in required) for name in order], other) for order in orders
        ]
        return f'"{{" {either(bodies)} "}}"'

    def _members(self, members: list[tuple[str, bool]], other: str | None) -> str:
        """Each comes with whether it is required. Any number of the `other` may follow."""
        later = f'("," {other})*' if other else ""  # the members from here on, after an earlier one
        first = f"({other} {later})?" if other else '""'  # the same, after none
        for member, is_required in reversed(members):
            if is_required:
                first = self._rules.rule(f"{member} {later}")
                later = self._rules.rule(f'"," {member} {later}')
            else:
                first = self._rules.rule(f"{member} {later} | {first}")
                later = self._rules.rule(f'("," {member})? {later}')
        return first

    def _key(self, name: str) -> str:
        if write_key(name) == name:
            return literal(f"{name}:")
        return f'{self._strings.around_terminal(literal(name))} ":"'

    def _other_key(self, names: list[str]) -> str:
        unlisted = f" & ~{either(map(literal, names))}" if names else ""
        bare = self._rules.terminal(f'({regex(BARE_KEY.pattern)}{unlisted}) ":"')
        return either([bare, f'{self._strings.around_terminal(ANY_TEXT + unlisted)} ":"'])


def listed_containers(branch: Conjuncts, kind: str) -> list[Conjuncts]:
    """For each list or object that the schemas' enums leave, what else it must fit."""
    lists = [values for schema in branch for values in listed_values(schema)]
    if not lists:
        return [[]]
    return [
        [only(value)] for value in lists[0] if type_of(value) == kind and all(value in each for each in lists)
    ]


def item_at(schema: Schema, place: int) -> Schema:
    prefix = schema.get("prefixItems", ())
    item: Schema = prefix[place] if place < len(prefix) else schema.get("items", {})
    return item


def member_at(schema: Schema, name: str | None) -> Schema:
    """None stands for any name that is not listed. One that a pattern might match is held to nothing."""
    unlisted = {} if "patternProperties" in schema else schema.get("additionalProperties", {})
    member: Schema = schema.get("properties", {}).get(name, unlisted)
    return member
