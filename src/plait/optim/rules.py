"""The optimisers. An update is one sweep over the elements, so all that they share is worked out in `_scalars`."""

from collections.abc import Sequence
from typing import Unpack

import plait
from plait import Tensor, Variable
from plait.optim.optimizer import Optimizer, Options, State
from plait.settings import amount


def _blend(average: Variable, x: Tensor, keep: float) -> Tensor:
    return _fade(average, keep, x * (1 - keep))


def _fade(moment: Variable, keep: float, addend: Tensor) -> Tensor:
    """Where gradients stop, a moment would sink among the subnormal numbers and stay there, slowing every step."""
    faded = moment.value * keep + addend
    kept: Tensor = plait.where(abs(faded) < plait.finfo(faded.dtype).smallest_normal, 0, faded)
    moment.value = kept
    return kept


class SGD(Optimizer):
    """Gradient descent, with plain or Nesterov momentum."""

    def __init__(
        self,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(lr, weight_decay, **options)
        self.momentum, self.dampening = amount("momentum", momentum), amount("dampening", dampening)
        self.nesterov = nesterov
        if nesterov and (not momentum or dampening):
            raise plait.ArgumentError(f"nesterov needs momentum and no dampening, but got {momentum} and {dampening}.")

    def _moments(self) -> dict[str, float]:
        return {"momentum_buffer": 0} if self.momentum else {}

    def _scalars(self, rate: Tensor, step: Tensor) -> Sequence[Tensor]:
        # The first gradient is not dampened.
        return rate, 1 - self.dampening * plait.minimum(step - 1, 1)

    def _moved(self, p: Tensor, g: Tensor, state: State, scalars: Sequence[Tensor]) -> Tensor:
        (rate, share), g = scalars, self._decayed(p, g)
        if self.momentum:
            velocity = _fade(state["momentum_buffer"], self.momentum, share * g if self.dampening else g)
            g = g + self.momentum * velocity if self.nesterov else velocity
        return p - rate * g


class Adagrad(Optimizer):
    """Divides each element's step by the root of the sum of its squared gradients."""

    def __init__(
        self,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(lr, weight_decay, **options)
        self.lr_decay, self.eps = amount("lr_decay", lr_decay), amount("eps", eps)
        self.initial_accumulator_value = amount("initial_accumulator_value", initial_accumulator_value)

    def _moments(self) -> dict[str, float]:
        return {"sum": self.initial_accumulator_value}

    def _scalars(self, rate: Tensor, step: Tensor) -> Sequence[Tensor]:
        return [rate / (1 + (step - 1) * self.lr_decay)]

    def _moved(self, p: Tensor, g: Tensor, state: State, scalars: Sequence[Tensor]) -> Tensor:
        (rate,), g = scalars, self._decayed(p, g)
        state["sum"] += g * g
        return p - rate * g / (plait.sqrt(state["sum"]) + self.eps)


class RMSprop(Optimizer):
    """Divides each element's step by the running root mean square, or deviation if `centered`, of its gradients."""

    def __init__(
        self,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(lr, weight_decay, **options)
        self.alpha, self.eps = amount("alpha", alpha, below=1), amount("eps", eps)
        self.momentum, self.centered = amount("momentum", momentum), centered

    def _moments(self) -> dict[str, float]:
        kept = {"square_avg": True, "grad_avg": self.centered, "momentum_buffer": self.momentum}
        return {name: 0 for name, is_kept in kept.items() if is_kept}

    def _moved(self, p: Tensor, g: Tensor, state: State, scalars: Sequence[Tensor]) -> Tensor:
        (rate,), g = scalars, self._decayed(p, g)
        variance = _blend(state["square_avg"], g * g, self.alpha)
        if self.centered:
            mean = _blend(state["grad_avg"], g, self.alpha)
            variance = plait.maximum(variance - mean * mean, 0)
        direction = g / (plait.sqrt(variance) + self.eps)
        if self.momentum:
            direction = _fade(state["momentum_buffer"], self.momentum, direction)
        return p - rate * direction


class Adam(Optimizer):
    """Steps by the running mean of the gradients over their running root mean square."""

    def __init__(
        self,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(lr, weight_decay, **options)
        if not (isinstance(betas, Sequence) and len(betas) == 2):
            raise plait.ArgumentError(f"betas must be a pair of numbers, but got {betas!r}.")
        self.betas = tuple(amount("each of betas", beta, below=1) for beta in betas)
        self.eps, self.amsgrad = amount("eps", eps), amsgrad

    def _moments(self) -> dict[str, float]:
        return dict.fromkeys(["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if self.amsgrad else [])], 0)

    def _scalars(self, rate: Tensor, step: Tensor) -> Sequence[Tensor]:
        # Both bias corrections move out of the quotient, and into its factor and its epsilon.
        first, second = 1 - self.betas[0] ** step, plait.sqrt(1 - self.betas[1] ** step)
        return rate * second / first, self.eps * second

    def _moved(self, p: Tensor, g: Tensor, state: State, scalars: Sequence[Tensor]) -> Tensor:
        return p - self._stride(self._decayed(p, g), state, *scalars)

    def _stride(self, g: Tensor, state: State, rate: Tensor, eps: Tensor) -> Tensor:
        mean, square = _blend(state["exp_avg"], g, self.betas[0]), _blend(state["exp_avg_sq"], g * g, self.betas[1])
        if self.amsgrad:
            square = state["max_exp_avg_sq"].value = plait.maximum(state["max_exp_avg_sq"], square)
        return rate * mean / (plait.sqrt(square) + eps)


class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly, and stays out of the moments."""

    def __init__(
        self,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay, amsgrad, **options)

    def _scalars(self, rate: Tensor, step: Tensor) -> Sequence[Tensor]:
        return 1 - rate * self.weight_decay, *super()._scalars(rate, step)

    def _moved(self, p: Tensor, g: Tensor, state: State, scalars: Sequence[Tensor]) -> Tensor:
        kept, *rest = scalars
        return kept * p - self._stride(g, state, *rest)
