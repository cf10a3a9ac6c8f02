"""One module for each outside framework. `import spaces` loads none of them."""

from __future__ import annotations

import re
from importlib import metadata


def _require(package: str, oldest: str, *, or_later: bool = True) -> None:
    """Raise unless a package is installed at a minor version that fits. Its extra has its name."""

    def numbers(version: str) -> list[int]:
        return list(map(int, re.findall(r"\d+", version)[:2]))

    advice = f"Run: pip install 'tensor-spaces[{package}]'"
    try:
        found = metadata.version(package)
    except metadata.PackageNotFoundError:
        raise ModuleNotFoundError(f"This needs {package}. {advice}", name=package) from None
    if numbers(found) < numbers(oldest) or (not or_later and numbers(found) != numbers(oldest)):
        wanted = f"{oldest} or later" if or_later else oldest
        raise ImportError(f"This needs {package} {wanted}, and found {found}. {advice}")
