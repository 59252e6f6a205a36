"""YAML and JSON files for `berth apply`."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from scheduler.files.reading import read_bytes
from scheduler.models import limits
from scheduler.models.errors import InvalidRequestError
from scheduler.models.units import shown

_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.CSafeLoader):
    """Reads a plain scalar as a number only if that loses nothing: `010`, `1.10`, `no` and `12:30` stay text."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _TAG + "merge":
                if key.value in seen:
                    raise ValueError(f"line {key.start_mark.line + 1}: {shown(key.value)} is given twice")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


for _kind, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"0|-?[1-9]\d{0,17}",
    "float": r"-?(0|[1-9]\d{0,6})\.(0|\d{0,3}[1-9])",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(_TAG + _kind, re.compile(f"(?:{_pattern})$"), None)


def _check_extent(data: bytes) -> None:
    """Refuses deep nesting, and aliases that would expand to a huge document, before anything is built."""
    anchors: dict[str | None, int] = {}
    values, open_nodes = 0, []
    for event in yaml.parse(data, _Loader):
        if isinstance(event, yaml.AliasEvent):
            # An alias to a node that is still open would be endless.
            values += anchors.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, values))
            anchors[event.anchor] = limits.FILE_VALUES
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            anchors[anchor] = values - before
        else:
            values += 1
        if len(open_nodes) > limits.FILE_NESTING:
            raise ValueError(f"is nested more than {limits.FILE_NESTING} deep")
        if values > limits.FILE_VALUES:
            raise ValueError(f"holds more than {limits.FILE_VALUES:,} values, counting what its aliases stand for")


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"{shown(key)} is given twice")
        mapping[key] = value
    return mapping


def _join(documents: list[Any]) -> Any:
    """Several YAML documents in one file add up."""
    if len(documents) == 1:
        return documents[0]
    joined: dict[Any, list[Any]] = {}
    for number, document in enumerate(documents, start=1):
        if not isinstance(document, dict) or not all(isinstance(items, list | None) for items in document.values()):
            raise ValueError(f"document {number} must hold lists under hosts, tenants or vms")
        for section, items in document.items():
            joined.setdefault(section, []).extend(items or [])
    return joined


def read_manifest(path: Path) -> Any:
    """The file's content, for Client.apply to check."""
    data = read_bytes(path)
    try:
        if path.suffix.lower() == ".json":
            return json.loads(data, object_pairs_hook=_unique)
        _check_extent(data)
        documents = [document for document in yaml.load_all(data, _Loader) if document is not None]
        if not documents:
            raise ValueError("is empty")
        return _join(documents)
    except yaml.MarkedYAMLError as error:
        # The library's own text quotes the line, which may hold user data.
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = "; indent with spaces, not tabs" if b"\n\t" in data else ""
        problem = f"{line}{error.problem} {error.context or ''}".strip() + hint
    except (yaml.reader.ReaderError, UnicodeDecodeError):
        problem = "is not UTF-8 text; save it as UTF-8"
    except RecursionError:
        problem = f"is nested more than {limits.FILE_NESTING} deep"
    except ValueError as error:
        problem = str(error)
    raise InvalidRequestError(f"{path}: {problem}")
