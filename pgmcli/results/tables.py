"""Writes the CSV files, spec.yaml and posterior.nc of a results directory."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pgmcli.infer.posterior import Outliers
from pgmcli.infer.summary import COLUMNS, Summary
from pgmcli.results.csv_writer import BATCH_ROWS, CsvColumn, deduplicate_names, write_csv
from pgmcli.results.directory import SPEC_YAML
from pgmcli.results.record import RunRecord, encode_stored_values
from pgmcli.results.run_json import get_chain_shape
from pgmcli.target.draws import NodeDraws

FILE_NAMES = ("chains.csv", "summary.csv", "marginals.csv", "outliers.csv", SPEC_YAML, "posterior.nc")


def write_tables(record: RunRecord, summaries: Sequence[Summary], directory: Path) -> None:
    from pgmcli.results.netcdf import write_netcdf

    posterior = record.posterior
    _write_chains(record, directory / "chains.csv")
    write_csv(directory / "summary.csv", ["name", *COLUMNS], _iter_summary_blocks(summaries))
    variables = (*posterior.primary, *posterior.secondary)
    if discrete_latents := [v for v in variables if v.is_latent and v.states is not None]:
        header = ["name", "state", "probability"]
        write_csv(directory / "marginals.csv", header, iter_marginal_blocks(discrete_latents))
    if posterior.outliers is not None:
        write_outliers(posterior.outliers, directory / "outliers.csv")
    (directory / SPEC_YAML).write_bytes(record.identity.spec.encode())
    write_netcdf(record, directory / "posterior.nc")


def _write_chains(record: RunRecord, path: Path) -> None:
    chain_count, draw_count = get_chain_shape(record)
    header = ["chain", "draw"]
    columns: list[CsvColumn] = [indices.ravel() for indices in np.indices((chain_count, draw_count))]
    for variable in record.posterior.primary:
        header += variable.list_element_names()
        columns += list(encode_stored_values(variable).reshape(chain_count * draw_count, variable.size).T)
    write_csv(path, _deduplicate_header(header), [columns])


def _iter_summary_blocks(summaries: Sequence[Summary]) -> Iterator[list[CsvColumn]]:
    """Yield the CSV blocks of `summaries`, merging small nodes because each block has a fixed cost."""
    entries = zip(summaries, _iter_new_elements([summary.variable for summary in summaries]), strict=True)
    for is_small, adjacent_entries in groupby(entries, lambda entry: entry[0].variable.size < BATCH_ROWS):
        for block in [list(adjacent_entries)] if is_small else ([entry] for entry in adjacent_entries):
            names = [name for summary, rows in block for name in _select_names(summary.variable, rows)]
            columns = ([getattr(summary, column)[rows] for summary, rows in block] for column in COLUMNS)
            yield [names, *map(np.concatenate, columns)]


def iter_marginal_blocks(variables: Sequence[NodeDraws]) -> Iterator[list[CsvColumn]]:
    for variable, row_indices in zip(variables, _iter_new_elements(variables), strict=True):
        names, states = _select_names(variable, row_indices), list(variable.states or ())
        probabilities = variable.state_probabilities[row_indices].ravel()
        yield [[name for name in names for _ in states], states * len(names), probabilities]


def _iter_new_elements(variables: Sequence[NodeDraws]) -> Iterator[slice | NDArray[np.intp]]:
    """Yield the elements of each of `variables` that no earlier variable of the same node contains."""
    indices_by_node: dict[str, list[NDArray[np.intp]]] = {}
    for variable in variables:
        indices = np.arange(variable.size) if variable.flat_indices is None else variable.flat_indices
        previous = indices_by_node.setdefault(variable.name, [])
        yield np.flatnonzero(~np.isin(indices, np.concatenate(previous))) if previous else slice(None)
        previous.append(indices)


def _select_names(variable: NodeDraws, rows: slice | NDArray[np.intp]) -> list[str]:
    names = variable.list_element_names()
    return names[rows] if isinstance(rows, slice) else [names[row] for row in rows.tolist()]


def write_outliers(outliers: Outliers, path: Path) -> None:
    columns = [outliers.labels, outliers.score, outliers.flags, *outliers.columns.values()]
    write_csv(path, _deduplicate_header(["label", "score", "outlier", *outliers.columns]), [columns])


def _deduplicate_header(header: Sequence[str]) -> list[str]:
    """Add a suffix to repeated names, so that a user's `score` or `draw` cannot shadow pgm's column."""
    return deduplicate_names(header, lambda count: f".{count - 1}")
