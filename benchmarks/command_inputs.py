"""Write the seeded input files of commands.py to the working directory.

Usage: python benchmarks/command_inputs.py NAME...

Each NAME has the form KIND-SIZE.EXTENSION, for example rows-1000.csv.
"""

import json
import sys
from pathlib import Path

import numpy as np


def write_csv(path: Path, **columns: np.ndarray) -> None:
    formats = ["%d" if column.dtype.kind == "i" else "%.4f" for column in columns.values()]
    np.savetxt(
        path, np.column_stack([*columns.values()]), formats, ",", header=",".join(columns), comments=""
    )


def write_outlier_table(path: Path, row_count: int, rng: np.random.Generator) -> None:
    """Write a table of `row_count` rows for specs/outliers.yaml."""
    x, y_err = rng.uniform(0, 100, row_count), rng.uniform(2, 5, row_count)
    write_csv(
        path, x=x, y=rng.normal(30 + 0.5 * x, np.where(rng.random(row_count) < 0.1, 30, y_err)), y_err=y_err
    )


def write_latent_values(path: Path, row_count: int, rng: np.random.Generator) -> None:
    """Write a value for each latent node of specs/outliers.yaml to `path`, as JSON."""
    outlier_flags = (rng.random(row_count) < 0.1).astype(int).tolist()
    path.write_text(
        json.dumps({"intercept": 30, "slope": 0.5, "fraction": 0.1, "width": 30, "bad": outlier_flags})
    )


def write_latent_x_table(path: Path, row_count: int, rng: np.random.Generator) -> None:
    """Write a table of `row_count` rows for specs/errors-in-x-and-y.yaml."""
    true_x, x_err, y_err = (
        rng.normal(1, 2, row_count),
        rng.uniform(0.2, 1, row_count),
        rng.uniform(0.2, 1, row_count),
    )
    y = rng.normal(rng.normal(1 + 2 * true_x, 0.5), y_err)
    write_csv(path, x=rng.normal(true_x, x_err), y=y, x_err=x_err, y_err=y_err)


def write_group_table(path: Path, group_count: int, rng: np.random.Generator) -> None:
    """Write `group_count` groups of five rows for specs/groups-partial-pooling.yaml."""
    group_indices = np.arange(group_count).repeat(5)
    write_csv(path, group=group_indices, y=rng.normal(rng.normal(10, 2, group_count)[group_indices], 3))


def write_hierarchical_spec(path: Path, node_count: int, rng: np.random.Generator) -> None:
    """Write a hierarchical spec of `node_count` scalar nodes, half of them observed."""
    lines = ["nodes:", "  centre: normal(0, 10)", "  spread: halfnormal(5)"]
    for index in range(node_count // 2 - 1):
        observed_node = f"{{dist: 'normal(a{index}, 1)', observed: {rng.normal(1, 2):.3f}}}"
        lines += [f"  a{index}: normal(centre, spread)", f"  y{index}: {observed_node}"]
    path.write_text("\n".join(lines))


def write_network_spec(path: Path, node_count: int, rng: np.random.Generator) -> None:
    """Write the spec of a random tree of `node_count` Bernoulli nodes."""
    lines = ["nodes:", "  n0: bernoulli(0.5)"]
    for index in range(1, node_count):
        p_if_true, p_if_false = rng.uniform(0.05, 0.95, 2)
        lines.append(
            f"  n{index}: bernoulli(where(n{rng.integers(index)}, {p_if_true:.2f}, {p_if_false:.2f}))"
        )
    path.write_text("\n".join(lines))


if __name__ == "__main__":
    writers = {
        "rows": write_outlier_table,
        "point": write_latent_values,
        "latent": write_latent_x_table,
        "groups": write_group_table,
        "nodes": write_hierarchical_spec,
        "network": write_network_spec,
    }
    for input_path in map(Path, sys.argv[1:]):
        kind, size_text = input_path.stem.split("-")
        writers[kind](input_path, int(size_text), np.random.default_rng(int(size_text)))
