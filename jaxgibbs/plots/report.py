"""One HTML file with a model, its graph and plan, and a fit's summary, diagnostics, plots and predictive checks."""

from __future__ import annotations

import base64
from collections.abc import Callable, Iterator
from html import escape
from typing import TYPE_CHECKING

import numpy as np

from jaxgibbs.errors import ModelError
from jaxgibbs.io.atomic import check_writable, write_text
from jaxgibbs.io.text import FilePath
from jaxgibbs.plots import checks, figures
from jaxgibbs.plots.diagram import model_graph
from jaxgibbs.plots.panels import Picture
from jaxgibbs.plots.selection import Selection, select, single
from jaxgibbs.predict.comparison import HIGH_PARETO_K
from jaxgibbs.predict.points import trick_note
from jaxgibbs.results import convergence, tables
from jaxgibbs.results.fit import Fit, make_fit
from jaxgibbs.results.summary import summary

if TYPE_CHECKING:
    import pandas as pd

    from jaxgibbs.compiled.model import Compiled

MOST_ROWS = 500
_OPEN_ROWS = 60  # a longer table scrolls in its own box
_TRACES, _ARRAYS, _DPI = 8, 4, 130

# The policy is a second guard behind the escaping: nothing in the page may run, or load from elsewhere.
_PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
body {{ font: 16px/1.5 system-ui, sans-serif; color: #26323f; background: #fff; max-width: 60rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: anywhere }}
h1 {{ margin-bottom: 0 }}
h2 {{ margin-top: 2.2rem; border-bottom: 1px solid #d9dee3 }}
nav a {{ margin-right: 1rem; color: #0072b2; white-space: nowrap }}
pre {{ background: #f5f7f8; padding: 1rem; font-size: 13px; white-space: pre-wrap }}
table {{ border-collapse: collapse; width: 100%; font-size: 14px; font-variant-numeric: tabular-nums }}
th, td {{ padding: .15rem .6rem; text-align: right; white-space: nowrap }}
th:first-child {{ text-align: left }}
thead th {{ position: sticky; top: 0; background: #e9edf0 }}
tbody th {{ font-weight: 500 }}
tbody tr:nth-child(even) {{ background: #f5f7f8 }}
td.poor {{ background: #ffe2c7; font-weight: 700 }}
img {{ display: block; max-width: 100%; height: auto; margin: 1rem 0 }}
.wide {{ overflow: auto }}
.long {{ overflow: auto; max-height: 34rem }}
.good, .bad {{ padding: .1rem 1rem; border-left: 4px solid #009e73; background: #eefaf5 }}
.bad {{ border-color: #d55e00; background: #fff4ea }}
.note {{ color: #5a6672; font-size: 14px }}
@media print {{ .long {{ max-height: none }} svg {{ max-width: 100%; height: auto }} nav {{ display: none }} }}
</style>
</head>
<body>
<h1>{title}</h1>
<p class="note">{settings}</p>
<nav>{links}</nav>
{sections}
</body>
</html>
"""


def write_report(compiled: Compiled, fit: Fit, plan: str, path: FilePath) -> None:
    """The file needs no other file, no network and no scripts. `plan` describes the updates that drew the fit."""
    check_writable(path)
    source = compiled.program.source
    names = [draws.name for draws in sorted(single(fit), key=lambda draws: draws.values.shape[3])]
    rows = select(fit, names, MOST_ROWS, constants=True, broken=True)
    if fit.attrs.get("model", source.text) != source.text:
        raise ModelError("the fit comes from another model", remedy="Call report() on the model that was sampled.")
    table = _summary(rows)
    sections = {
        "Diagnostics": _diagnostics(fit, table),
        "Summary": _table(table, rows.notes),
        "Plots": "\n".join(_plots(compiled, fit, names, table)) or "<p>No monitored node varies.</p>",
        "Checks": _or_left_out(lambda: _predictive_checks(compiled, fit)),
        "LOO": _or_left_out(lambda: _leave_one_out(compiled, fit)),
        "Model": f"<pre>{escape(source.text)}</pre>",
        "Graph": _or_left_out(lambda: f'<div class="wide">{model_graph(compiled).svg}</div>'),
        "Plan": f"<p>The updates of one sweep, in order.</p><pre>{escape(plan)}</pre>",
    }
    page = _PAGE.format(
        title=escape(f"Posterior of {source.name or 'the model'}"),
        settings=escape(_settings(fit)),
        links=" ".join(f'<a href="#{name.lower()}">{name}</a>' for name in sections),
        sections="\n".join(f'<h2 id="{name.lower()}">{name}</h2>\n{body}' for name, body in sections.items()),
    )
    write_text(path, page)


def _settings(fit: Fit) -> str:
    words = {"warmup": "warm-up", "thin": "thinning", "seed": "seed", "precision": "precision"}
    words |= {"inference_library_version": "jaxgibbs", "jax_version": "JAX"}
    parts = [f"{word} {fit.attrs[key]}" for key, word in words.items() if key in fit.attrs]
    for draws in single(fit)[:1]:
        chains, length = draws.values.shape[:2]
        parts.insert(0, f"{chains:,} chain{'s' * (chains > 1)} of {length:,} draw{'s' * (length > 1)}")
    return ", ".join(parts)


def _summary(rows: Selection) -> pd.DataFrame:
    """Of the selected nodes alone, since a large array would take minutes."""
    values = np.stack(list(rows.nodes.values()), axis=2) if rows.nodes else np.empty((1, 1, 0))
    table = summary(make_fit({"posterior/nodes": values}, {}))
    return table.set_axis(list(rows.nodes)).rename_axis("node")


def _diagnostics(fit: Fit, table: pd.DataFrame) -> str:
    if found := convergence.problems(fit):
        items = "".join(f"<li>{escape(problem)}</li>" for problem in found)
        verdict = f'<div class="bad"><p><b>The draws may not represent the posterior.</b></p><ul>{items}</ul></div>'
    else:
        verdict = '<div class="good"><p><b>The checks found no sign of trouble in the monitored nodes.</b></p></div>'
    facts = []
    if len(rhat := table["r_hat"].dropna()):
        facts.append(
            "R-hat compares the chains with each other, and is near 1 when they agree. "
            f"The largest in the table is {rhat.max():.3f}, for {rhat.idxmax()}."
        )
    if len(ess := _ess(table)):
        facts.append(
            "The effective sample size (ESS) is the number of independent draws that would be as precise; "
            f"{convergence.ESS} is enough for most purposes. The smallest is {ess.iloc[0]:,.0f}, for {ess.index[0]}."
        )
    return verdict + "".join(f"<p>{escape(fact)}</p>" for fact in facts)


def _ess(table: pd.DataFrame) -> pd.Series:
    """The smallest first."""
    return table[["ess_bulk", "ess_tail"]].min(axis=1).dropna().sort_values(kind="stable")


def _table(table: pd.DataFrame, notes: list[str]) -> str:
    heading, *rows = tables.cells(table)
    limit = convergence.RHAT if (table["sd"] > 0).sum() <= convergence.MANY_NODES else convergence.RHAT_AMONG_MANY
    poor = table.isna() & False
    poor["r_hat"] = table["r_hat"] > limit
    poor[["ess_bulk", "ess_tail"]] = table[["ess_bulk", "ess_tail"]] < convergence.ESS
    lines = ["<thead><tr>" + "".join(f"<th>{escape(name)}</th>" for name in heading) + "</tr></thead><tbody>"]
    for (name, *numbers), flags in zip(rows, poor.to_numpy(), strict=True):
        opening = ['<td class="poor">' if flag else "<td>" for flag in flags]
        lines.append(f"<tr><th>{escape(name)}</th>{''.join(map('{}{}</td>'.format, opening, numbers))}</tr>")
    key = "A node lies between its 2.5% and 97.5% points with probability 0.95. mcse is the mean's Monte Carlo error."
    scrolls = len(rows) > _OPEN_ROWS
    note = " ".join([key, *notes, *["Scroll the table for more rows."] * scrolls])
    body, kind = "\n".join(lines), "long" if scrolls else "wide"
    return f'<div class="{kind}"><table>{body}</tbody></table></div><p class="note">{escape(note)}</p>'


def _plots(compiled: Compiled, fit: Fit, monitored: list[str], table: pd.DataFrame) -> Iterator[str]:
    varying = {name: len(select(fit, name, MOST_ROWS).nodes) for name in monitored}
    names = [name for name, count in varying.items() if count]
    if not names:
        return
    sampled = {latent.name for latent in compiled.joint.latents}
    unknowns = [name for name in names if name in sampled] or names
    slowest = _ess(table).index[:2]
    traced = list(dict.fromkeys([*select(fit, unknowns, _TRACES).nodes, *slowest]))
    yield "<h3>Densities</h3>" + _image(figures.density(fit, names, most=12), "The posterior density of each node")
    yield (
        "<h3>Traces</h3><p>Chains that have converged overlap, and look like noise without a trend. "
        f"These are up to {_TRACES} unknowns, and the nodes with the smallest ESS.</p>"
    ) + _image(figures.trace(fit, traced), "The draws of each chain in order")
    if sum(varying[name] for name in unknowns) > 1:
        yield "<h3>Correlations</h3>" + _image(
            figures.pair(fit, unknowns), "Pairs of unknowns, with their correlations"
        )
    # Variables differ in scale, so each array gets a plot of its own.
    arrays = [name for name in names if varying[name] > 1]
    for draws in single(fit, arrays[:_ARRAYS]):
        if len(draws.shape) == 1 and ((draws.values == 0) | (draws.values == 1) | np.isnan(draws.values)).all():
            title, figure = f"Probability that {draws.name} is 1", figures.means(fit, draws.name)
        else:
            title, figure = f"Intervals of {draws.name}", figures.forest(fit, draws.name, most=40)
        yield f"<h3>{escape(title)}</h3>{_image(figure, title)}"
    if rest := arrays[_ARRAYS:]:
        yield f'<p class="note">Further arrays have no plot of their own: {escape(", ".join(rest))}.</p>'


def _image(figure: Picture, description: str) -> str:
    content = base64.b64encode(figure.png(_DPI)).decode()
    width = round(96 * figure.get_figwidth())
    return f'<img alt="{escape(description)}" width="{width}" src="data:image/png;base64,{content}">'


def _or_left_out(section: Callable[[], str]) -> str:
    try:
        return section()
    except ModelError as fault:
        return f"<p>Left out: {escape(fault.problem)}.</p>"


def _predictive_checks(compiled: Compiled, fit: Fit) -> str:
    found = checks.replicates(compiled, fit)
    lines = ["<thead><tr><th>statistic</th><th>data</th><th>2.5%</th><th>97.5%</th><th>p</th></tr></thead><tbody>"]
    for own in found:
        for name, (observed, lower, upper, p) in own.statistics().items():
            numbers = "".join(f"<td>{x:.4g}</td>" for x in (observed, lower, upper))
            cell = '<td class="poor">' if min(p, 1 - p) < checks.EXTREME else "<td>"
            lines.append(f"<tr><th>{escape(f'{name} of {own.name}')}</th>{numbers}{cell}{p:.3f}</td></tr>")
    title = "Each response's distribution in the data, and in replicates from the model"
    note = (
        f"The interval is of {len(found[0].draws):,} replicates, and p is the share of them above the data, with ties "
    )
    note += "as halves. Near 0 or 1, the model does not reproduce that feature."
    return (
        "<p>Posterior predictive checks: if the model fits, the data look like its replicates.</p>"
        f'{_image(checks.figure(found), title)}<div class="wide"><table>{"".join(lines)}</tbody></table></div>'
        f'<p class="note">{note}</p>'
    )


def _leave_one_out(compiled: Compiled, fit: Fit) -> str:
    points, at, loo = checks.leave_one_out(compiled, fit)
    scale = points.size / at.size
    spread = loo.pointwise.std(ddof=1)
    text = (
        f"Leave-one-out cross-validation gives an expected log predictive density of {scale * loo.pointwise.sum():,.1f}"
    )
    text += f" (standard error {spread * np.sqrt(points.size):,.1f}) for {points.size:,} points, with "
    text += f"{scale * loo.parameters:,.1f} effective parameters. Higher is better, among models of the same data."
    if scale > 1:
        error = spread * points.size * np.sqrt(1 / at.size - 1 / points.size)
        text += f" It is estimated from {at.size:,} of the points, which adds an error of {error:,.1f}."
    kind, verdict = "good", f"No Pareto k is above {HIGH_PARETO_K}, so the estimate is reliable."
    if (high := np.flatnonzero(loo.pareto_k > HIGH_PARETO_K)).size:
        worst = high[np.argsort(-loo.pareto_k[high])[:5]]
        named = ", ".join(f"{points.heads.label(at[k])} ({loo.pareto_k[k]:.2f})" for k in worst)
        kind, verdict = "bad", f"Pareto k is above {HIGH_PARETO_K} for {high.size:,} of {at.size:,} points: {named}. "
        verdict += "They sway the fit, so the estimate is unreliable. model.kfold() refits without them."
    note = f'<p class="note">{escape(trick_note(points.tricks))}</p>' * bool(points.tricks)
    return f'<p>{text}</p><div class="{kind}"><p>{escape(verdict)}</p></div>{note}'
