"""Seeded small models with data from their own priors: common idioms, and near misses of each planner rule.

A part is a template. `{a|b}` picks an alternative, `@` makes a name unique to the part, and `$name` stands for a fresh
parameter or predictor of that kind. Names that start with `y` are observed. Lines are put in loops by their prefix.
Priors are proper and keep modes connected, so that short chains of any correct sampler agree.
"""

import re
from dataclasses import dataclass

import numpy as np
from interpreter import Interpreter

LOOPS = {
    "i": "i in 1:N",
    "j": "j in 1:J",
    "k": "k in 1:3",
    "t": "t in 2:N",
    "r": "r in 1:visits[i]",
    "s": "s in (first[i] + 1):4",
    "v": "v in some",
}

PARAMETERS = {
    "real": [
        "p@ ~ dnorm({0|0.3}, {2|4})",
        "p@ ~ dnorm(0, 3)",
        "p@ ~ {dt(0, 6, 6)|ddexp(0, 3)|dlogis(0, 4)|dunif(-1, 1)}",
        "p@ ~ dnorm(0, 2) T({-0.5|0|}, {1|1.5|})",
        "p@ ~ dnorm(h@, 4); h@ ~ dnorm(0, 6)",
        "p@ <- logit(h@) / 2; h@ ~ dbeta(3, 3)",
    ],
    "positive": [
        "p@ ~ dgamma({3|5}, 3){| T(0.5,)| T(, 3)}",
        "p@ ~ dgamma(4, 3)",
        "p@ <- {pow(h@, -2)|1 / (h@ * h@)|1 / h@}; h@ ~ {dunif(0.4, 2)|dnorm(1, 4) T(0.3,)|dlnorm(0, 8)}",
        "p@ ~ {dlnorm(0, 4)|dweib(3, 1)|dpar(4, 0.7)}",
        "log(p@) <- h@; h@ ~ dnorm(0, 5)",
        "p@ ~ dgamma(5, h@); h@ ~ dgamma(12, 3)",
    ],
    "share": [
        "p@ ~ dbeta({2|3}, {2|4}){|| T(0.2, 0.9)}",
        "p@ ~ dunif({0|0.1}, {1|0.8})",
        "{logit|probit}(p@) <- $real",
    ],
}

