"""`Activation` as a function in plain torch."""

import pytest
import torch

from humming import Activation
from tests.support.moe_reference import activation_value

FUNCTIONS = [
    *(
        Activation(name, gated=gated)
        for name in ("identity", "silu", "gelu", "gelu_tanh", "relu2")
        for gated in (True, False)
    ),
    Activation("clamped_silu", limit=1.5, alpha=1.702, beta=1),
    Activation("capped_silu", limit=1.5),
    Activation("situ", alpha=2),
    Activation("situ", alpha=2, beta=3),
]


@pytest.mark.parametrize("activation", FUNCTIONS, ids=repr)
def test_the_function_in_torch(activation):
    a, b = 3 * torch.randn(2, 200, dtype=torch.float64)
    a[0] = torch.nan
    actual = activation(a, b) if activation.gated else activation(a)
    torch.testing.assert_close(actual, activation_value(activation, a, b if activation.gated else 1), equal_nan=True)
    assert Activation.from_arguments(*activation.arguments) == activation
    with pytest.raises(TypeError, match="takes"):
        activation(a, None if activation.gated else b)
