"""For the gate: a project, and the run that it saves. Name it in `pytest_plugins`."""

import json

import pytest

from support.gate_project import Project

_first_run = {}


@pytest.fixture
def project(suite, tmp_path):
    return Project(suite, tmp_path)


@pytest.fixture
def run(project):
    """What a real run saves."""
    if not _first_run:
        assert project.run("--benchmark-save=first").code == 0
        (path,) = project.saved("cpu-*/0001_first.json")
        _first_run.update(json.loads(path.read_text()))
        path.unlink()
    return _first_run
