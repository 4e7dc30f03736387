"""NIMBLE's distributions and functions in JAGS's terms, with arguments matched by name as R does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from jaxgibbs.errors import ModelSyntaxError
from jaxgibbs.language.forms import blanks, filled
from jaxgibbs.language.syntax import Call, Expression, Number


@dataclass(frozen=True)
class _Signature:
    """The parameters in their order, and a formula for each set of them that may be given."""

    parameters: str
    formulas: Sequence[str]
    defaults: Mapping[str, str] = field(default_factory=dict)


def _takes(parameters: str, *formulas: str, **defaults: str) -> _Signature:
    return _Signature(parameters, formulas, defaults)


def _precision(sd: str) -> str:
    """A negative standard deviation is invalid, though its square would not be."""
    return f"ifelse({sd} > 0, 1 / {sd}^2, 0)"


_SQUARE = "(t(cholesky) %*% cholesky)"
_DISTRIBUTIONS = {
    "dbern": _takes("prob", "dbern(prob)"),
    "dbin": _takes("prob size", "dbin(prob, size)"),
    "dcat": _takes("prob", "dcat(prob)"),
    "dconstraint": _takes("cond", "dconstraint(cond)"),
    "dinterval": _takes("t c", "dinterval(t, c)"),
    "dnegbin": _takes("prob size", "dnegbin(prob, size)"),
    "dpois": _takes("lambda", "dpois(lambda)"),
    "dbeta": _takes(
        "shape1 shape2 mean sd",
        "dbeta(shape1, shape2)",
        "dbeta(mean * (mean * (1 - mean) / sd^2 - 1), (1 - mean) * (mean * (1 - mean) / sd^2 - 1))",
    ),
    "dchisq": _takes("df", "dchisqr(df)"),
    "ddexp": _takes(
        "location rate scale var",
        "ddexp(location, rate)",
        "ddexp(location, 1 / scale)",
        "ddexp(location, sqrt(2 / var))",
    ),
    "dexp": _takes("rate scale", "dexp(rate)", "dexp(1 / scale)"),
    "dgamma": _takes(
        "shape rate scale mean sd",
        "dgamma(shape, rate)",
        "dgamma(shape, 1 / scale)",
        "dgamma((mean / sd)^2, mean / sd^2)",
    ),
    "dinvgamma": _takes("shape scale rate", "dinvgamma(shape, scale)", "dinvgamma(shape, 1 / rate)"),
    "dlnorm": _takes(
        "meanlog taulog sdlog varlog",
        "dlnorm(meanlog, taulog)",
        f"dlnorm(meanlog, {_precision('sdlog')})",
        "dlnorm(meanlog, 1 / varlog)",
    ),
    "dlogis": _takes("location rate scale", "dlogis(location, rate)", "dlogis(location, 1 / scale)"),
    "dnorm": _takes("mean tau sd var", "dnorm(mean, tau)", f"dnorm(mean, {_precision('sd')})", "dnorm(mean, 1 / var)"),
    "dt": _takes(
        "mu tau df sigma sigma2", "dt(mu, tau, df)", f"dt(mu, {_precision('sigma')}, df)", "dt(mu, 1 / sigma2, df)"
    ),
    "dunif": _takes("min max mean sd", "dunif(min, max)", "dunif(mean - sqrt(3) * sd, mean + sqrt(3) * sd)"),
    "dweib": _takes(
        "shape lambda scale rate",
        "dweib(shape, lambda)",
        "dweib(shape, ifelse(scale > 0, scale^-shape, 0))",
        "dweib(shape, ifelse(rate > 0, rate^shape, 0))",
    ),
    "ddirch": _takes("alpha", "ddirch(alpha)"),
    "dmulti": _takes("prob size", "dmulti(prob, size)"),
    "dmnorm": _takes(
        "mean prec cov cholesky prec_param",
        "dmnorm(mean, prec)",
        "dmnorm.vcov(mean, cov)",
        f"dmnorm(mean, ifelse(prec_param, {_SQUARE}, inverse({_SQUARE})))",
    ),
    "dmvt": _takes(
        "mu prec df scale cholesky prec_param",
        "dmt(mu, prec, df)",
        "dmt(mu, inverse(scale), df)",
        f"dmt(mu, ifelse(prec_param, {_SQUARE}, inverse({_SQUARE})), df)",
    ),
    "dwish": _takes(
        "R df S cholesky scale_param",
        "dwish(R, df)",
        "dwish(inverse(S), df)",
        f"dwish(ifelse(scale_param, inverse({_SQUARE}), {_SQUARE}), df)",
    ),
    "dinvwish": _takes(
        "S df R cholesky scale_param",
        "dinvwish(S, df)",
        "dinvwish(inverse(R), df)",
        f"dinvwish(ifelse(scale_param, {_SQUARE}, inverse({_SQUARE})), df)",
    ),
    # The records take -1 for a c that is left out, and 0 for C and M.
    "dcar_normal": _takes(
        "adj weights num tau c zero_mean",
        "dcar_normal(adj, weights, num, tau, c, zero_mean)",
        "dcar_normal(adj, adj / adj, num, tau, c, zero_mean)",
        c="-1",
        zero_mean="0",
    ),
    "dcar_proper": _takes(
        "mu C adj num M tau gamma",
        "dcar_proper(mu, C, adj, num, M, tau, gamma)",
        "dcar_proper(mu, 0, adj, num, 0, tau, gamma)",
    ),
}
_ALIASES = {
    "dbinom": "dbin",
    "dnbinom": "dnegbin",
    "dchisqr": "dchisq",
    "dlaplace": "ddexp",
    "dweibull": "dweib",
    "ddirich": "ddirch",
    "dmultinom": "dmulti",
    "dwishart": "dwish",
    "dinvwishart": "dinvwish",
    "car.normal": "dcar_normal",
    "car.proper": "dcar_proper",
}


def _as_in_r(name: str, parameters: str, **defaults: str) -> _Signature:
    return _Signature(parameters, _DISTRIBUTIONS[name].formulas, defaults)


# After `<-`, the functions dX, pX and qX have R's parameters, which are not those of the same name after `~`.
_FAMILIES = {
    "beta": _as_in_r("dbeta", "shape1 shape2"),
    "binom": _as_in_r("dbin", "size prob"),
    "cat": _as_in_r("dcat", "prob"),
    "chisq": _as_in_r("dchisq", "df"),
    "dexp": _as_in_r("ddexp", "location scale rate", location="0", scale="1"),
    "dirch": _as_in_r("ddirch", "alpha"),
    "exp": _as_in_r("dexp", "rate", rate="1"),
    "exp_nimble": _as_in_r("dexp", "rate scale", scale="1"),
    "gamma": _as_in_r("dgamma", "shape rate scale", rate="1"),
    "invgamma": _as_in_r("dinvgamma", "shape scale rate", scale="1"),
    "lnorm": _as_in_r("dlnorm", "meanlog sdlog", meanlog="0", sdlog="1"),
    "logis": _as_in_r("dlogis", "location scale", location="0", scale="1"),
    "mnorm_chol": _as_in_r("dmnorm", "mean cholesky prec_param", prec_param="1"),
    "multi": _as_in_r("dmulti", "size prob"),
    "nbinom": _as_in_r("dnegbin", "size prob"),
    "norm": _as_in_r("dnorm", "mean sd", mean="0", sd="1"),
    "pois": _as_in_r("dpois", "lambda"),
    "t": _as_in_r("dt", "df", mu="0", tau="1"),
    "t_nonstandard": _as_in_r("dt", "df mu sigma", df="1", mu="0", sigma="1"),
    "unif": _as_in_r("dunif", "min max", min="0", max="1"),
    "weibull": _as_in_r("dweib", "shape scale", scale="1"),
}
_FLAGS = {"d": "x {} log", "p": "q {} lower.tail log.p", "q": "p {} lower.tail log.p"}

_FUNCTIONS = {
    "expit": _takes("x", "ilogit(x)"),
    "iprobit": _takes("x", "phi(x)"),
    "cube": _takes("x", "x^3"),
    "pow_int": _takes("a b", "a^round(b)"),
    "log": _takes("x base", "log(x)", "log(x) / log(base)"),
    "log1p": _takes("x", "log.1p(x)"),
    "lgamma": _takes("x", "loggam(x)"),
    "lfactorial": _takes("x", "logfact(x)"),
    "gamma": _takes("x", "exp(loggam(x))"),
    "factorial": _takes("x", "exp(logfact(x))"),
    "nimStep": _takes("x", "step(x)"),
    "nimEquals": _takes("x1 x2", "equals(x1, x2)"),
    "pmin": _takes("x y", "ifelse(x < y, x, y)"),
    "pmax": _takes("x y", "ifelse(x > y, x, y)"),
    "any": _takes("x", "max(x != 0)"),
    "all": _takes("x", "min(x != 0)"),
    "var": _takes("x", "sd(x)^2"),
    "asRow": _takes("x", "t(c(x))"),
    "asCol": _takes("x", "t(t(c(x)))"),
    "solve": _takes("a b", "solve(a)", "solve(a) %*% b"),
    "forwardsolve": _takes("l x", "inverse.lower(l) %*% x"),
    "backsolve": _takes("r x", "t(inverse.lower(t(r))) %*% x"),
    "rep": _takes(
        "x times length.out each",
        "rep(x, times)",
        "rep(x, rep(each, length(x)))",
        "rep(rep(x, rep(each, length(x))), times)",
    ),
    "seq": _takes(
        "from to by length.out",
        "from:to",
        "from + by * (0:floor((to - from) / by + 1e-10))",
        "from + by * (0:(length.out - 1))",
        "from + (to - from) * (0:(length.out - 1)) / (length.out - 1)",
    ),
    "matrix": _takes("value nrow ncol", "matrix(value, nrow, ncol)", value="0"),
}
_FUNCTION_ALIASES = {f"nim{name.title()}": name for name in ("c", "rep", "seq", "matrix", "round", "dim")}


def distribution(call: Call) -> Call:
    """What follows a `~`. A distribution that is not NIMBLE's own is left to the library."""
    signature = _DISTRIBUTIONS.get(_ALIASES.get(call.name, call.name))
    restated = _restated(call, signature, matched(call, signature.parameters.split())) if signature else call
    assert isinstance(restated, Call)
    return restated


