"""Measuring a privacy mechanism from the outside, by giving it updates that FLTest has made up.

Such an update is a *canary*. With one seed the noise is the same, so the difference of two releases shows exactly how
much of a canary gets through. With one canary and several seeds, the difference is the noise.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from fltest._base.arrays import Weights, digest, flatten, float_names, update_of
from fltest.checks._replay import ReplayError
from fltest.strategies._bounds import SIGMAS

Release = Callable[[Weights, int], Weights]  # from an update and a seed to the update that is let out
QUIET, LOUD = 1e-3, 100  # canaries' norms, as multiples of the bound
ATTACK_SIGMAS = 4.76  # an attack's lower bound is wrong once in a million times


def norm_of(update: Weights) -> float:
    """Return the L2 norm over all tensors."""
    return float(np.linalg.norm(flatten(update, update)))


def minus(first: Weights, second: Weights, factor: float = 1.0) -> Weights:
    """Return a multiple of the difference, for the tensors of the second."""
    return {name: factor * update_of(first[name], array) for name, array in second.items()}


def scaled(update: Weights, factor: float) -> Weights:
    """Return a multiple of an update."""
    return {name: factor * array for name, array in update.items()}


def moved(model: Weights, update: Weights) -> Weights:
    """Return the tensors that the update has, with it added and in their own types."""
    return {name: np.asarray(model[name] + step, model[name].dtype) for name, step in update.items()}


def start_of(sent: Weights, received: Weights) -> Weights:
    """Return what a reply's update is counted from, for the tensors that it changes. It is 0 for a difference."""
    fitting = [name for name in float_names(sent) if name in received and received[name].shape == sent[name].shape]
    names = [name for name in fitting if np.isfinite(received[name]).all() and np.isfinite(sent[name]).all()]
    if not names:
        raise ReplayError("the reply has no finite tensor of the model that was received")
    start = {name: received[name].astype(sent[name].dtype) for name in names}
    if 2 * flatten(sent, names) @ flatten(start, names) < norm_of(start) ** 2:
        start = {name: np.zeros_like(array) for name, array in start.items()}
    return {name: array for name, array in start.items() if not np.array_equal(array, sent[name])} or start


def canary(like: Weights, norm: float, seed: int = 0) -> Weights:
    """Return random signs, with the same share of the norm in each tensor, so that a clip of each tensor shows."""
    rng = np.random.default_rng(seed)
    return {
        name: rng.choice([-norm, norm], array.shape) / math.sqrt(len(like) * array.size) for name, array in like.items()
    }


def _spike(like: Weights, norm: float) -> Weights:
    """Return a single value, which is the most that a clip of the L1 norm lets through."""
    spike = {name: np.zeros(array.shape) for name, array in like.items()}
    max(spike.values(), key=np.size).flat[0] = norm
    return spike


def without(update: Weights, others: Sequence[Weights]) -> Weights:
    """Return what is left of each tensor beside multiples of the others. A small tensor stays as it is."""
    left = dict(update)
    for name, array in update.items():
        if array.size >= 32:
            basis = np.stack([one[name].ravel() for one in others], axis=1).astype(np.float64)
            left[name] = array - (basis @ np.linalg.lstsq(basis, array.ravel(), rcond=None)[0]).reshape(array.shape)
    return left


def bare_noise(release: Weights, known: Sequence[Weights], deviation: float) -> Weights:
    """Return the noise in a release. A later model may hold that very noise, so it is taken out only if it must be."""
    is_bare = norm_of(release) < 1.5 * deviation * math.sqrt(sum(array.size for array in release.values()))
    return release if is_bare else without(release, known)


def rounding_of(model: Weights) -> float:
    """Return the size of the error with which an element of such a model is stored."""
    steps = np.concatenate([np.spacing(np.abs(array)).ravel() for array in model.values()], dtype=np.float64)
    return 2 * math.sqrt(np.mean(steps**2))


def _is_coarse(release: Weights, start: Weights) -> bool:
    """Whether the largest tensor of a noisy release has many zeros, or far fewer values than 8 bits give."""
    name = max(release, key=lambda name: release[name].size)
    update, model = release[name], moved(start, release)[name]
    if update.size < 256 or np.abs(update).max() < 100 * rounding_of({name: start[name]}):
        return False
    return 0.05 < np.mean(update == 0) < 1 or any(1 < np.unique(one).size <= 32 for one in (update, model))


