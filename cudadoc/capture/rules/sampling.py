"""Random draws whose parameters are tensors, and explicit assertions."""

from typing import Any

import torch
from torch import Tensor

from .check import Check, Rule, as_uploaded, family, is_real


def multinomial(weights: Tensor, samples: int = 1, replacement: bool = False, **_: Any) -> list[Check]:
    if not is_real(weights) or weights.dim() not in (1, 2):
        return []
    checks = [
        Check(weights, None, "weight", "input", "", 0, None),
        Check(weights, None, "row_total", "input", "", 0, None),
    ]
    if replacement and samples > 1 and weights.dtype == torch.float16 and weights.is_cuda:
        # The GPU divides each row by its sum, taken in the same dtype. If that overflows, no weight is left.
        checks.append(Check(weights, None, "row_sum", "input", "", None, torch.finfo(torch.float16).max))
    return checks


def bernoulli(probabilities: Tensor, **_: Any) -> list[Check]:
    return [Check(probabilities, None, "probability", "input", "", 0, 1)] if is_real(probabilities) else []


def bernoulli_into(result: Tensor, probabilities: Tensor, **_: Any) -> list[Check]:
    checks = bernoulli(probabilities) if result.numel() else []
    return [as_uploaded(check._replace(name="p"), result) for check in checks]


def poisson(rates: Tensor, *_: Any, **__: Any) -> list[Check]:
    return [Check(rates, None, "nonnegative", "input", "", 0, None)] if is_real(rates) else []


def normal(mean: Tensor | float, std: Tensor, **_: Any) -> list[Check]:
    return [Check(std, None, "nonnegative", "std", "", 0, None)] if is_real(std) else []


def assert_async(condition: Tensor, message: str | None = None) -> list[Check]:
    if condition.numel() != 1 or condition.is_complex():
        return []
    return [Check(condition, None, "assertion", "input", "", None, None, message=message)]


RULES: dict[str, Rule] = {
    "multinomial": Rule("multinomial", multinomial),
    **family(Rule("bernoulli", bernoulli), "bernoulli.default", "bernoulli.out"),
    **family(Rule("bernoulli", bernoulli_into), "bernoulli.Tensor", "bernoulli.Tensor_out"),
    "bernoulli_.Tensor": Rule("bernoulli_", bernoulli_into),
    "poisson": Rule("poisson", poisson),
    **family(Rule("normal", normal), "normal.Tensor_Tensor", "normal.Tensor_Tensor_out"),
    **family(Rule("normal", normal), "normal.float_Tensor", "normal.float_Tensor_out"),
    "_assert_async": Rule("_assert_async", assert_async),
}
