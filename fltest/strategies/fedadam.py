"""FedAdam (Reddi et al. 2021)."""

from collections.abc import Iterator

import numpy as np

from fltest._base.arrays import only
from fltest._base.causes import Cause
from fltest._base.model import Decay
from fltest._base.rounds import Round
from fltest.strategies._bounds import Expectation
from fltest.strategies._definition import Mistake
from fltest.strategies._optimizer import AdaptiveOptimizer, stepped_buffers
from fltest.strategies._steps import Step

BIAS_CORRECTION = Cause(
    "bias_correction",
    "FedAdam's step has another bias correction than the definition.",
    "The first rounds take steps of another size, so tuned rates do not carry over.",
    "Use the correction of the definition, or none.",
)


class FedAdam(AdaptiveOptimizer):
    """m = β₁m + (1−β₁)Δ; v = β₂v + (1−β₂)Δ²; x + ηm/(√v + τ). No bias correction, unless Adam's own is asked for."""

    second_formula = "v = beta_2 * v + (1 - beta_2) * d**2"

    beta_2: Decay = 0.99
    bias_correction: bool = False

    def rates(self, count: int) -> tuple[float, float]:
        if not self.bias_correction:
            return self.eta, self.tau
        # m/(1 − β₁ᵗ) and v/(1 − β₂ᵗ), as in algorithm 1 of Kingma and Ba 2015.
        second = (1 - self.beta_2**count) ** 0.5
        return self.eta * second / (1 - self.beta_1**count), self.tau * second

    def second_moment(self, v: np.ndarray, squared: np.ndarray) -> np.ndarray:
        return self.beta_2 * v + (1 - self.beta_2) * squared

    def steps(self) -> list[Step]:
        *moments, step, new_model = super().steps()
        if not self.bias_correction:
            return [*moments, step, new_model]
        correction = Step("bias correction", "c1, c2 = 1 - beta_1**t, 1 - beta_2**t", "c1 = c2 = 1")
        return [*moments, correction, Step("step", "d = eta * (m / c1) / (sqrt(v / c2) + tau)"), new_model]

    def mistakes(self, round: Round, expected: Expectation) -> Iterator[Mistake]:
        yield from super().mistakes(round, expected)
        if self.bias_correction:
            return
        _, plain_bound = expected.facts["stepped"]
        for exponent, said in ((round.number + 1, "round + 1"), (round.number, "round")):
            first, second = 1 - self.beta_1**exponent, (1 - self.beta_2**exponent) ** 0.5
            # Written as a factor on the step, or on m and v, which also rescales τ.
            for tau in (self.tau, self.tau * second) if exponent else ():
                value = {
                    name: round.model[name] + self.eta * second / first * m / (np.sqrt(v) + tau)
                    for name, (m, v, _) in expected.facts["moments"].items()
                }
                bound = {name: plain_bound[name] * max(1, self.tau / tau / first) for name in value}
                message = f"Adam's bias correction was applied, with exponent {said}; the definition has none"
                yield Mistake(BIAS_CORRECTION, message, only(value, round.layout.trainable), bound)
                yield stepped_buffers(round, value, bound)