@dataclass
class Noise:
    """`sample` is one draw. Each tensor's `squares` add up `freedom` independent values for each of its elements."""

    sample: Weights
    squares: dict[str, float]
    freedom: int
    rounding: float
    flat: Sequence[str] = ()  # tensors that get one number for all their values, which hides nothing

    @classmethod
    def of(cls, releases: Sequence[Weights], known: Sequence[Weights], rounding: float) -> "Noise":
        """Take it from releases of one small update under several seeds. They may hold multiples of what is `known`."""
        sample = without(releases[0], known)
        varies = len(set(map(digest, releases))) == len(releases) > 1
        stacks = {name: np.stack([one[name].ravel() for one in releases]) for name in sample}
        values = {name: one - one.mean(axis=0) for name, one in stacks.items()} if varies else dict(sample)
        firsts = {name: one[0] for name, one in stacks.items() if one.shape[1] >= 8}
        flat = [name for name, one in firsts.items() if rounding < np.abs(one).min() > 10 * np.ptp(one)]
        squares = {name: float(np.square(array).sum()) for name, array in values.items()}
        return cls(sample, squares, len(releases) - 1 if varies else 1, rounding, flat)

    def count(self, *names: str) -> int:
        """Return how many independent values there are for these tensors, or for all."""
        return self.freedom * sum(self.sample[name].size for name in names or self.sample)

    def deviation(self, *names: str) -> float:
        """Return the deviation on these tensors, or on all."""
        return math.sqrt(sum(self.squares[name] for name in names or self.sample) / self.count(*names))

    def shape(self, *, expects_laplace: bool) -> str | None:
        """Return the distribution, told by a draw's mean size over its deviation. None is neither of the two."""
        values = flatten(self.sample, self.sample)
        ratio = np.abs(values).mean() / (math.sqrt(np.mean(values**2)) or 1)
        shapes = [("gaussian", math.sqrt(2 / math.pi)), ("laplace", math.sqrt(0.5))][:: -1 if expects_laplace else 1]
        error = 0.01 + SIGMAS * 0.25 / math.sqrt(values.size)
        return next((name for name, own in shapes if abs(ratio - own) < error), None)


@dataclass
class Bound:
    """What got through of each of some loud updates. The norm of each is known to within `error`."""

    signals: list[Weights]
    error: float
    is_unbounded: bool = False  # a still louder one got through further
    is_reached: bool = True  # otherwise the updates were real ones, and a larger one may get further
    is_untouched: bool = False  # the canary came out as it went in
    is_after_noise: bool = False  # the noise shrinks with a loud update

    @property
    def norm(self) -> float:
        """The largest L2 norm."""
        return max(map(norm_of, self.signals))

    @property
    def norm_1(self) -> float:
        """The largest L1 norm, for which Laplace's noise is sized."""
        return max(float(np.abs(flatten(one, one)).sum()) for one in self.signals)

    @property
    def tensor_norm(self) -> float:
        """The largest L2 norm of one tensor."""
        return max(float(np.linalg.norm(array)) for one in self.signals for array in one.values())

    @property
    def value(self) -> float:
        """The largest single value."""
        return max(float(np.abs(array).max()) for one in self.signals for array in one.values())