def function(call: Call) -> Expression:
    call = replace(call, name=_FUNCTION_ALIASES.get(call.name, call.name))
    if signature := _FUNCTIONS.get(call.name):
        return _restated(call, signature, matched(call, signature.parameters.split()))
    if call.name[0] in _FLAGS and (signature := _FAMILIES.get(call.name[1:])):
        return _of_distribution(call, signature)
    return call


def matched(call: Call, parameters: Sequence[str]) -> dict[str, Expression]:
    """The argument of each parameter: by name, then by the start of a name, then by position."""
    pairs = list(zip(call.names or [""] * len(call.arguments), call.arguments, strict=True))
    found: dict[str, Expression] = {}
    for name, argument in sorted(pairs, key=lambda pair: (not pair[0], pair[0] not in parameters)):
        free = [own for own in parameters if own not in found]
        fitting = (
            [own for own in free if own == name] if name in parameters else [x for x in free if x.startswith(name)]
        )
        if not fitting or (name and len(fitting) > 1):
            problem = f"cannot take the argument {name[:40]} here" if name else "has too many arguments"
            raise ModelSyntaxError(f"{call.name} {problem}", argument.span, f"It has {', '.join(parameters)}.")
        found[fitting[0]] = argument
    return found


def _restated(call: Call, signature: _Signature, given: Mapping[str, Expression]) -> Expression:
    for formula in signature.formulas:
        if given.keys() <= blanks(formula) <= {*given, *signature.defaults}:
            defaults = {name: filled(value, {}, call.span) for name, value in signature.defaults.items()}
            return filled(formula, defaults | dict(given), call.span)
    order = signature.parameters.split()
    sets = (", ".join(own for own in order if own in blanks(formula)) for formula in signature.formulas)
    remedy = f"Give it {' or '.join(f'({own})' for own in dict.fromkeys(sets) if own)}."
    raise ModelSyntaxError(
        f"{call.name} cannot be given ({', '.join(x for x in order if x in given)})", call.span, remedy
    )


