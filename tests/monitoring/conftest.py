import pytest

from spaces_client.read import reports
from tests.cli.conftest import Shell


@pytest.fixture(scope="module")
def shell(module_lab):
    return Shell(module_lab.process())


@pytest.fixture(autouse=True)
def frequent_reports(monkeypatch):
    monkeypatch.setattr(reports, "_PERIOD_SECONDS", 0.02)
