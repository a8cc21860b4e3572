"""The docstring examples of the built-in optimizers and schedulers run as written."""

import doctest

import pytest

from tramlab_plugins import tramlab_optimizers, tramlab_schedulers

BUILT_IN_CLASSES = tramlab_optimizers() | tramlab_schedulers()


@pytest.mark.parametrize("name", BUILT_IN_CLASSES)
def test_docstring_example_runs(name):
    # The namespace is empty, so an example must import everything that it uses.
    example = doctest.DocTestParser().get_doctest(BUILT_IN_CLASSES[name].__doc__, {}, name, None, 0)
    results = doctest.DocTestRunner(verbose=False).run(example)
    assert results.attempted > 0
    assert results.failed == 0
