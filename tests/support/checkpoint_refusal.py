"""What a user is told of a checkpoint that cannot be read."""

import pytest

from quantbench import InputError, open_checkpoint
from support.samples import DOWN_PROJ


def refusal(path, module=DOWN_PROJ):
    with pytest.raises(InputError) as caught:
        open_checkpoint(path).linear(module)
    assert str(caught.value).isprintable()
    return str(caught.value)