def _of_distribution(call: Call, signature: _Signature) -> Expression:
    kind = call.name[0]
    parameters = _FLAGS[kind].format(signature.parameters).split()
    given = matched(call, parameters)
    if (x := given.pop(parameters[0], None)) is None:
        raise ModelSyntaxError(f"{call.name} has no value to work on", call.span, f"It has {', '.join(parameters)}.")
    is_log = _flag(given, "log" if kind == "d" else "log.p", False)
    is_lower = _flag(given, "lower.tail", True)
    law = _restated(call, signature, given)
    assert isinstance(law, Call)
    if kind == "q":
        x = filled("1 - " * (not is_lower) + ("exp(p)" if is_log else "p"), {"p": x}, x.span)
    prefix = {"d": "logdensity.", "p": "logcdf." if is_lower else "logsurvival.", "q": "q"}[kind]
    value = replace(law, name=prefix + law.name.removeprefix("d"), arguments=(x, *law.arguments))
    return value if is_log or kind == "q" else Call("exp", (value,), call.span)


def _flag(given: dict[str, Expression], name: str, default: bool) -> bool:
    flag = given.pop(name, None)
    if flag is not None and not isinstance(flag, Number):
        raise ModelSyntaxError(f"{name} must be written out", flag.span, "Give TRUE or FALSE.")
    return default if flag is None else bool(flag.value)
