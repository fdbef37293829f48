import functools

import pytest

from tests.engines.common import with_one_self_check


@pytest.fixture
def on_devices(on_devices):
    def run(function, *args, **options):
        return on_devices(functools.partial(with_one_self_check, function), *args, **options)

    return run
