"""A `TracedFunction` gives its function's results to the bit, with less work."""

import pytest
import torch

from rollspec.common.internals.operators import intercept_operators
from rollspec.training.compiled.tracer import Recording, TracedFunction


def trace(function, inputs):
    return TracedFunction(Recording(function, inputs))


def operators_of(traced, inputs):
    names = []

    def note(operator, args, kwargs):
        names.append(operator.overloadpacket.__name__)
        return operator(*args, **kwargs)

    with intercept_operators(note):
        traced(inputs)
    return names


def test_constant_repeated_and_unused_work_is_dropped_and_memory_is_reused():
    def function(x):
        x.cos()
        constant = torch.ones_like(x).cumsum(0)
        return [(x.sin() * x.sin()).exp() + constant]

    traced = trace(function, [torch.randn(3)])
    inputs = [torch.randn(3)]
    assert operators_of(traced, inputs) == ["sin", "mul", "exp_", "add_"]
    torch.testing.assert_close(list(traced(inputs)), function(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize("operator", [torch.sub, torch.div])
def test_a_number_before_a_tensor_stays_before_it(operator):
    def function(x):
        return [operator(2.0, x.exp())]

    traced = trace(function, [torch.randn(3)])
    inputs = [torch.randn(3)]
    torch.testing.assert_close(list(traced(inputs)), function(*inputs), rtol=0, atol=0)


def test_a_view_of_a_repeated_result_is_not_overwritten():
    def function(x):
        first = x.sin()
        view_of_second = x.sin().view(1, 3)
        return [first + 1, view_of_second * 2]

    traced = trace(function, [torch.randn(3)])
    inputs = [torch.randn(3)]
    torch.testing.assert_close(list(traced(inputs)), function(*inputs), rtol=0, atol=0)


def test_an_external_tensor_is_read_and_written_in_place():
    total = torch.zeros(2)
    traced = trace(lambda x: [total.add_(x).clone()], [torch.ones(2)])
    total.fill_(10)
    (output,) = traced([torch.ones(2)])
    assert output.tolist() == total.tolist() == [11, 11]


def test_another_branch_gives_none():
    traced = trace(lambda x: [x * 2 if x > 0 else x * 3], [torch.tensor(1.0)])
    (output,) = traced([torch.tensor(4.0)])
    assert output == 8
    assert traced([torch.tensor(-4.0)]) is None
