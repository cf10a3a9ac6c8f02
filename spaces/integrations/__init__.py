"""One module for each outside framework. They use only the public API, and none loads by itself."""

from __future__ import annotations

import re
from importlib import metadata


def _require(package: str, oldest: str) -> None:
    """Raise unless a package is installed and new enough. Its extra has the same name."""

    def numbers(version: str) -> list[int]:
        return list(map(int, re.findall(r"\d+", version)[:2]))

    advice = f"Run: pip install 'tensor-spaces[{package}]'"
    try:
        found = metadata.version(package)
    except metadata.PackageNotFoundError:
        raise ModuleNotFoundError(f"This needs {package}. {advice}", name=package) from None
    if numbers(found) < numbers(oldest):
        raise ImportError(f"This needs {package} {oldest} or later, and found {found}. {advice}")
