"""Define each benchmark problem's directory, compared nodes and data for the baseline samplers."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Problem:
    directory: str
    table_file: str
    primary_nodes: tuple[str, ...]  # all of their elements are compared
    draw_count: int  # per chain of a baseline sampler
    prepare_data: Callable[[pd.DataFrame], dict] = lambda table: _extract_columns(table)

    def load_data(self, cases_directory: Path) -> dict:
        return self.prepare_data(pd.read_csv(cases_directory / self.directory / self.table_file))


def _extract_columns(table: pd.DataFrame) -> dict:
    return {"N": len(table), **{name: table[name].to_numpy() for name in table}}


def _prepare_diamonds(table: pd.DataFrame) -> dict:
    """Apply the QR reparameterisation for collinear predictors. The prior remains on `b`."""
    design, scale = table.filter(regex="^x_").to_numpy(), np.sqrt(len(table) - 1)
    q, r = np.linalg.qr(design - design.mean(axis=0))
    return _extract_columns(table[["log_price"]]) | {
        "K": len(r),
        "Q": q * scale,
        "R_inverse": np.linalg.inv(r / scale),
    }


def _prepare_rats(table: pd.DataFrame) -> dict:
    return _extract_columns(table) | {"R": int(table["rat"].max())}


def _prepare_eyes(table: pd.DataFrame) -> dict:
    return _extract_columns(table.fillna({"kind": 0}).astype({"kind": int}))


def _prepare_hogg(table: pd.DataFrame) -> dict:
    return _extract_columns(table.query("id >= 5").drop(columns="id").astype(float))


PROBLEMS = {
    Path(problem.directory).name: problem
    for problem in (
        Problem("posteriordb/gp-poisson", "points.csv", ("rho", "alpha", "f"), 4_000),
        Problem("posteriordb/hmm", "steps.csv", ("transition", "mu"), 10_000),
        Problem("posteriordb/garch11", "series.csv", ("mu", "alpha0", "alpha1", "beta1"), 10_000),
        Problem(
            "posteriordb/diamonds", "diamonds.csv", ("intercept", "b", "sigma"), 4_000, _prepare_diamonds
        ),
        Problem(
            "published/bugs-seeds",
            "dishes.csv",
            ("alpha0", "alpha1", "alpha2", "alpha12", "sigma"),
            15_000,
        ),
        Problem(
            "published/bugs-rats",
            "weights.csv",
            ("birth_weight", "mean_size", "mean_growth", "sigma"),
            10_000,
            _prepare_rats,
        ),
        Problem("published/hogg-covariances", "table1.csv", ("intercept", "slope"), 25_000, _prepare_hogg),
        Problem(
            "published/bugs-eyes",
            "cells.csv",
            ("share", "lambda1", "lambda2", "sigma"),
            15_000,
            _prepare_eyes,
        ),
    )
}
