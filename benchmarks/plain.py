"""Every strategy again, from its paper and in float32, as a backend. It shares no code with FLTest's definitions.

It is what a careful framework would do, so the audit must raise no alarm on it.
"""

import numpy as np


def run(federation):
    spec, model = federation.spec, federation.initial_weights()
    server = Server(spec.strategy.name, spec.strategy.params, model)
    for number in range(1, spec.num_rounds + 1):
        replies = [federation.client(index).fit(model, number) for index in range(spec.num_clients)]
        model = server.aggregate(model, [arrays for arrays, _ in replies], [count for _, count in replies], number)
        federation.on_round(model)


class Server:
    def __init__(self, name, params, model):
        self.name, self.params, self.state = name, params, {}
        self.floats = [key for key, array in model.items() if array.dtype.kind == "f"]
        self.clip_norm, self.rng = params.get("clip_norm"), np.random.default_rng(model_seed(model))

    def aggregate(self, model, replies, counts, number):
        # A float64 model keeps its precision. Infinities that are part of the model stay out of the arithmetic.
        work = {key: np.float64 if array.dtype == np.float64 else np.float32 for key, array in model.items()}
        fixed = {key: np.isinf(array) & (key in self.floats) for key, array in model.items()}
        old = {key: np.where(fixed[key], 0, model[key]).astype(work[key]) for key in model}
        sent = {
            key: np.stack([np.where(fixed[key], 0, reply[key]) for reply in replies]).astype(work[key]) for key in model
        }
        self.extras = {key: np.array([reply[key] for reply in replies]) for key in replies[0] if key not in model}
        rule = getattr(self, "optimizer" if self.name.startswith(("fedada", "fedyogi", "fedavgm")) else self.name)
        self.number, self.counts = number, counts
        new = rule(old, sent)
        return {
            key: np.where(fixed[key], array, new[key] if key in self.floats else np.rint(new[key])).astype(array.dtype)
            for key, array in model.items()
        }

    def mean(self, stack):
        total, result = sum(self.counts), np.zeros_like(stack[0])
        for count, array in zip(self.counts, stack, strict=True):
            result = result + array * (count / total) if count or not total else result
        return result

    def fedavg(self, old, sent):
        return {key: self.mean(stack) for key, stack in sent.items()}

    fedprox = fedavg

    def optimizer(self, old, sent):
        new, p = self.fedavg(old, sent), self.params
        for key in self.floats:
            if "running_" in key:
                continue
            delta = self.mean(sent[key] - old[key])
            m, v = self.state.get(key, (np.zeros_like(delta), np.full_like(delta, p.get("initial_v", 0))))
            if self.name == "fedavgm":
                m = p["beta"] * m + delta
                step = p["eta"] * m
            else:
                m = p["beta_1"] * m + (1 - p["beta_1"]) * delta
                if self.name == "fedadagrad":
                    v = v + delta * delta
                elif self.name == "fedadam":
                    v = p["beta_2"] * v + (1 - p["beta_2"]) * delta * delta
                else:
                    v = v - (1 - p["beta_2"]) * delta * delta * np.sign(v - delta * delta)
                step = p["eta"] * m / (np.sqrt(v) + p["tau"])
            self.state[key], new[key] = (m, v), old[key] + step
        return new

    def parameters(self):
        return [key for key in self.floats if "running_" not in key and not key.startswith(("control/", "attention."))]

    def scaffold(self, old, sent):
        new = {key: stack.mean(axis=0) for key, stack in sent.items()}
        for key in self.parameters():
            new[key] = old[key] + self.params["eta"] * (sent[key] - old[key]).mean(axis=0)
            new[f"control/{key}"] = old[f"control/{key}"] + sent[f"control/{key}"].sum(axis=0) / len(self.counts)
        return new

    def fednova(self, old, sent):
        new, steps = self.fedavg(old, sent), self.extras["extra/steps"]
        for key in self.parameters():
            own = steps.astype(old[key].dtype)
            per_step = np.stack([(one - old[key]) / count for one, count in zip(sent[key], own, strict=True)])
            new[key] = old[key] + self.mean(own) * self.mean(per_step)
        return new

    def qfedavg(self, old, sent):
        new, q = {key: stack.mean(axis=0) for key, stack in sent.items()}, self.params["q"]
        total, sums = 0.0, dict.fromkeys(self.parameters(), 0)
        for client, (loss, lr) in enumerate(zip(self.extras["extra/loss"], self.extras["extra/lr"], strict=True)):
            loss, lr = float(loss) + 1e-10, float(lr)
            gradient = {key: (old[key] - sent[key][client]) / lr for key in sums}
            sums = {key: sums[key] + loss**q * gradient[key] for key in sums}
            total += q * loss ** (q - 1) * sum(float((one**2).sum()) for one in gradient.values()) + loss**q / lr
        return new | {key: old[key] - sums[key] / total for key in sums}

    def trimmed_mean(self, old, sent, cut=None):
        cut = self.params["trim"] if cut is None else cut
        return {key: np.sort(stack, axis=0)[cut : len(stack) - cut].mean(axis=0) for key, stack in sent.items()}

    def median(self, old, sent):
        return self.trimmed_mean(old, sent, (len(self.counts) - 1) // 2)

    def ranked(self, sent, among):
        rows = np.concatenate([sent[key].reshape(len(self.counts), -1) for key in self.floats], axis=1)[among]
        squares = ((rows[:, None] - rows[None]) ** 2).sum(axis=2)
        squares[np.isnan(squares) | np.eye(len(among), dtype=bool)] = np.inf
        nearest = max(1, len(among) - self.params["num_byzantine"] - 2)
        return [among[place] for place in np.argsort(np.sort(squares, axis=1)[:, :nearest].sum(axis=1))]

    def multi_krum(self, old, sent, count=None):
        size = len(self.counts)
        count = count or self.params["num_selected"] or size - self.params["num_byzantine"]
        best = self.ranked(sent, list(range(size)))[:count]
        return {key: stack[best].mean(axis=0) for key, stack in sent.items()}

    def krum(self, old, sent):
        return self.multi_krum(old, sent, 1)

    def bulyan(self, old, sent):
        faulty, left, picked = self.params["num_byzantine"], list(range(len(self.counts))), []
        while len(left) > 2 * faulty:
            picked.append(self.ranked(sent, left)[0])
            left.remove(picked[-1])
        new = {}
        for key, stack in sent.items():
            values = stack[picked]
            closest = np.argsort(np.abs(values - np.median(values, axis=0)), axis=0)[: len(picked) - 2 * faulty]
            new[key] = np.take_along_axis(values, closest, axis=0).mean(axis=0)
        return new

    def fixed_clipping(self, old, sent):
        new, size, p = self.fedavg(old, sent), len(self.counts), self.params
        updates = {key: sent[key] - old[key] for key in self.floats}
        self.norms = np.sqrt(sum((updates[key] ** 2).reshape(size, -1).sum(axis=1) for key in self.floats))
        multiplier = p.get("noise_multiplier", 0)
        if multiplier and "count_stddev" in p:
            multiplier = (multiplier**-2 - (2 * p["count_stddev"]) ** -2) ** -0.5
        for key, stack in updates.items():
            clipped = [
                update * min(1, self.clip_norm / max(float(norm), 1e-300))
                if np.isfinite(norm)
                else np.zeros_like(update)
                for update, norm in zip(stack, self.norms, strict=True)
            ]
            noise = self.rng.normal(0, multiplier * self.clip_norm / size, old[key].shape)
            new[key] = old[key] + self.mean(np.stack(clipped)) + noise.astype(old[key].dtype)
        return new

    def local_dp(self, old, sent):
        new, p = self.fixed_clipping(old, sent), self.params
        classical = np.sqrt(2 * np.log(1.25 / p["delta"])) / p["epsilon"]
        from dp_accounting import get_sigma_gaussian  # it takes longer than a small cell trains

        sigma = p["sensitivity"] * max(classical, get_sigma_gaussian(p["epsilon"], p["delta"]))
        for key in self.floats:
            new[key] = new[key] + self.mean(self.rng.normal(0, sigma, sent[key].shape).astype(sent[key].dtype))
        return new

    svt_privacy = fedavg  # the clients have filtered

    def quantization(self, old, sent):
        halves = {key: sent[key].clip(-65504, 65504).astype(np.float16).astype(sent[key].dtype) for key in self.floats}
        return self.fedavg(old, sent | halves)

    def percentile_privacy(self, old, sent):
        new, p = self.fedavg(old, sent), self.params
        sizes = np.abs(np.concatenate([(sent[key] - old[key]).reshape(len(self.counts), -1) for key in old], axis=1))
        cutoffs = np.percentile(sizes, p["percentile"], axis=1)
        for key in self.floats:
            kept = [
                np.where(np.abs(update) < cutoff, 0, update.clip(-p["gamma"] * count, p["gamma"] * count))
                for update, cutoff, count in zip(sent[key] - old[key], cutoffs, self.counts, strict=True)
            ]
            new[key] = old[key] + self.mean(np.stack(kept))
        return new

    def secure_aggregation(self, old, sent):
        p, new = self.params, {}
        limit, step = p["clipping_range"], 2 * p["clipping_range"] / p["quantization_range"]
        for key, stack in sent.items():
            scaled = [
                (one * (count / p["max_weight"])).clip(-limit, limit)
                for one, count in zip(stack, self.counts, strict=True)
            ]
            new[key] = np.rint(np.float64(scaled) / step).sum(axis=0) * step * p["max_weight"] / sum(self.counts)
        return new

    def adaptive_clipping(self, old, sent):
        new, p = self.fixed_clipping(old, sent), self.params
        unclipped = np.sum(self.norms <= self.clip_norm) + self.rng.normal(0, p["count_stddev"])
        self.clip_norm *= float(np.exp(-p["eta"] * (unclipped / len(self.counts) - p["target_quantile"])))
        return new


def model_seed(model):
    return list(b"".join(array.tobytes()[:16] for array in model.values()))
