"""The public face of a model. Each method hands over to the module that does the work."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from jaxgibbs import limits
from jaxgibbs.backend.compile import Precision
from jaxgibbs.backend.guard import guarded, unpickled
from jaxgibbs.backend.target import Device
from jaxgibbs.compiled.draws import is_batch, require_posterior, without_padding
from jaxgibbs.compiled.fixing import as_sampled
from jaxgibbs.compiled.kernel import Kernel
from jaxgibbs.compiled.matching import Purpose, check_fit
from jaxgibbs.compiled.model import Compiled
from jaxgibbs.compiler.dialects import choose_reading
from jaxgibbs.compiler.extensions import make_library
from jaxgibbs.compiler.replacing import user_names
from jaxgibbs.compiler.unread import unread_rows
from jaxgibbs.engine.settings import whole_number
from jaxgibbs.errors import ModelError, closest, warn
from jaxgibbs.io.coding import read_for, read_further
from jaxgibbs.io.datasets import stacked
from jaxgibbs.io.text import FilePath, read_text
from jaxgibbs.language import walk
from jaxgibbs.language.parser import parse
from jaxgibbs.language.syntax import Dialect, Program
from jaxgibbs.planner.plan import Plan
from jaxgibbs.results.fit import Fit
from jaxgibbs.sampling import fixed as fixing
from jaxgibbs.sampling import runs
from jaxgibbs.sampling.chains import Chains
from jaxgibbs.sampling.job import Names, monitored_names
from jaxgibbs.sampling.review import PlanInUse, plan_in_use

if TYPE_CHECKING:
    from jaxgibbs.optimize.api import Estimate
    from jaxgibbs.plots.diagram import Diagram
    from jaxgibbs.predict.batches import BatchDIC
    from jaxgibbs.predict.cross_validation import KFold
    from jaxgibbs.predict.deviance import DIC
    from jaxgibbs.predict.evidence import MarginalLikelihood
    from jaxgibbs.studies.result import Study
    from jaxgibbs.studies.run import Observe


class Model:
    """A BUGS or JAGS model with its data, checked and compiled. It never changes, and threads may share it.

    `data` is a mapping, a DataFrame, a path, or a list of them. `plain` names the variables that must get the plain
    scalar updates, or is True for all. `name` is what messages call the text. `functions` and `distributions` add to
    the language: each maps a name to JAX code, or to what `jaxgibbs.function` or `jaxgibbs.distribution` makes of it.
    `seed` is for `~` in a data block. `dialect` says whose model it is: "jags", "winbugs", "nimble", or
    None to let the data decide.

    Each method that computes takes `device`, such as "cpu", "gpu" or "gpu:1". By default small work stays on the CPU.
    """

    @guarded
    def __init__(
        self,
        code: str,
        data: Any = None,
        *,
        dialect: Dialect | None = None,
        plain: bool | str | Iterable[str] = False,
        name: str | None = None,
        functions: Mapping[str, Any] | None = None,
        distributions: Mapping[str, Any] | None = None,
        seed: int | None = None,
    ) -> None:
        if not isinstance(code, str):
            problem = f"the model must be text, not {type(code).__name__}"
            raise ModelError(problem, None, "Use Model.from_file for a path.")
        library = make_library(functions, distributions)
        program = parse(code, name, dialect, user_names(library))
        used = walk.names(program)
        given = read_for(program, data)
        held = _plain_names(program, plain)
        seed = None if seed is None else whole_number("seed", seed, 0)

        def build(read: Program) -> Compiled:
            realigned = read.reading != program.reading and given.indexes  # ranges say which labelled axes pair off
            return Compiled(read, read_for(read, data) if realigned else given, library, held, seed=seed)

        self._compiled, doubts = choose_reading(program, build)
        for text in doubts + unread_rows(self._compiled.program, self._compiled.relations):
            warn(text)
        make: Callable[..., Model] = type(self)
        self._rebuild = functools.partial(
            make,
            code,
            dialect=self._compiled.program.dialect,
            plain=held,
            name=name,
            seed=seed,
            functions=dict(functions or {}),
            distributions=dict(distributions or {}),
        )
        self._data = self._compiled.data.only(used)
        if unused := [name for name in given.values if name not in used]:
            twins = [f" The model has {near}." for name in unused if (near := closest(name, used - set(given.values)))]
            warn(f"The model does not use the data {', '.join(unused)}.{''.join(twins)}")

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], data: Any = None, **options: Any) -> Model:
        """As `Model`, with the text in a file."""
        code = read_text(path, limits.MODEL_BYTES)
        options.setdefault("name", Path(path).name)
        return cls(code, data, **options)

    def with_data(self, data: Any) -> Model:
        """A new model with some of the data replaced or added. Values of the same shapes reuse the compiled program."""
        return self._rebuild(self._data | read_further(self._compiled.program, self._data, data, refit=True))

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the text and the data, and compiles them again when it is loaded."""
        return unpickled, (self._rebuild, self._data)

    def __copy__(self) -> Model:
        return self

    def __deepcopy__(self, memo: object) -> Model:
        return self

    def __repr__(self) -> str:
        unknowns = ", ".join(dict.fromkeys(latent.name for latent in self._compiled.joint.latents))
        return f"<Model {self._compiled.program.source.name or 'from text'}, updating {unknowns or 'nothing'}>"

    def _checked(self, fit: Fit, purpose: Purpose) -> Fit:
        """The fit, if its draws mean to this model what they meant to the one that made them."""
        check_fit(self._compiled, fit := without_padding(fit, self._compiled.joint.arrays), purpose)
        return fit

    @property
    def code(self) -> str:
        """The model's text."""
        return self._compiled.program.source.text

    @overload
    def plan(self) -> Plan: ...

    @overload
    def plan(self, fit: Fit) -> PlanInUse: ...

    def plan(self, fit: Fit | None = None) -> Plan | PlanInUse:
        """Each unknown's update, and why faster ones did not apply. Print it.

        Given a fit, it is the plan that drew it, with what warm-up tried and what mixed worst.
        """
        return self._compiled.plan if fit is None else plan_in_use(as_sampled(self._compiled, fit), fit)

    @guarded
    def sample(
        self,
        draws: int = 1000,
        warmup: int = 1000,
        chains: int = 4,
        thin: int | None = None,
        seed: int | None = None,
        monitor: Names = None,
        inits: Any = None,
        progress: bool = True,
        check_convergence: bool = True,
        *,
        fixed: Any = None,
        log_likelihood: bool = False,
        precision: Precision | None = None,
        checkpoint: FilePath | None = None,
        until_ess: float | None = None,
        max_draws: int | None = None,
        device: Device = None,
    ) -> Fit:
        """Draws from the posterior, as ArviZ data.

        Warm-up checks the plan, and chooses `thin` if that is unset. With `until_ess`, it samples on until every
        monitored node has that ESS and a good R-hat, or has `max_draws` per chain. With `checkpoint`, the same call
        resumes after a crash. Ctrl-C returns the draws so far. The unknowns in `fixed` are held at those values.
        """
        run = {"progress": progress, "precision": precision, "until_ess": until_ess, "max_draws": max_draws}
        settings = runs.settings_for(seed, checkpoint, draws=draws, warmup=warmup, chains=chains, thin=1, **run)
        return fixing.sample(self._compiled, fixed, settings, thin, monitor, inits, check_convergence, log_likelihood)

    @guarded
    def sample_batch(
        self,
        data: Any,
        draws: int = 1000,
        warmup: int = 1000,
        chains: int = 4,
        thin: int = 1,
        seed: int | None = None,
        monitor: Names = None,
        inits: Any = None,
        progress: bool = True,
        check_convergence: bool = True,
        *,
        by: str | None = None,
        summary_only: bool = False,
        precision: Precision | None = None,
        checkpoint: FilePath | None = None,
        until_ess: float | None = None,
        max_draws: int | None = None,
        device: Device = None,
    ) -> Fit:
        """One fit for many data sets. What `data` does not give, they share with the model.

        `data` is a list of data sets, a table whose column `by` names them, or arrays with a leading data-set axis.
        A data set that is invalid or fails has NaN results, and `jaxgibbs.failures(fit)` says why. `summary_only` keeps
        each node's statistics and drops its draws.
        """
        run = {"progress": progress, "precision": precision, "until_ess": until_ess, "max_draws": max_draws}
        run |= {"batch": True, "summary_only": summary_only}
        settings = runs.settings_for(seed, checkpoint, draws=draws, warmup=warmup, chains=chains, thin=thin, **run)
        data = stacked(self._compiled.program, self._compiled.data, data, by)
        return runs.sample_batch(self._compiled, data, settings, monitor, inits, check_convergence)

    @guarded
    def extend(
        self,
        fit: Fit,
        draws: int = 1000,
        *,
        progress: bool = True,
        check_convergence: bool = True,
        checkpoint: FilePath | None = None,
        device: Device = None,
    ) -> Fit:
        """A new fit with `draws` more draws per chain and no new warm-up: exactly the draws of one longer run."""
        return fixing.extend(self._compiled, fit, draws, check_convergence, progress=progress, checkpoint=checkpoint)

    @guarded
    def chains(
        self,
        chains: int = 4,
        seed: int | None = None,
        inits: Any = None,
        *,
        progress: bool = True,
        precision: Precision | None = None,
        device: Device = None,
    ) -> Chains:
        """Chains at their starts, to `adapt`, `update` and `sample` step by step."""
        return Chains(functools.partial(getattr, self, "_compiled"), chains, seed, inits, progress, precision)

    @guarded
    def optimize(
        self,
        kind: str = "map",
        fixed: Any = None,
        inits: Any = None,
        monitor: Names = None,
        seed: int = 0,
        *,
        latent: Names = None,
        estimated: Names = None,
        quadrature: int | None = None,
        device: Device = None,
    ) -> Estimate:
        """The posterior mode ("map"), the MLE ("mle"), or the MLE with latent nodes integrated out ("marginal").

        The `fixed` unknowns are held. `latent` names further variables to integrate out, and `estimated` those to
        maximise over instead. `quadrature` is the number of its points, where 1 is the Laplace approximation.
        """
        from jaxgibbs.optimize.api import optimize
        from jaxgibbs.optimize.latent_nodes import Request

        request = Request.checked(kind, latent, estimated, quadrature)
        return optimize(self._compiled, request, fixed, inits, monitor, seed)

    @guarded
    def optimize_batch(
        self,
        data: Any,
        kind: str = "map",
        fixed: Any = None,
        inits: Any = None,
        monitor: Names = None,
        seed: int = 0,
        *,
        by: str | None = None,
        latent: Names = None,
        estimated: Names = None,
        quadrature: int | None = None,
        device: Device = None,
    ) -> Estimate:
        """`optimize` for many data sets, given as to `sample_batch`."""
        from jaxgibbs.optimize.api import optimize_batch
        from jaxgibbs.optimize.latent_nodes import Request

        data = stacked(self._compiled.program, self._compiled.data, data, by)
        request = Request.checked(kind, latent, estimated, quadrature)
        return optimize_batch(self._compiled, data, request, fixed, inits, monitor, seed)

    @guarded
    def predict(
        self,
        fit: Fit,
        data: Any = None,
        monitor: Names = None,
        seed: int | None = None,
        cases: Literal["same", "new"] | None = None,
        *,
        by: str | None = None,
        device: Device = None,
    ) -> Fit:
        """Posterior predictive draws, at the fitted covariates or at those in `data`.

        `cases` says whether `data` is about the fitted cases or about new ones, where it could be either. For the fit
        of a batch, `by` is the column of `data` that names each row's data set.
        """
        from jaxgibbs.predict.batches import predict_batch
        from jaxgibbs.predict.predictive import predict

        fit = self._checked(_as_fit(fit, seed, by), "predict")
        if is_batch(fit):
            return predict_batch(self._compiled, fit, data, monitor, seed, cases, by)
        return predict(self._compiled, fit, data, monitor, seed, cases)

    @guarded
    def simulate(
        self,
        draws: int = 1000,
        monitor: Names = None,
        seed: int | None = None,
        fixed: Any = None,
        *,
        device: Device = None,
    ) -> Fit:
        """Draws of the unknowns and the responses from the prior, with the `fixed` unknowns held."""
        from jaxgibbs.predict.predictive import simulate

        return simulate(self._compiled, draws, monitor, seed, fixed)

    @guarded
    def study(
        self,
        truth: Any,
        replicates: int,
        data: Any = None,
        seed: int | None = 1,
        *,
        monitor: Names = None,
        responses: Names = None,
        observe: Observe | None = None,
        method: str = "sample",
        level: float = 0.95,
        latent: Names = None,
        estimated: Names = None,
        quadrature: int | None = None,
        inits: Any = None,
        draws: int = 1000,
        warmup: int = 1000,
        chains: int = 4,
        thin: int = 1,
        progress: bool = True,
        precision: Precision | None = None,
        device: Device = None,
    ) -> Study:
        """Simulates data sets at the true values and fits them. Its `table()` has bias, RMSE, coverage and power.

        Lists in `truth` and `data` make a grid. Unknowns without a true value are drawn afresh from their priors.
        `responses` names the observed variables, and `observe` turns a simulated replicate into the data of its fit.
        `method` is "sample" or a kind of `optimize`, and `level` is the probability of the intervals. `latent`,
        `estimated` and `quadrature` are as in `optimize`.
        """
        from jaxgibbs.studies.run import request_for, study

        run = {"warmup": warmup, "chains": chains, "thin": thin, "progress": progress, "precision": precision}
        settings = runs.settings_for(seed, None, draws, batch=True, **run)
        request = request_for(method, latent, estimated, quadrature)
        options: dict[str, Any] = {"monitor": monitor, "responses": responses, "observe": observe, "inits": inits}
        return study(self._compiled, truth, replicates, data, settings, request=request, level=level, **options)

    @guarded
    def log_likelihood(
        self,
        fit: Fit,
        data: Any = None,
        cases: Literal["same", "new"] | None = None,
        *,
        by: str | None = None,
        device: Device = None,
    ) -> Fit:
        """The fit with the log-likelihood of each observation, which `arviz.loo` needs.

        `data` holds observations to score instead of the fitted ones. It, `cases` and `by` are as in `predict`.
        """
        from jaxgibbs.predict.batches import log_likelihood_batch
        from jaxgibbs.predict.scores import add_log_likelihood

        fit = self._checked(_as_fit(fit, 0, by), "log_likelihood")
        if is_batch(fit):
            return log_likelihood_batch(self._compiled, fit, data, cases, by)
        return add_log_likelihood(self._compiled, fit, data, cases)

    @guarded
    def log_prior(self, fit: Fit) -> Fit:
        """The fit with the log prior density of each unknown, which ArviZ's sensitivity checks need."""
        from jaxgibbs.predict.scores import add_log_prior

        fit = self._checked(fit, "predict")
        return add_log_prior(self._compiled, fit)

    @guarded
    def dic(self, fit: Fit, *, device: Device = None) -> DIC | BatchDIC:
        """The deviance information criterion, with each point's residual deviance and leverage."""
        from jaxgibbs.predict.batches import dic_batch
        from jaxgibbs.predict.deviance import dic

        fit = self._checked(fit, "dic")
        require_posterior(fit, "DIC")
        return (dic_batch if is_batch(fit) else dic)(self._compiled, fit)

    @guarded
    def kfold(
        self,
        folds: Any = 10,
        seed: int | None = 1,
        *,
        by: Any = None,
        joint: bool = False,
        responses: Names = None,
        fixed: Any = None,
        draws: int | None = None,
        warmup: int | None = None,
        chains: int = 4,
        thin: int | None = None,
        inits: Any = None,
        progress: bool = True,
        precision: Precision | None = None,
        until_ess: float | None = None,
        max_draws: int | None = None,
        device: Device = None,
    ) -> KFold:
        """Cross-validation, with all folds refitted as one batch. `folds` is a count, or gives each case's fold.

        `by` gives each case's group, or names data that does, and groups are held out whole. `joint` scores the
        points of a group together. `responses` are the variables to hold out. Unset lengths of the run are chosen.
        The unknowns in `fixed` are held at those values in every fold.
        """
        from jaxgibbs.sampling.kfold import kfold

        run = {"progress": progress, "precision": precision, "until_ess": until_ess, "max_draws": max_draws}
        settings = runs.settings_for(seed, None, draws or 1000, warmup=1000, chains=chains, thin=1, batch=True, **run)
        return kfold(self._compiled, folds, by, joint, responses, fixed, settings, draws, warmup, thin, inits)

    @guarded
    def marginal_likelihood(self, fit: Fit, seed: int | None = 1, *, device: Device = None) -> MarginalLikelihood:
        """The log density of the data with every unknown integrated out, by bridge sampling, and its error."""
        from jaxgibbs.predict.evidence import marginal_likelihood

        fit = self._checked(fit, "predict")
        return marginal_likelihood(self._compiled, fit, seed)

    def graph(self) -> Diagram:
        """The model's graph with plates. It displays in a notebook."""
        from jaxgibbs.plots.diagram import model_graph

        return model_graph(self._compiled)

    @guarded
    def report(self, fit: Fit, path: FilePath) -> None:
        """Writes one HTML file with the model, its plan, the summary, the diagnostics and plots."""
        from jaxgibbs.plots.report import write_report

        fit = self._checked(fit, "report")
        plan = self.plan(fit) if fit.attrs.get("model") == self.code else self.plan()
        write_report(self._compiled, fit, str(plan), path)

    def log_density(self, values: Mapping[str, Any]) -> Any:
        """The joint log density of the data and of whole arrays of unknowns. It is pure JAX, in the caller's precision.

        Observed cells of the arrays are ignored. A variable with no observed descendant, or a censored one, counts if
        it is given, and is integrated out if it is not.
        """
        if not isinstance(values, Mapping):
            problem = f"the values must be a mapping, not {type(values).__name__}"
            raise ModelError(problem, None, 'Name each unknown, as in {"beta": beta}.')
        return self._compiled.log_density(values)(self._compiled.arranger.values(values))

    @guarded
    def kernel(self, warmup: int = 1000, inits: Any = None, monitor: Names = None) -> Kernel:
        """Pure `init(key)`, `step(key, state)` and `monitor(key, state)`."""
        return Kernel(self._compiled, warmup, inits, monitored_names([self._compiled], monitor))


def _as_fit(result: Fit | Estimate, seed: int | None, by: str | None) -> Fit:
    """A fit or an optimum, as a fit. It must be of a batch if new data is to be divided `by` a column."""
    from jaxgibbs.optimize.result import Estimate

    fit = result.as_fit(seed=seed) if isinstance(result, Estimate) else result
    if by is not None and not is_batch(fit):
        raise ModelError("by is for the fit of a batch, and this is of one data set", None, "Leave it out.")
    return fit


def _plain_names(program: Program, plain: bool | str | Iterable[str]) -> set[str]:
    defined = {relation.target.name for relation, _ in walk.relations(program.model)}
    held = defined if plain is True else {plain} if isinstance(plain, str) else set(plain or ())
    for wrong in sorted(held - defined):
        near = closest(wrong, defined)
        remedy = near and f"Did you mean {near}?"
        raise ModelError(f"plain names {wrong}, which the model does not define", None, remedy)
    return held