# Each defines the term p@[i] of a linear predictor.
TERMS = [
    "i: p@[i] <- $real * x[i]",
    "i: p@[i] <- $real * (x[i] - mean(x[])) / sd(x)",
    "i: p@[i] <- {inprod(X[i,], b@[])|X[i,] %*% b@|sum(X[i, 1:3] * b@[1:3])};"
    " k: b@[k] ~ dnorm(0, 3 + h@); h@ <- $positive",
    "p@[1:N] <- X %*% b@; b@[1:3] ~ {dmnorm(zero, 4 * R)|dmnorm.vcov(zero, R / 5)|dmt(zero, 5 * R, 8)}",
    "i: p@[i] <- u@[g[i]]{| * x[i]}; j: u@[j] ~ {dnorm(0, 2 * h@)|dt(0, 4 * h@, 6)|dnorm(0, h@) T(-1, 1)};"
    " h@ <- $positive",
    "i: p@[i] <- h@ * u@[g[i]] / 2; j: u@[j] ~ dnorm(0, 1); h@ <- $positive",
    "i: p@[i] <- u@[g[i]] - mean(u@); j: u@[j] ~ dnorm(h@, 3); h@ <- $real",
    "i: p@[i] <- u@[c3[i]]; u@[1] <- {0|-u@[2] - u@[3]}; u@[2] ~ dnorm(0, 3); u@[3] ~ dnorm({0|u@[2]}, 3)",
    "i: p@[i] ~ dnorm(0, 4 * h@); h@ <- $positive",
    "p@[1] ~ dnorm(0, 4); t: p@[t] ~ dnorm({|h@ * |0.5 * }p@[t - 1], 9 * w@); h@ <- $share; w@ <- $positive",
    "p@[1] <- $real; t: p@[t] <- h@ * {p@[t - 1]|tanh(p@[t - 1])} + b@ * x[t] / 2; h@ <- $share; b@ <- $real",
    "i: p@[i] <- sum(b@[1:c3[i]]){| / c3[i]}; k: b@[k] ~ dnorm(0, 6)",
    "i: p@[i] <- prod(b@[c3[i]:3]); k: b@[k] ~ dbeta(3, 2)",
    "i: p@[i] <- b@ * x[i] + {0.1 * b@ * b@|0.2 * abs(b@)|0.3 * max(b@, 0)|0.3 * step(b@)|b@ / 2}; b@ ~ dnorm(0, 4)",
    "i: p@[i] <- a@ * (b@ + x[i]) / 2; a@ ~ dnorm(1, 9); b@ ~ dnorm(0, 4)",
    "i: p@[i] <- ifelse(x[i] > {0|h@}, $real, $real * x[i]); h@ ~ dunif(-1, 1)",
    "i: p@[i] <- z@ * b@ * x[i]; z@ ~ dbern($share); b@ ~ dnorm(0, 3)",
    "i: p@[i] <- b@[1 + step(i - z@)]; z@ ~ dcat(w[]); b@[1] ~ dnorm(0, 4); b@[2] ~ dnorm(0.5, 4)",
    "i: p@[i] <- b@[z@[{i|g[i]}]]; i: z@[i] ~ dcat(h@); h@[1:3] ~ ddirch(alpha); k: b@[k] ~ dnorm(k / 2 - 1, 16)",
    "i: p@[i] <- b@ * yx@[i]; i: yx@[i] ~ {dnorm(h@, 2)|dbern(ilogit(h@))|dpois(exp(h@) / 2)};"
    " h@ <- $real; b@ ~ dnorm(0, 9)",
    "i: p@[i] <- (u@[g[i], 1] + u@[g[i], 2] * x[i]) / 2; j: u@[j, 1:3] ~ dmnorm(zero, W@); W@[1:3, 1:3] ~ dwish(R, 7)",
    "i: p@[i] <- h@[c3[i]]; h@[1:3] <- sort(b@); k: b@[k] ~ dnorm(0, 3)",
    "i: p@[i] <- b@[c3[i]]; b@[1] ~ dnorm(-0.5, 4); b@[2] ~ dnorm(0, 4) T(b@[1],); b@[3] ~ dunif(b@[2], b@[2] + 1)",
    "i: p@[i] <- inprod(h@, X[i,]); h@[1:3] ~ ddirch(alpha)",
    "i: p@[i] <- $real * pow(w[i], h@) / 2; h@ ~ dunif(0, 1)",
]

