"""Every number of a report, as tidy tables."""

from collections.abc import Iterator
from itertools import combinations, pairwise
from typing import Any

import numpy as np
import pandas as pd
from numpy import ndarray as Array

from gridgnn.evaluation.measuring import Measured, Measurements, errors_frame
from gridgnn.evaluation.statistics import compare, summarise
from gridgnn.evaluation.suites import SHIFTS, Suites
from gridgnn.models.accuracy import QUANTITIES

RANKED_BY = "flow_error_mva"  # it joins magnitude and angle, and is what overloads depend on
WORST_KEPT = 10
NAMES = ("models", "breakdowns", "differences", "detection", "layers", "buses", "worst_outages", "rejected")


class ReportTables:
    """*Connected* scenarios are those of the test set without islands, generator outages or a near collapse.

    Another tool's scenarios are all in the headline, as its own figures have them.
    """

    def __init__(self, measured: Measured, suites: Suites) -> None:
        self.measured, self.suites, scenarios = measured, suites, measured.scenarios
        self.runs_by_model: dict[str, list[Measurements]] = {}
        for result in sorted(measured.runs, key=lambda result: result.run.seed or 0):
            self.runs_by_model.setdefault(result.run.model_name, []).append(result)
        self.runs_by_model = {
            name: self.runs_by_model[name] for name in dict.fromkeys(r.run.model_name for r in measured.runs)
        }
        # By model: [quantities, seeds, scenarios].
        self.errors = {
            name: np.stack([np.concatenate(result.errors, axis=1) for result in results], axis=1)
            for name, results in self.runs_by_model.items()
        }
        self.is_test = (scenarios.suite == "test").to_numpy()
        self.connected = (
            self.is_test & ~scenarios[["islanded", "generator_out", "bus_out", "near_collapse"]].any(axis=1).to_numpy()
        )
        self.headline = self.connected if self.connected.any() and not suites.is_imported else self.is_test
        self.breakdowns = self._breakdowns()
        self.settings = self._settings()
        self.models = self._models()
        self.differences = self._differences()
        self.detection = self._detection()
        self.layers = self._layers()
        self.buses = self._buses()
        self.worst_outages = self._worst_outages()
        self.rejected = measured.counts

    def is_baseline(self, name: str) -> bool:
        return self.runs_by_model[name][0].run.is_baseline

    def trained(self) -> list[str]:
        """Best first."""
        return [name for name in self.models.model if not self.is_baseline(name)]

    def by_group(self, breakdown: str, quantity: str = RANKED_BY, value: str = "mean") -> pd.DataFrame:
        """Models by the groups of one breakdown."""
        rows = self.breakdowns[(self.breakdowns.breakdown == breakdown) & (self.breakdowns.quantity == quantity)]
        table = rows.drop_duplicates(["model", "group"]).pivot(index="model", columns="group", values=value)
        return table.reindex(index=self.models.model, columns=rows.group.unique())

    def named(self) -> dict[str, pd.DataFrame]:
        return {name: getattr(self, name) for name in NAMES}

    def per_scenario(self) -> Iterator[pd.DataFrame]:
        scenarios = self.measured.scenarios.rename_axis("scenario").reset_index()
        for result in self.measured.runs:
            yield scenarios.assign(model=result.run.model_name, run=result.run.source).join(errors_frame(result))

    def _groups(self) -> Iterator[tuple[str, str, Array]]:
        scenarios, counts = self.measured.scenarios, self.measured.counts
        k, level, held_out, islanded, generator_out = (
            scenarios[name].to_numpy() for name in ("k", "load_level", "held_out", "islanded", "generator_out")
        )
        bus_out = scenarios.bus_out.to_numpy()
        yield "overall", "all", self.headline
        for count in range(k.max() + 1):
            yield "outages", str(count), self.connected & (k == count)
        yield "outage sets", "pairs open to training", self.connected & (k == 2) & ~held_out
        yield "outage sets", "held-out pairs", self.connected & held_out
        yield "outage sets", "three or more", self.connected & (k > 2)
        is_near_collapse = scenarios.near_collapse.to_numpy()
        most = k[~self.is_test].max(initial=0)
        yield "events", "islanding", self.is_test & islanded & ~bus_out & ~is_near_collapse
        yield "events", "generator outage", generator_out & ~islanded & ~bus_out & ~is_near_collapse
        yield "events", "bus outage", bus_out & ~is_near_collapse
        yield "events", "near collapse", is_near_collapse
        if self.is_test.all():
            return
        yield "shifts", "as the test set", self.connected & (k <= most)
        for suite in SHIFTS:
            yield "shifts", suite, (scenarios.suite == suite).to_numpy() & ~islanded
        rising = counts[counts.suite == "load"]
        usual = np.linspace(level[self.headline].min(), np.nextafter(level[self.headline].max(), np.inf), 3)
        for low, high in pairwise(usual):
            yield "load", f"{(low + high) / 2:.2f}", self.connected & (k <= most) & (low <= level) & (level < high)
        for step in rising.itertuples():
            within = (scenarios.suite == "load").to_numpy() & (step.load_from <= level) & (level < step.load_to)
            yield "load", f"{(step.load_from + step.load_to) / 2:.2f}", within & ~islanded

    def _breakdowns(self) -> pd.DataFrame:
        table = pd.DataFrame(
            {"breakdown": breakdown, "group": group, "model": name, "quantity": quantity} | summarise(errors[:, chosen])
            for breakdown, group, chosen in self._groups()
            if chosen.any()
            for name, by_quantity in self.errors.items()
            for quantity, errors in zip(QUANTITIES, by_quantity, strict=True)
        )
        intact = table[(table.breakdown == "outages") & (table.group == "0")].set_index(["model", "quantity"])["mean"]
        reference = intact.reindex(pd.MultiIndex.from_frame(table[["model", "quantity"]])).to_numpy()
        return table.assign(times_intact=table["mean"] / np.where(reference > 0, reference, np.nan))

    def _models(self) -> pd.DataFrame:
        overall = self.breakdowns[self.breakdowns.breakdown == "overall"].set_index(["model", "quantity"])
        rows = [
            {"model": name, "seeds": 0 if self.is_baseline(name) else len(results)}
            | {"parameters": results[0].run.model.parameter_count()}
            | {quantity: overall["mean"][name, quantity] for quantity in QUANTITIES}
            | {f"{quantity}_interval": overall["interval"][name, quantity] for quantity in QUANTITIES}
            | {"failures": int(np.isinf(self.errors[name][0][:, self.is_test]).sum())}
            | {"microseconds": 1e6 * np.mean([result.seconds for result in results]) / self.is_test.sum()}
            for name, results in self.runs_by_model.items()
        ]
        table = pd.DataFrame(rows).join(self.settings, on="model", rsuffix="_setting")
        return table.sort_values(RANKED_BY, kind="stable", ignore_index=True)

    def _settings(self) -> pd.DataFrame:
        """By model, those in which the trained ones differ. What a row's own runs differ in is left out."""
        rows = {}
        for name, results in self.runs_by_model.items():
            first, *others = (result.run.model.hyperparameters for result in results)
            if first:
                rows[name] = {key: own for key, own in first.items() if all(own == other.get(key) for other in others)}
        columns = {key: [row.get(key) for row in rows.values()] for row in rows.values() for key in row}
        unlike = {key: _as_column(own) for key, own in columns.items() if any(value != own[0] for value in own)}
        return pd.DataFrame(unlike, index=list(rows), dtype=object)

    def _differences(self) -> pd.DataFrame:
        rows = []
        for first, second in combinations(self.models.model, 2):
            seeds = [[result.run.seed for result in self.runs_by_model[name]] for name in (first, second)]
            has_untested_seed = any(len(own) == 1 and own[0] is not None for own in seeds)
            for quantity, a, b in zip(QUANTITIES, self.errors[first], self.errors[second], strict=True):
                found = compare(a[:, self.headline], b[:, self.headline], seeds[0] == seeds[1], has_untested_seed)
                rows.append({"model": first, "against": second, "quantity": quantity} | found)
        return pd.DataFrame(rows)

    def _detection(self) -> pd.DataFrame:
        outcomes = ["found", "missed", "invented"]
        rows = [
            [name, limit, *(sum(result.detections[limit, outcome] for result in results) for outcome in outcomes)]
            for name, results in self.runs_by_model.items()
            for limit in dict.fromkeys(limit for limit, _ in results[0].detections)
        ]
        table = pd.DataFrame(rows, columns=["model", "violation", *outcomes]).astype(dict.fromkeys(outcomes, int))
        return table.assign(
            recall=table.found / (table.found + table.missed), precision=table.found / (table.found + table.invented)
        )

    def _layers(self) -> pd.DataFrame:
        rows = [
            {"model": result.run.model_name, "layer": depth} | row
            for result in self.measured.runs
            for depth, row in enumerate(result.layers, start=1)
        ]
        return (
            pd.DataFrame(rows).groupby(["model", "layer"], sort=False).mean().reset_index()
            if rows
            else pd.DataFrame(columns=["model", "layer"])
        )

    def node_errors(self, name: str) -> Array:
        """[magnitude or angle, nodes] mean errors over the test set; NaN where the value is always given."""
        sums = np.mean([result.node_error_sums for result in self.runs_by_model[name]], axis=0)
        counts = self.measured.node_counts
        return np.where(np.isnan(sums), np.inf, sums) / np.where(counts > 0, counts, np.nan)

    def _buses(self) -> pd.DataFrame:
        buses = self.measured.grid.buses.rows(self.measured.grid.buses.node >= 0)
        parts = [
            pd.DataFrame(
                {"model": name, "bus": buses.labels}
                | dict(zip(QUANTITIES, self.node_errors(name)[:, buses.node], strict=False))
            )
            for name in self.runs_by_model
        ]
        return pd.concat([part.sort_values("va_error_degree", ascending=False) for part in parts], ignore_index=True)

    def _worst_outages(self) -> pd.DataFrame:
        scenarios = self.measured.scenarios.loc[self.is_test, ["outages", "islanded", "load_level"]]
        parts = [
            scenarios.assign(model=name, **dict(zip(QUANTITIES, errors[..., self.is_test].mean(axis=1), strict=True)))
            .sort_values(RANKED_BY, ascending=False)
            .drop_duplicates("outages")
            .head(WORST_KEPT)
            for name, errors in self.errors.items()
        ]
        return pd.concat(parts, ignore_index=True)


def _as_column(values: list[Any]) -> list[Any]:
    """Numbers, or else text throughout."""
    are_numbers = all(type(value) in (int, float) for value in values if value is not None)
    return [value if value is None or are_numbers else str(value) for value in values]
