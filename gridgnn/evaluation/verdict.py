"""What a report says in words: its verdict, its main table, and how it was made."""

from pathlib import Path

import numpy as np
import pandas as pd

from gridgnn.datasets.recipe import Recipe
from gridgnn.evaluation.compared import Run
from gridgnn.evaluation.figures import TITLES
from gridgnn.evaluation.statistics import CLEAR, FAILURES, NOISE, ONE_SEED
from gridgnn.evaluation.suites import SHIFTS
from gridgnn.evaluation.tables import RANKED_BY, ReportTables
from gridgnn.models.accuracy import QUANTITIES
from gridgnn.models.own import describe
from gridgnn.reports.page import cell, versions

_HEADINGS = TITLES | {
    "microseconds": "µs per scenario",
    "p95": "95th percentile",
    "p99": "99th percentile",
    "interval": "± 95 %",
    "alpha": "α",
    "alpha_unclipped": "α before clip",
    "alpha_clip": "Clip",
    "lambda_max": "λmax",
}
_SIGNIFICANCE = {
    CLEAR: "That difference is beyond the noise.",
    ONE_SEED: "That is beyond the scenarios' noise; one seed says nothing of training noise.",
    NOISE: "That difference could be noise.",
    FAILURES: "Failures leave that difference untested.",
}
_NAMED_MODELS = 6
_EXACT_MVA = 1e-7  # below this, a flow error may be the label's own


def headed(table: pd.DataFrame) -> pd.DataFrame:
    """With headings for people."""
    table = table.assign(quantity=table.quantity.map(TITLES)) if "quantity" in table else table
    return table.rename(columns=lambda name: _HEADINGS.get(name, name.replace("_", " ").capitalize()))


def main_table(tables: ReportTables) -> pd.DataFrame:
    models = tables.models.copy()
    for quantity in QUANTITIES if (models.seeds > 1).any() else ():
        spreads = [f" ± {cell(spread)}" if np.isfinite(spread) else "" for spread in models[f"{quantity}_interval"]]
        models[quantity] = models[quantity].map(cell) + spreads
    errors = sorted(QUANTITIES, key=lambda quantity: quantity != RANKED_BY)
    return headed(models[["model", *errors, "failures", "microseconds", "parameters", "seeds"]])


def verdict(tables: ReportTables) -> list[str]:
    ranking = _ranking(tables)
    trained = tables.trained()
    lines = [f"On {tables.measured.grid.name}, {_best(tables, ranking)}"]
    if len(trained) > 1:
        lines.append(f"Of the trained ones, {_best(tables, ranking[trained])}")
    lines += [_scope(tables), *_under_outages(tables), *_against_baselines(tables)]
    lines += _against_newton(tables) + _under_shifts(tables)
    if failing := [f"{row.failures:,} from {row.model}" for row in tables.models.itertuples() if row.failures]:
        lines.append(f"Answers that are not finite: {', '.join(failing)}.")
    return [*lines, *tables.measured.grid.notes, *tables.measured.grid.notes_on_unused]


def _ranking(tables: ReportTables) -> pd.Series:
    return tables.models.set_index("model")[RANKED_BY]


def _test_of(tables: ReportTables, better: str, worse: str) -> str:
    return tables.differences.set_index(["quantity", "model", "against"]).verdict.to_dict()[RANKED_BY, better, worse]


def _best(tables: ReportTables, ranking: pd.Series) -> str:
    if len(exact := ranking.index[ranking < _EXACT_MVA]) > 1:
        return f"these are as exact as the labels, and tie: {', '.join(exact)}."
    best, second = ranking.index[:2]
    return (
        f"the most accurate model is {best}, with a mean branch-flow error of {cell(ranking[best])} MVA. "
        f"Next is {second}, with {cell(ranking[second])} MVA. {_SIGNIFICANCE[_test_of(tables, best, second)]}"
    )


def _scope(tables: ReportTables) -> str:
    """Which scenarios the means cover."""
    dataset = tables.suites.dataset
    counted = tables.headline.sum()
    total = tables.is_test.sum()
    source = "stored test" if dataset else "newly drawn"
    rule = "without an island, a generator outage or near collapse"
    if dataset and dataset.origin:
        total = sum(map(len, dataset.splits.values()))
        source, rule = dataset.origin, "that no model here was trained or validated on"
    if counted == total:
        return f"Means are over all {total:,} {source} scenarios."
    scope = f"Means are over {counted:,} of {total:,} {source} scenarios: those {rule}."
    return scope if _has_outages(tables) else f"{scope} None of those has a branch out."


def _has_outages(tables: ReportTables) -> bool:
    return bool(tables.measured.scenarios.k[tables.headline].any())


def _under_outages(tables: ReportTables) -> list[str]:
    by_count = tables.by_group("outages")
    if by_count.shape[1] < 2 or by_count.columns[0] != "0":
        return []
    intact, most, worst = by_count["0"], by_count.columns[-1], by_count.iloc[:, -1]
    best = worst.index[worst <= max(worst.min(), _EXACT_MVA)]
    named = (tables.trained() or [tables.models.model.iloc[0]])[:_NAMED_MODELS]
    changes = "; ".join(f"{name} {cell(intact[name])} to {cell(worst[name])}" for name in named)
    return [f"Best with the most branches out: {', '.join(best)}. From none to {most}, in MVA: {changes}."]


