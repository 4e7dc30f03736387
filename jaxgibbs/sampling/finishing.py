"""What follows a run: its warnings, its log-likelihood and its check. None of them can lose the draws."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from jaxgibbs.engine.result import Result
from jaxgibbs.engine.settings import Settings
from jaxgibbs.errors import ConvergenceWarning, ModelError, warn
from jaxgibbs.results import convergence
from jaxgibbs.results.fit import Fit
from jaxgibbs.sampling.fits import as_fit
from jaxgibbs.sampling.job import Job
from jaxgibbs.sampling.unmonitored import frozen_unmonitored, last_values

_NAMED = 10  # failed data sets that a warning lists


def finish(job: Job, settings: Settings, result: Result, check: bool, log_likelihood: bool = False) -> Fit:
    """Where the user has turned warnings into errors, the one that is raised carries the fit as `.fit`."""
    fit = as_fit(job, settings, result)
    try:
        report(job, settings, result)
        if result.draws and log_likelihood:
            from jaxgibbs.predict.scores import add_log_likelihood

            with _keeping_the_fit("The log-likelihood", "model.log_likelihood(fit) tries again."):
                fit = add_log_likelihood(job.model, fit)
        if result.draws:  # whatever `check` is: the command and the report judge the fit later, without the model
            with _keeping_the_fit("The convergence check", "Look at jaxgibbs.summary(fit) before you trust it."):
                _note_frozen(job, settings, result, fit)
        if result.draws and check:
            latents = (latent for group in job.groups for latent in group.joint.latents)
            improper = dict.fromkeys(latent.name for latent in latents if latent.prior.law.distribution.draw is None)
            with _keeping_the_fit("The convergence check", "Look at jaxgibbs.summary(fit) before you trust it."):
                convergence.check(fit, list(improper))
    except Warning as raised:
        raised.fit = fit  # type: ignore[attr-defined]
        raise
    return fit


def _note_frozen(job: Job, settings: Settings, result: Result, fit: Fit) -> None:
    last = [last_values(group, result.snapshot) for group in job.groups]
    convergence.note_frozen(fit, [(g.joint, g.numbers, own) for g, own in zip(job.groups, last, strict=True)])
    if hidden := frozen_unmonitored(job, settings, result, last):
        convergence.note_unmonitored(fit, hidden)


@contextlib.contextmanager
def _keeping_the_fit(step: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Warning:
        raise
    except KeyboardInterrupt:
        warn(f"{step} was interrupted. The fit has all its draws. {remedy}")
    except Exception as error:
        why = error if isinstance(error, ModelError) else f"{type(error).__name__}: {error}"
        warn(f"{step} failed. The fit has all its draws. {remedy}\n{why}")


def report(job: Job, settings: Settings, result: Result) -> None:
    """Warns of whatever makes a fit less than was asked for."""
    for notice in result.notices:
        warn(notice)
    if result.stopped == "interrupted":
        kept = "its finished data sets" if result.snapshot is None else f"{result.draws:,} draws per chain"
        resume = " model.extend(fit, draws) continues it." if result.snapshot is not None else ""
        resume = " The same call resumes from the checkpoint." if settings.checkpoint else resume
        warn(f"The run was interrupted, and the fit has {kept}.{resume}")
    if result.stopped == "cap_reached":
        text = f"The run stopped at its cap, with {result.draws:,} draws per chain, before every node had an ESS of "
        text += (
            f"{settings.until_ess:g} and an R-hat of at most {convergence.RHAT}. Raise max_draws, or extend the fit."
        )
        warn(text, ConvergenceWarning)
    if result.failures:
        labels, first = job.batch.labels if job.batch else (), next(iter(result.failures.values()))
        failed = [labels[dataset] if labels else dataset + 1 for dataset in result.failures]
        listed = ", ".join(map(str, failed[:_NAMED])) + ", ..." * (len(failed) > _NAMED)
        text = f"{len(failed):,} of {job.datasets:,} data sets failed, and their results are NaN: {listed}"
        text += f"{'' if labels else ' (counted from 1)'}. jaxgibbs.failures(fit) has every reason.\n"
        warn(f"{text}Data set {failed[0]}: {first}")
