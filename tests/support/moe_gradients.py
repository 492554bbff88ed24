"""The gradients of a layer of experts: float64 autograd through its weights, and the error that 16 bits allow."""

from dataclasses import replace

import torch

from tests.support.moe_reference import (
    Estimate,
    Weights,
    activate,
    activation_value,
    exact_inputs,
    multiply,
    rotate,
    uncertain_inputs,
    with_bias,
)


def live_routes(layer, topk_ids, expert_map):
    """The routes that have a local expert, and those experts."""
    ids = topk_ids.flatten().tolist()
    if expert_map is not None:
        local = dict(enumerate(expert_map.tolist()))
        ids = [local.get(each, -1) for each in ids]
    ids = torch.tensor(ids, device=topk_ids.device)
    routes = ((ids >= 0) & (ids < len(layer.w2.values))).nonzero().flatten()
    return routes, ids[routes]


def function_of(activation, up):
    return activation_value(activation, *(up.chunk(2, 1) if activation.gated else (up, 1)))


def by_autograd(layer, x, weights, owners, grad, operands):
    """The gradients of each route's x and weight. `operands` are the values that the two products get."""

    def product(rows, operand, part):
        rows = rotate(Estimate.exact(rows), part.config.hadamard_block_size or 1).value
        rows = rows + (operand - rows).detach()  # rounding counts as the identity
        return torch.einsum("rk,rnk->rn", rows, part.values[owners])

    def bias(part):
        return part.tensors["bias"][owners].double() if "bias" in part.tensors else 0

    x, weights = x.double().requires_grad_(), weights.double().requires_grad_()
    before, after = (weights[:, None], 1) if layer.config.weight_on_input else (1, weights[:, None])
    hidden = function_of(layer.config.activation, before * product(x, operands[0], layer.w13) + bias(layer.w13))
    y = after * (product(hidden, operands[1], layer.w2) + bias(layer.w2))
    return torch.autograd.grad(y, (x, weights), grad.double())


def rounded(x, dtype):
    """Each element's rounding is independent of the others'."""
    return x._replace(spread=torch.hypot(x.spread, x.rounding(dtype)))


def backwards(grad, part, owners):
    """grad W, with weights that are rounded to 16 bits, and the rotation back."""
    config = replace(part.config, activation=None, **SIXTEEN_BITS)
    result = rounded(multiply(grad, Weights(config, part.dtype, {}, part.values.mT), owners), part.dtype)
    size = part.config.hadamard_block_size
    return rounded(rotate(result, size), part.dtype) if size else result


SIXTEEN_BITS = {
    "activation_group_size": None,
    "activation_scale_type": None,
    "activation_power_of_two": False,
    "activation_zero_point": False,
}


def slopes(activation, up):
    """The function's derivatives. Their errors are how far they move within the range of `up`, across a kink too."""

    def at(values):
        return torch.autograd.grad(function_of(activation, values.requires_grad_()).sum(), values)[0]

    value, parts = at(up.value.clone()), 1 + activation.gated
    steps = torch.cartesian_prod(*[up.value.new_tensor([-1, -0.5, 0, 0.5, 1])] * parts).view(-1, parts)
    steps = steps.repeat_interleave(up.value.shape[1] // parts, 1)
    change = torch.stack([at(up.value + step * up.bound) - value for step in steps]).abs().amax(0)
    evaluation = 2.0**-21 * (4 * value.abs() + (1 + up.value.abs().amax(1, keepdim=True)) ** 2)
    return Estimate(value, torch.zeros_like(value), change + evaluation)


def times(a, b):
    """Elementwise, in float32."""
    reach = b.value.abs() + b.bound
    slack = a.slack * reach + a.value.abs() * b.slack + 2.0**-23 * (a.value * b.value).abs()
    return Estimate(a.value * b.value, a.spread * reach + a.value.abs() * b.spread, slack)


def dot(a, b):
    """The bound on each row's dot product. Terms have random signs, so all their errors add up as independent ones."""
    terms = times(a, b)
    errors = terms.spread + terms.slack
    total = torch.minimum(terms.bound.sum(1), 8 * errors.square().sum(1).sqrt())
    return total + terms.value.shape[1] * 2.0**-24 * terms.value.abs().sum(1)


def expected_gradients(layer, grad, x, topk_weights, topk_ids, expert_map=None):
    """Estimates of the gradients of x [tokens, H] and of topk_weights. Values come from autograd alone."""
    routes, owners = live_routes(layer, topk_ids, expert_map)
    tokens, weights = routes // topk_ids.shape[1], topk_weights.detach().flatten()[routes].float()
    activation, on_input, dtype = layer.config.activation, layer.config.weight_on_input, layer.w2.dtype
    rows, grad = x.detach()[tokens], grad[tokens]

    operand = exact_inputs(rows, layer.w13)
    product = multiply(operand, layer.w13, owners)
    if on_input:
        up = with_bias(product.rounded(dtype).times(weights), layer.w13, owners)
    else:
        up = with_bias(product, layer.w13, owners).rounded(dtype)
    hidden = activate(activation, up)
    second = uncertain_inputs(hidden, layer.w2)
    grad_rows, grad_weights = by_autograd(layer, rows, weights, owners, grad, (operand.value, second.value))

    grad_hidden = backwards(Estimate.exact(grad), layer.w2, owners)
    repeated = Estimate(*(field.repeat(1, 1 + activation.gated) for field in grad_hidden))
    grad_up = times(repeated, slopes(activation, up))
    if on_input:
        weights_bound = dot(grad_up, rounded(product, dtype))
    else:  # either order of the two sums is right
        down = rounded(with_bias(multiply(second, layer.w2, owners), layer.w2, owners), dtype)
        weights_bound = torch.maximum(dot(grad_hidden, hidden), dot(down, Estimate.exact(grad)))
    rows_bound = backwards(rounded(grad_up.times(weights), dtype), layer.w13, owners).bound
    rows_bound += topk_ids.shape[1] * 2.0**-24 * grad_rows.abs()

    def total(like, index, value, bound):
        value, bound = (field.new_zeros(like.shape).index_add_(0, index, field) for field in (value, bound))
        return Estimate(value, torch.zeros_like(value), bound).rounded(like.dtype)

    of_weights = total(topk_weights.flatten(), routes, grad_weights, weights_bound)
    return total(x, tokens, grad_rows, rows_bound), Estimate(*(field.view(topk_ids.shape) for field in of_weights))
