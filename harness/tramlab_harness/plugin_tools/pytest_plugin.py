"""The `tramlab_gate` fixture. pytest imports this file in every project, so it stays light."""

from typing import Any

import pytest

lazy from . import gate


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add `--tramlab-record` and `--tramlab-counts-only`."""
    parser.addoption(
        "--tramlab-record",
        action="store_true",
        help="store what tramlab_gate measures as the new expectation",
    )
    parser.addoption(
        "--tramlab-counts-only",
        action="store_true",
        help="check only tramlab_gate's recorded counts, and just report its CPU time",
    )


@pytest.fixture
def tramlab_gate(benchmark: Any, request: pytest.FixtureRequest) -> gate.Gate:
    """Check this test's speed. The measurements go into pytest-benchmark's `extra_info`."""
    return gate.Gate(
        benchmark,
        path=request.path.with_suffix(".gates.json"),
        test_id=request.node.nodeid.partition("::")[2],
        is_recording=request.config.getoption("--tramlab-record"),
        counts_only=request.config.getoption("--tramlab-counts-only"),
    )