@dataclass
class Meter:
    """Measures one mechanism on tensors like those of `start`. `unit` is the claimed bound, or a real update's norm."""

    release: Release
    start: Weights
    unit: float
    tries: int  # releases that an attack may make
    known: list[Weights] = field(default_factory=list)  # beside `start`, what a release may hold multiples of

    @property
    def quiet(self) -> Weights:
        """An update that is next to nothing. Some mechanisms divide by its norm, so it is not zero."""
        return canary(self.start, QUIET * self.unit)

    def noise(self, *, may_be_sparse: bool = False) -> Noise:
        """Measure the noise. Where the seed changes nothing, traces of the quiet update must not pass for it."""
        releases, exact = [self.release(self.quiet, seed) for seed in range(3)], moved(self.start, self.quiet)
        traces = (3 * QUIET if digest(releases[0]) == digest(releases[1]) else 1e-6) * self.unit / math.sqrt(self._size)
        rounding = rounding_of(moved(self.start, releases[0])) + traces
        if not may_be_sparse and digest(releases[0]) != digest(releases[1]) and _is_coarse(releases[0], self.start):
            raise ReplayError("the update is made sparse or quantised too, which hides its bound and its noise")
        releases = [minus(one, minus(exact, self.start)) for one in releases]
        return Noise.of(releases, [self.start, self.quiet, *self.known], rounding)

    @property
    def _size(self) -> int:
        return sum(array.size for array in self.start.values())

    def _loudness(self, deviation: float) -> float:
        return LOUD * max(self.unit, deviation * math.sqrt(self._size))

    def bound(self, noise: Noise, claimed_deviation: float) -> Bound:
        """Measure how far one update can move the release."""
        deviation = noise.deviation()
        loudness = self._loudness(max(deviation, claimed_deviation))
        loud = canary(self.start, loudness)
        first, again, other = (self.release(loud, seed) for seed in (0, 0, 1))
        is_frozen = digest(first) == digest(again)
        pairs = 1 if is_frozen else max(1, self.tries // 2)

        def through(update: Weights, release: Weights | None = None) -> Weights:
            total = scaled(update, 0)
            for seed in range(pairs):
                plus = release if release and not seed else self.release(update, seed)
                half = minus(plus, self.release(scaled(update, -1), seed), 0.5 / pairs)
                total = {name: total[name] + half[name] for name in total}
            if is_frozen:
                return total
            # Noise is left, and only the part along the canary stands out from it.
            return scaled(update, flatten(total, update) @ flatten(update, update) / norm_of(update) ** 2)

        signals = [through(loud, first), through(_spike(self.start, loudness))]
        error = 2 * noise.rounding * math.sqrt(self._size) + (not is_frozen) * SIGMAS * deviation / math.sqrt(2 * pairs)
        further = flatten(minus(self.release(scaled(loud, 10), 0), first), loud) @ flatten(loud, loud) / loudness
        spread = norm_of(minus(first, other)) / math.sqrt(2 * self._size)
        return Bound(
            signals,
            error,
            is_unbounded=further > norm_of(signals[0]) + error + 2 * SIGMAS * deviation,
            is_untouched=norm_of(minus(signals[0], loud)) < 1e-3 * loudness,
            is_after_noise=noise.freedom > 1
            and self._size >= 32
            and not noise.flat
            and deviation > noise.rounding
            and spread < deviation / 5,
        )

    def attack(self, noise: Noise) -> float:
        """Return the separation that an attack with loud canaries shows."""
        return attack(self.release, self.start, self._loudness(noise.deviation()), self.tries)


def attack(release: Release, like: Weights, norm: float, tries: int) -> float:
    """Return the separation that fresh canaries of that norm show. It trusts no other measurement."""
    updates = ((random_direction(like, norm, seed), seed) for seed in range(3, 3 + tries))
    return separation([cosine(release(*pair), pair[0]) for pair in updates], sum(one.size for one in like.values()))


def random_direction(like: Weights, norm: float, seed: int) -> Weights:
    """Return a canary that is drawn uniformly from the sphere."""
    rng = np.random.default_rng([seed, 1])  # a mechanism may draw its noise from that very seed
    update = {name: rng.normal(size=array.shape) for name, array in like.items()}
    return scaled(update, norm / norm_of(update))


def cosine(release: Weights, update: Weights) -> float:
    """Return the cosine of the angle between the two."""
    return float(flatten(release, update) @ flatten(update, update)) / (norm_of(release) * norm_of(update) or math.inf)


def separation(cosines: Sequence[float], size: int) -> float:
    """Return a lower bound on how many deviations apart the releases with and without a canary lie.

    The cosine of a canary that was never sent has the deviation 1/√size (Andrew et al. 2024).
    """
    return max(0.0, float(np.mean(cosines)) * math.sqrt(size) - ATTACK_SIGMAS / math.sqrt(len(cosines)))