RESPONSES = [
    "i: y@[i] ~ dnorm($eta, h@{|| * w[i]| + w[i]}); h@ <- $positive",
    "i: y@[i] ~ dnorm(m@[i], h@); i: m@[i] <- $eta; i: again@[i] ~ dnorm(m@[i], h@); h@ <- $positive;"
    " d@ <- step(mean(again@) - m@[1])",
    "i: y@[i] ~ dnorm(b@ + $eta, {exp(b@)|1 + b@ * b@|exp(b@ * x[i])}); b@ ~ dnorm(0, 4)",
    "i: y@[i] ~ {dt($eta, $positive, 4)|dt($eta, 2, 3 + $positive)|ddexp($eta, $positive)|dlogis($eta, 2)}",
    "i: y@[i] ~ dlnorm($eta, 2 * $positive)",
    "i: y@[i] ~ dnorm($eta, $positive) T({-1|-w[i]|$real - 1}, {|3})",
    "i: y@[i] ~ dnorm($eta, h@[c3[i]]); k: h@[k] ~ dgamma(4, 3)",
    "v: y@[v] ~ dnorm(m@[v], 2); i: m@[i] <- $eta",
    "i: z@[i] ~ dnorm($eta, $positive); i: y@[i] ~ {dinterval(z@[i], cuts)|dinterval(z@[i], x[i])|dround(z@[i], 0)}",
    "i: z@[i] ~ dnorm($eta, 1); i: y@[i] ~ dinterval(z@[i], 0); i: yy@[i] ~ dnorm(z@[i], 1)",
    "i: z@[i] ~ {dweib(1 + $share, exp($eta))|dexp(exp($eta))|dpois(exp($eta))}; i: y@[i] ~ dinterval(z@[i], w[i])",
    "i: y@[i] ~ dpois(m@[i]{| * w[i]| + 0.5}){|| T(1,)| T(, 6)}; i: log(m@[i]) <- $eta",
    "i: y@[i] ~ dpois(z@[i] * exp(1 + $eta)); i: z@[i] ~ dbern($share)",
    "i: y@[i] ~ dnegbin(h@ / (h@ + exp($eta)), h@); h@ <- 1 + $positive",
    "i: y@[i] ~ {dbern(m@[i])|dbin(m@[i], n[i])|dbern(0.2 + 0.7 * m@[i])}; i: {logit|probit|cloglog}(m@[i]) <- $eta",
    "i: y@[i] ~ dgamma(h@, h@ / exp($eta)); h@ <- 1 + $positive",
    "i: y@[i] ~ dbeta(1 + 5 * m@[i], 1 + 5 * (1 - m@[i])); i: m@[i] <- ilogit($eta)",
    "i: y@[i] ~ dcat(m@[i,]); i: m@[i, 1] <- 1; i: log(m@[i, 2]) <- $eta; i: m@[i, 3] <- $positive",
    "i: ym@[i, 1:3] ~ dmulti(m@[i,] / sum(m@[i,]), n[i]); ik: m@[i, k] <- exp(e@[i] * (k - 2)); i: e@[i] <- $eta",
    "i: ym@[i, 1:3] ~ dmnorm(b@ + $eta, {W@|h@ * R}); k: b@[k] ~ dnorm(0, 2); W@[1:3, 1:3] ~ dwish(R, 6);"
    " h@ <- $positive",
    "ir: y@[i, r] ~ dbern(z@[i] * $share); i: z@[i] ~ dbern(ilogit($eta)); d@ <- sum(z@){|; yn@ ~ dpois(1 + d@)}",
    "ir: y@[i, r] ~ dbin($share, z@[i]);"
    " i: z@[i] ~ {dpois(exp(1 + $eta))|dbin(ilogit($eta), 6)|dpois(2 * $positive) T(, 8)}",
    "i: z@[i, first[i]] <- 1; is: z@[i, s] ~ dbern(z@[i, s - 1] * m@[i]); is: y@[i, s] ~ dbern(z@[i, s] * $share);"
    " i: m@[i] <- {$share|ilogit(1 + $eta)}",
    "z@[1] ~ dcat(alpha); t: z@[t] ~ dcat(P@[z@[t - 1],]); k: P@[k, 1:3] ~ ddirch(alpha); k: b@[k] ~ dnorm(k, 9);"
    " i: y@[i] ~ dnorm(b@[z@[i]]{|| + 0.3 * z@[max(i - 2, 1)]| + 0.3 * z@[1]| + 0.5 * z@[max(i - 1, 1)]}, $positive)",
    "z@[1] ~ dpois(5); t: z@[t] ~ {dpois(1 + h@ * z@[t - 1])|dbin(h@, z@[t - 1] + 3)}; h@ <- $share;"
    " i: y@[i] ~ {dnorm(z@[i], 0.5)|dpois(z@[i] + 0.5)}",
    "i: y@[i] ~ dbin(h@[g[i]]{|| * $share| / 2}, n[i]); j: h@[j] ~ dbeta(1 + $positive, 2){|| T(0.1,)}",
    "i: y@[i] ~ {dpois(h@[g[i]] * w[i])|dexp(h@[g[i]])|dpois(h@[g[i]] + 1)|dgamma(2, h@[g[i]])|dgamma(1 + h@[g[i]], 2)"
    "|dpois(h@[g[i]]) T(1,)|dpois(h@[g[i]] * h@[1])}; j: h@[j] ~ dgamma(3, $positive)",
    "i: {y@[i] ~ dcat(h@)|ym@[i, 1:3] ~ dmulti(h@, n[i])|y@[i] ~ dcat(h@[1:2])|y@[i] ~ dcat(h@ * alpha)"
    "|y@[i] ~ dbern(h@[1])}; h@[1:3] ~ ddirch(alpha{| * (1 + $share)})",
    "i: y@[i] ~ {dunif(0, h@)|dunif(-h@, h@ + w[i])|dpar(3, h@)|dexp(1) T(, h@)}; h@ <- $positive",
    "j: ys@[j] ~ dsum(a@[j], b@[j]); j: a@[j] ~ dpois(3 * $positive); j: b@[j] ~ {dpois(2)|dbin($share, 5)}",
    "j: ys@[j] ~ dsum(a@[j], b@[j]); j: a@[j] ~ dnorm($real, 1); j: b@[j] ~ {dnorm(0, 1)|dgamma(3, 2)}",
    "y@[1] ~ dnorm(0, 1); t: y@[t] ~ dnorm($share * {y@|e@}[t - 1] + $real, $positive); e@[1] <- 0;"
    " t: e@[t] <- tanh(y@[t] - h@ * e@[t - 1]) - 0.2 * sin(e@[t - 1]) * abs(e@[t - 1] * x[t]); h@ <- $share",
]
NEVER_MISSING = ("ym", "ys")  # vectors and sums


