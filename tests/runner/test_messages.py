import json
import math
import os

import pytest
from pydantic import ValidationError

from quantbench.results.record import MachineState
from quantbench.runner.suite.requests import GetMetrics, TakeSamples
from quantbench.runner.timing.sampling import Measurement
from quantbench.runner.worker.library import KernelFiles
from quantbench.runner.worker.messages import as_line, validated


def sent(message):
    _, content = json.loads(as_line(message))
    return content


def test_a_reply_arrives_as_its_type_even_with_an_infinite_figure():
    measurement = Measurement([0.0, 1e-3], MachineState({"scalar": 2e-4}, levelled_noise=math.inf))
    assert TakeSamples().read_reply(sent(measurement)) == measurement


def test_a_path_that_is_not_utf8_arrives_unchanged():
    files = KernelFiles((os.fsdecode(b"/caf\xe9/kernels.py"),))
    assert validated(KernelFiles, sent(files)) == files


def test_a_message_of_the_wrong_shape_is_refused_at_either_end():
    with pytest.raises(ValidationError, match="seconds"):
        validated(GetMetrics, sent(GetMetrics(None)))
    with pytest.raises(ValidationError, match="samples"):
        TakeSamples().read_reply(sent(GetMetrics(1.0)))
