"""What stands in for `forward` passes for the method."""

import copy
import inspect
import pickle

import cloudpickle
import pytest
import torch

from aitune_triton.capture.observing import observe
from aitune_triton.errors import InternalError, UserCodeError, user_code
from aitune_triton.runtime.graphs.stand_in import ForwardStandIn, installed


class Negating(ForwardStandIn):
    def __call__(self, *args, **kwargs):
        return -self.original(*args, **kwargs)


@pytest.fixture
def module():
    layer = torch.nn.Linear(2, 2)
    with installed([Negating(layer)]):
        yield layer


def test_it_looks_like_the_method(module):
    forward = module.forward
    assert inspect.ismethod(forward)
    assert (forward.__func__, forward.__self__, forward.__name__) == (torch.nn.Linear.forward, module, "forward")
    assert list(inspect.signature(forward).parameters) == ["input"]


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), lambda m: pickle.loads(cloudpickle.dumps(m))],
)
def test_a_copy_runs_the_method_on_its_own_weights(module, duplicate):
    twin, x = duplicate(module), torch.ones(1, 2)
    torch.testing.assert_close(twin(x), -module(x))
    twin.bias.data += 1
    torch.testing.assert_close(twin(x), 1 - module(x))


def test_hooks_run_around_it(module):
    plain = module(torch.ones(1, 2))
    module.register_forward_hook(lambda _, __, output: output + 1)
    torch.testing.assert_close(module(torch.ones(1, 2)), plain + 1)


def test_an_error_is_the_users_only_if_the_unmodified_model_raises_it():
    layer = torch.nn.Identity()

    @user_code("on a sample")
    def needs_a_positive_result(value):
        assert layer(torch.tensor(value)) > 0

    with pytest.raises(InternalError, match="a fault in aitune-triton"):
        observe([Negating(layer)], lambda: needs_a_positive_result(1))
    with pytest.raises(UserCodeError):
        observe([Negating(layer)], lambda: needs_a_positive_result(0))
