"""Field types that the request models share."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Annotated, Any

import orjson
from pydantic import AfterValidator, BeforeValidator, Field

from scheduler.models import limits
from scheduler.models.shapes import TRAIT
from scheduler.models.units import BYTES_PER_UNIT, parse_duration_s, parse_number, parse_size_mib, parse_whole, shown

_RESOURCE_NAME = re.compile(r"[a-z][a-z0-9_./-]{0,62}")
SECRET_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"
_BUILT_IN = re.compile(r"cpu|vms|(memory|disk)(_.*)?")
_TOO_DEEP = f"is nested more than {limits.METADATA_NESTING} deep"


def parse_text(value: object) -> str:
    if type(value) is int:
        value = shown(value) if abs(value) < 10**40 else None
    if not isinstance(value, str):
        raise ValueError(f"must be text, not {shown(value)}")
    text = value.strip()
    if not text:
        raise ValueError("must not be empty")
    # Padding counts too, in the end, since caches keep what was given.
    if len(value) > limits.NAME_LENGTH and (len(text) > limits.NAME_LENGTH or len(value) > 2 * limits.NAME_LENGTH):
        raise ValueError(f"is longer than {limits.NAME_LENGTH} characters")
    if not text.isprintable():
        raise ValueError(f"{shown(text)} holds a character that cannot be printed")
    return text


def parse_name(value: object) -> str:
    name = parse_text(value)
    # A slash joins tenant and name in an id; a leading dash would read as an option in a command.
    if "/" in name or name[0] == "-":
        raise ValueError(f"{shown(name)} must not hold '/' or start with '-'")
    return name


def parse_label_value(value: object) -> str:
    return str(value).lower() if type(value) in (bool, float) else parse_text(value)


def _by_key(mapping: object, most: int, parse_value: Callable[[Any], Any]) -> dict[str, Any]:
    """Keys are lower-cased, since spreadsheet columns come in any letter case."""
    if not isinstance(mapping, (dict, Mapping)):
        raise ValueError(f"must be a mapping of names to values, not {shown(mapping)}")
    if len(mapping) > most:
        raise ValueError(f"has more than {most} entries")
    parsed = {}
    for given_key, value in mapping.items():
        try:
            key = parse_text(given_key).lower()
            if key.startswith(TRAIT):
                raise ValueError(f"must not start with {TRAIT!r}")
            if key in parsed:
                raise ValueError("is given twice")
            parsed[key] = parse_value(value)
        except ValueError as error:
            raise ValueError(f"{shown(given_key)}: {error}") from None
    return dict(sorted(parsed.items()))


def _label_values(value: object) -> str | list[str]:
    if not isinstance(value, (list, tuple)):
        return parse_label_value(value)
    if not 0 < len(value) <= limits.LABEL_VALUES:
        raise ValueError(f"must list 1 to {limits.LABEL_VALUES} values")
    return list(dict.fromkeys(map(parse_label_value, value)))


def _labels(mapping: object) -> dict[str, str | list[str]]:
    if type(mapping) is dict and len(mapping) <= limits.LABELS and set(map(type, mapping.values())) == {str}:
        return _plain_labels(tuple(mapping.items()))
    return _by_key(mapping, limits.LABELS, _label_values)


@lru_cache(maxsize=1024)
def _plain_labels(items: tuple[tuple[str, str], ...]) -> dict[str, str | list[str]]:
    """The same few labels come with request after request. pydantic copies the result."""
    return _by_key(dict(items), limits.LABELS, _label_values)


def _amount(least: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        amount = parse_whole(value)
        if not least <= amount <= limits.AMOUNT:
            raise ValueError(f"must be from {least} to {limits.AMOUNT:,}, not {shown(value)}")
        return amount

    return parse


def _check_resource_name(name: str) -> None:
    if not _RESOURCE_NAME.fullmatch(name):
        raise ValueError(f"{shown(name)} must start with a letter and hold only letters, digits and _ . / -")


def _resources(mapping: object) -> dict[str, int]:
    amounts = _by_key(mapping, limits.RESOURCES, _amount(1))
    for name in amounts:
        _check_resource_name(name)
        if _BUILT_IN.fullmatch(name):
            raise ValueError(f"{name!r} is built in and cannot be listed here")
    return amounts


def _factor(value: object) -> float:
    factor = parse_number(value)
    if not 0 < factor <= limits.OVERCOMMIT:
        raise ValueError(f"must be above 0 and at most {limits.OVERCOMMIT}, not {shown(value)}")
    return float(factor)


def _overcommit(mapping: object) -> dict[str, float]:
    factors = _by_key(mapping, limits.RESOURCES + 3, _factor)
    return {f"{name}_mib" if name in ("memory", "disk") else name: factor for name, factor in factors.items()}


# Every spelling of a size field: memory, memory_gib, disk_mb, ...
SIZE_FIELDS = {
    f"{kind}_{unit}".rstrip("_"): (f"{kind}_mib", unit) for kind in ("memory", "disk") for unit in ["", *BYTES_PER_UNIT]
}


def sizes_in_mib(fields: Mapping[Any, Any], *, round_up: bool) -> dict[Any, Any]:
    """The same fields, with each size under its `_mib` name."""
    converted = {}
    for key, value in fields.items():
        if key not in SIZE_FIELDS:
            converted[key] = value
        elif value is not None:
            name, unit = SIZE_FIELDS[key]
            if name in converted:
                raise ValueError(f"{name.removesuffix('_mib')}: is given twice")
            try:
                converted[name] = parse_size_mib(value, unit, round_up=round_up)
            except ValueError as error:
                raise ValueError(f"{key}: {error}") from None
    return converted


def _quota(mapping: object) -> dict[str, int]:
    given = _by_key(mapping, limits.RESOURCES + 4, lambda value: value)
    # A quota of zero is how an operator shuts a tenant out of a resource.
    zeros = {SIZE_FIELDS[key][0]: 0 for key in given if key in SIZE_FIELDS and str(given[key]) == "0"}
    sized = sizes_in_mib({k: v for k, v in given.items() if SIZE_FIELDS.get(k, [k])[0] not in zeros}, round_up=False)
    for name in sized:
        _check_resource_name(name)
        if name in ("cpus", "vcpu", "vcpus", "cores", "mem", "ram", "vm", "instances"):
            raise ValueError(f"{name!r} would limit nothing; the built-in quotas are cpu, memory, disk and vms")
    return _by_key(sized | zeros, len(given), _amount(0))


def _flag(value: object) -> object:
    if type(value) in (int, float):
        raise ValueError(f"must be true or false, not {shown(value)}")
    return value


def _keyword(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _listed(value: object) -> object:
    return [value] if isinstance(value, str | bytes) else value


def _distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(names)) < len(names):
        raise ValueError(f"{shown(Counter(names).most_common(1)[0][0])} is given twice")
    return names


def is_nested_beyond(decoded_json: dict[str, Any], most: int) -> bool:
    level: list[Any] = [decoded_json]
    for _ in range(most):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return False
    return True


def _check_json(mapping: dict[str, Any]) -> dict[str, Any]:
    try:
        encoded = orjson.dumps(mapping)
    except TypeError as error:
        raise ValueError(_TOO_DEEP if "Recursion" in str(error) else f"must hold only what JSON can: {error}") from None
    if len(encoded) > limits.METADATA_BYTES:
        raise ValueError(f"is larger than {limits.METADATA_BYTES // 1024} KiB as JSON")
    # Each level takes two brackets, so most are too short to need a look.
    most = limits.METADATA_NESTING
    may_be_deep = len(encoded) > 2 * most and encoded.count(b"[") + encoded.count(b"{") > most
    if may_be_deep and is_nested_beyond(orjson.loads(encoded), most):
        raise ValueError(_TOO_DEEP)
    return mapping


def _endpoint(url: str) -> str:
    # With no user part, since that would be a credential.
    if not re.fullmatch(r"https?://[^/\s@]+(/\S*)?", url := url.strip()):
        raise ValueError("must be an http:// or https:// URL, with no user or password")
    return url


def _secret_name(name: str) -> str:
    if not re.fullmatch(SECRET_NAME, name):
        raise ValueError("must be the name of a file in BERTH_SECRETS_DIR, not a path")
    return name


# For a field that takes one of a few words, in any letter case; and for a list that may be given as its one item.
ANY_CASE, ONE_OR_MANY = BeforeValidator(_keyword), BeforeValidator(_listed)

Name = Annotated[str, BeforeValidator(parse_name)]
Text = Annotated[str, BeforeValidator(parse_text)]
Texts = Annotated[tuple[Text, ...], Field(max_length=limits.SITE_NAMES), ONE_OR_MANY, AfterValidator(_distinct)]
Metadata = Annotated[dict[str, Any], AfterValidator(_check_json)]
Options = Annotated[dict[Text, Any], AfterValidator(_check_json)]
Endpoint = Annotated[str, Field(max_length=limits.URL_LENGTH), AfterValidator(_endpoint)]
SecretName = Annotated[Text, AfterValidator(_secret_name)]
LabelKey = Annotated[Text, AfterValidator(str.lower)]
Flag = Annotated[bool, BeforeValidator(_flag)]
Cpus = Annotated[int, Field(ge=1, le=limits.CPUS), BeforeValidator(parse_whole)]
MemoryMib = Annotated[int, Field(ge=1, le=limits.MEMORY_MIB)]
DiskMib = Annotated[int, Field(ge=1, le=limits.DISK_MIB)]
Count = Annotated[int, Field(ge=0, le=limits.OWNED_VMS), BeforeValidator(parse_whole)]
Priority = Annotated[int, Field(ge=-limits.PRIORITY, le=limits.PRIORITY), BeforeValidator(parse_whole)]
Weight = Annotated[float, Field(ge=0.001, le=1e6), BeforeValidator(lambda value: float(parse_number(value)))]
Seconds = Annotated[float, Field(ge=0.001, le=limits.DURATION_S), BeforeValidator(parse_duration_s)]
SecondsOrZero = Annotated[float, Field(ge=0, le=limits.DURATION_S), BeforeValidator(parse_duration_s)]
Moment = Annotated[float, Field(ge=0), BeforeValidator(parse_duration_s)]
Labels = Annotated[dict[str, str | list[str]], BeforeValidator(_labels)]
Resources = Annotated[dict[str, int], BeforeValidator(_resources)]
Overcommit = Annotated[dict[str, float], BeforeValidator(_overcommit)]
Quota = Annotated[dict[str, int], BeforeValidator(_quota)]