@dataclass
class RandomModel:
    """`states` are two draws from the prior of every stochastic variable, the first of which made the data.

    `twin` is other data of the same structure, and the state that made it.
    """

    code: str
    data: dict
    states: list
    twin: tuple

    @property
    def unknowns(self):
        """The first state's unobserved cells, which are valid initial values."""
        hidden = {name: np.isnan(self.data.get(name, np.nan)) for name in self.states[0]}
        found = {name: np.where(hidden[name], x, np.nan) for name, x in self.states[0].items()}
        return {name: x for name, x in found.items() if not np.isnan(x).all()}


class _Writer:
    def __init__(self, rng):
        self.rng, self.lines, self.count = rng, [], 0

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def part(self, templates):
        self.count += 1
        own, text = self.count, self.choose(templates)
        text = re.sub(r"\{([^{}]*)\}", lambda match: self.choose(match[1].split("|")), text).replace("@", f".{own}")
        for line in re.sub(r"\$(\w+)", lambda match: self.fresh(match[1]), text).split("; "):
            loops, _, line = line.rpartition(": ")
            for counter in reversed(loops):
                line = f"for ({LOOPS[counter]}) {{ {line} }}"
            self.lines.append(line.replace(" T(, )", ""))
        return f"p.{own}"

    def fresh(self, kind):
        if kind != "eta":
            return self.part(PARAMETERS[kind])
        terms = [f"{self.part(TERMS)}[i]" for _ in range(self.choose([1, 1, 2]))]
        return f"({' + '.join(terms + [self.fresh('real') for _ in range(self.choose([0, 1]))])})"


