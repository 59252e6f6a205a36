"""Builds XML as trees, so that every value stays text."""

from xml.etree.ElementTree import Element, tostring


def element(tag: str, /, *content: Element | str | int | None, **attributes: str | int) -> Element:
    """Content is children or text. None is left out."""
    built = Element(tag, {name: str(value) for name, value in attributes.items()})
    for item in content:
        if isinstance(item, Element):
            built.append(item)
        elif item is not None:
            built.text = str(item)
    return built


def serialize(root: Element) -> str:
    return tostring(root, encoding="unicode")


def attribute(root: Element, path: str, name: str) -> str | None:
    found = root.find(path)
    return None if found is None else found.get(name)


def drop(parent: Element, *tags: str) -> None:
    parent[:] = [child for child in parent if child.tag not in tags]
