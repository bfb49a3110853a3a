import contextlib

import pytest

from support.two_nodes import RigUnavailableError, two_nodes


@pytest.fixture(scope="module")
def rig():
    with contextlib.ExitStack() as stack:
        try:
            made = stack.enter_context(two_nodes())
        except RigUnavailableError as reason:
            pytest.skip(str(reason))
        yield made