def _against_baselines(tables: ReportTables) -> list[str]:
    ranking = _ranking(tables)
    lines = []
    baselines = {"no-outage": "ignoring the outage"} if _has_outages(tables) else {}
    for baseline, words in (baselines | {"fast-decoupled": "fast-decoupled"}).items():
        losers = [name for name in tables.trained() if ranking[name] > max(ranking[baseline], _EXACT_MVA)]
        doubted = [name + " (could be noise)" * (_test_of(tables, baseline, name) == NOISE) for name in losers]
        if losers:
            lines.append(f"Less accurate than {words}: {', '.join(doubted)}.")
    return lines


def _against_newton(tables: ReportTables) -> list[str]:
    """For each trained model, the fewest Newton steps that match it in less time."""
    models = tables.models.set_index("model")
    newton = models.loc[sorted(models.filter(regex=r"^newton-\d+$", axis=0).index, key=lambda name: (len(name), name))]
    beaten = []
    for name in tables.trained()[:_NAMED_MODELS]:
        is_as_accurate = newton[RANKED_BY] < max(models[RANKED_BY][name], _EXACT_MVA)
        is_better = is_as_accurate & (newton.microseconds < models.microseconds[name])
        beaten += [f"{is_better.idxmax()} against {name}"] if is_better.any() else []
    return [f"Newton is as accurate or more, in less time: {', '.join(beaten)}."] if beaten else []


def _under_shifts(tables: ReportTables) -> list[str]:
    errors = tables.by_group("shifts")
    suites = errors.columns.intersection(list(SHIFTS))
    if not (len(suites) and tables.trained() and "as the test set" in errors):
        return []
    usual = errors["as the test set"]
    worst = errors[suites].max(axis=1)
    changes = "; ".join(f"{n} {cell(usual[n])} to {cell(worst[n])}" for n in tables.trained()[:_NAMED_MODELS])
    return [f"From usual to shifted operating points or impedances, at equal outages, in MVA at worst: {changes}."]


def terminal_text(tables: ReportTables) -> str:
    return "\n".join([*verdict(tables), "", main_table(tables).map(cell).to_string(index=False)])


def _drawn_from(recipe: Recipe) -> str:
    low, high = recipe.load_range
    load = f"Load from {Path(recipe.load_profile).name}" if recipe.load_profile else f"Total load × {low:g} to {high:g}"
    set_points = "{:g} to {:g}".format(*recipe.setpoint_range_pu or (0, 0))
    parts = {
        f"{load}, each load and generator a further ±{100 * recipe.spread:g} %": True,
        "Q apart from P": recipe.independent_q,
        f"set-points ±{recipe.setpoint_spread_pu:g} p.u.": not recipe.setpoint_range_pu,
        f"set-points {set_points} p.u.": recipe.setpoint_range_pu,
        f"r and x ±{100 * recipe.impedance_spread:g} %": recipe.impedance_spread,
        f"{100 * recipe.merit_order:g} % by a shuffled merit order": recipe.merit_order,
        f"{100 * recipe.near_collapse:g} % near collapse": recipe.near_collapse,
        "reactive limits": recipe.enforce_q_lims,
    }
    drawn = ", ".join(part for part, applies in parts.items() if applies).removesuffix(".")
    return f"Seed {recipe.seed}. {drawn}. Labels by {recipe.solver}."


def _scenario_facts(tables: ReportTables) -> dict[str, str]:
    if tables.suites.is_imported:
        return {}
    counts = tables.rejected.groupby("suite", sort=False)[["kept", "no_solution", "slack_lost", "audited"]].sum()
    return {"Scenarios": _drawn_from(tables.suites.recipe)} | {
        f"Suite: {suite}": f"{row.kept:,} solved, {row.audited} of them audited against runpp. "
        f"Rejected: {row.no_solution:,} without a solution, {row.slack_lost:,} without a slack."
        for suite, row in counts.iterrows()
    }


def _origin(runs: list[Run]) -> str:
    model = runs[0].model
    if not (settings := model.hyperparameters):
        return f"{runs[0].source}, given as a module. What it was trained on is unknown."
    own = "" if model.own_module is None else f" around {describe(model.own_module)['name']}"
    names = ", ".join(f"{Path(run.source).name} (seed {run.seed})" for run in runs)
    origin = f"{settings['module']}{own} trained on {settings['grid'] or 'other data'}: {names}"
    return f"{origin}. Passes: {model.settings['passes']}." if model.settings.get("feedback") else origin


def facts(tables: ReportTables) -> dict[str, str]:
    grid = tables.measured.grid
    stated = {"Grid": f"{grid.name}: {len(grid.buses):,} buses, {len(grid.elements):,} branches"}
    stated |= _scenario_facts(tables)
    for name, results in tables.runs_by_model.items():
        if not tables.is_baseline(name):
            stated[f"Model: {name}"] = _origin([result.run for result in results])
    sweeps = tables.runs_by_model["fast-decoupled"][0].run.model.sweeps
    stated["Baselines"] = (
        f"dc: linear. no-outage: Newton on the intact grid. fast-decoupled: {sweeps} sweeps from the base case. "
        "newton-N: N steps from the flat start, on one core of the CPU."
    )
    return stated | {"Timed on": tables.measured.device, "Versions": versions()}