def _covariates(rng):
    rows, groups = int(rng.integers(6, 13)), int(rng.integers(2, 5))
    return {
        "N": rows,
        "J": groups,
        "x": rng.normal(size=rows).round(2),
        "X": rng.normal(size=(rows, 3)).round(1),
        "w": rng.uniform(0.5, 2, rows).round(2),
        "g": rng.integers(1, groups + 1, rows),
        "c3": rng.integers(1, 4, rows),
        "n": rng.integers(1, 9, rows),
        "visits": rng.integers(0, 4, rows) + (np.arange(rows) == 0),
        "first": np.r_[1, rng.integers(1, 5, rows - 1)],
        "some": np.sort(rng.choice(rows, 4, replace=False)) + 1,
        "zero": np.zeros(3),
        "alpha": np.array([2.0, 3.0, 2.0]),
        "cuts": np.array([-0.5, 0.7]),
        "R": np.array([[1, 0.3, 0], [0.3, 1, -0.2], [0, -0.2, 1]]),
    }


def _draw(code, data, rng):
    run, state = Interpreter(code, data, rng), {}
    for node in run.stochastic:
        cells = np.ix_(*node.index)
        state.setdefault(node.name, np.full_like(run.arrays[node.name], np.nan))[cells] = run.arrays[node.name][cells]
    return state


def generate(seed):
    rng = np.random.default_rng(seed)
    writer = _Writer(rng)
    writer.part([RESPONSES[seed % len(RESPONSES)]])
    if rng.random() < 0.15:
        writer.part(RESPONSES)
    code = "model {\n" + "".join(f"  {line}\n" for line in rng.permutation(writer.lines)) + "}\n"
    words = set(re.findall(r"[\w.]+", code))
    data = {name: value for name, value in _covariates(rng).items() if name in words}
    states = [_draw(code, data, rng) for _ in range(2)]
    other = {name: np.roll(x, 1, axis=0) if name in ("x", "X", "w", "g", "n") else x for name, x in data.items()}
    twin = other, _draw(code, other, np.random.default_rng([seed, 1]))
    for name, x in states[0].items():
        if name.startswith("y"):
            missing = 0 if name.startswith(NEVER_MISSING) or x.size == 1 else writer.choose([0, 0.25])
            data[name] = np.where(rng.random(x.shape) < missing, np.nan, x)
            other[name] = twin[1][name] + 0 * data[name]
    return RandomModel(code, data, states, twin)


def _other_covariates(data, rng):
    """Of the same shapes, now and then with a covariate of zeros, an absent group or another loop bound."""
    other = {name: rng.permutation(x) if name in ("x", "X", "w", "g", "n") else x for name, x in data.items()}
    changes = {"x": lambda x: 0 * x, "g": lambda g: np.minimum(g, data.get("J", 2) - 1), "c3": rng.permutation}
    changes["visits"] = lambda visits: np.r_[visits[:1], rng.permutation(visits[1:])].clip(max=visits.max())
    return other | {
        name: change(other[name]) for name, change in changes.items() if name in data and rng.random() < 0.3
    }


def generate_batch(seed, size=4):
    """The code, and for each data set its data and the state that made them. Each has its own gaps and dropout."""
    case, rng, members = generate(seed), np.random.default_rng([seed, 2]), []
    shared = {name: x for name, x in case.data.items() if not name.startswith("y")}
    while len(members) < size:
        data = _other_covariates(shared, rng) if members else dict(shared)
        with np.errstate(all="ignore"):
            try:
                state = _draw(case.code, data, rng)
            except (ValueError, ArithmeticError):  # as when a covariate of zeros is scaled
                continue
        for name, x in state.items():
            if name.startswith("y"):
                cells = x.shape[:1] + (1,) * (x.ndim - 1) if f"{name}[i, 1:3] ~ dmulti" in case.code else x.shape
                data[name] = np.where(rng.random(cells) < rng.choice([0, 0.3]), np.nan, x)
                if x.ndim:
                    data[name][len(x) - rng.integers(len(x) // 2 + 1) :] = np.nan
                if name[:2] != "ys" and "dinterval(z" in case.code and rng.random() < 0.5:
                    exact = name.replace("y", "z")  # as a survival time is, unless it is censored
                    if exact in state:
                        data[exact] = np.where(data[name] == 0, state[exact], np.nan)
        members.append((data, state))
    return case.code, members
