"""Write the example data sets to this script's directory. Each is seeded independently, by its file stem."""

import csv
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator

Columns = dict[str, Any]


def generate_line(rng: Generator) -> Columns:
    x, y_err = np.sort(rng.uniform(0, 10, 25)), rng.uniform(0.3, 0.9, 25)
    return {"x": x, "y": rng.normal(1 + 0.5 * x, y_err), "y_err": y_err}


def generate_outliers(rng: Generator) -> Columns:
    x, y_err = np.sort(rng.uniform(0, 100, 30)), rng.uniform(2, 5, 30)
    y = rng.normal(30 + 0.5 * x, y_err)
    y[[3, 11, 19, 26]] += [38, -27, 31, -45]
    return {"x": x, "y": y, "y_err": y_err}


def generate_nights(rng: Generator) -> Columns:
    """Generate six groups of points on one line, with outlier probabilities from 0.02 to 0.45."""
    night_indices = np.arange(6).repeat(20)
    x, y_err = rng.uniform(0, 100, 120), rng.uniform(2, 4, 120)
    outlier_mask = rng.random(120) < np.array([0.02, 0.05, 0.05, 0.1, 0.3, 0.45])[night_indices]
    y = rng.normal(30 + 0.5 * x, np.where(outlier_mask, np.hypot(y_err, 30), y_err))
    return {
        "night": np.array(["mon", "tue", "wed", "thu", "fri", "sat"])[night_indices],
        "x": x,
        "y": y,
        "y_err": y_err,
    }


def generate_two_lines(rng: Generator) -> Columns:
    x, y_err, steep_mask = np.sort(rng.uniform(0, 10, 70)), rng.uniform(0.3, 0.6, 70), rng.random(70) < 0.4
    return {"x": x, "y": rng.normal(np.where(steep_mask, -1 + 1.4 * x, 2 + 0.3 * x), y_err), "y_err": y_err}


def _draw_temperatures(rng: Generator, row_count: int) -> tuple[Any, Any]:
    y_err = rng.uniform(0.5, 2, row_count)
    return rng.normal(rng.normal(2, 3, row_count), y_err), y_err


def generate_rooms(rng: Generator) -> Columns:
    y, y_err = _draw_temperatures(rng, 150)
    return {"y": y, "y_err": y_err}


def generate_selected_rooms(rng: Generator) -> Columns:
    """Generate temperatures, and keep only the rows with `y > 0`."""
    y, y_err = _draw_temperatures(rng, 400)
    return {"y": y[y > 0], "y_err": y_err[y > 0]}


def generate_errors_in_x_and_y(rng: Generator) -> Columns:
    x_true, x_err, y_err = rng.normal(5, 2, 120), rng.uniform(0.4, 1.2, 120), rng.uniform(0.3, 1, 120)
    y = rng.normal(rng.normal(1 + 2 * x_true, 0.8), y_err)
    return {"x": rng.normal(x_true, x_err), "x_err": x_err, "y": y, "y_err": y_err}


def generate_light_curve(rng: Generator) -> Columns:
    t = np.sort(rng.uniform(0, 20, 80))
    signal = np.sin(t) + 0.6 * np.sin(0.4 * t + 1)
    return {"t": t, "flux": rng.normal(signal, 0.25)}


def generate_groups(rng: Generator) -> Columns:
    group = np.arange(8).repeat([2, 3, 3, 5, 8, 12, 20, 30])
    return {"group": np.array(list("ABCDEFGH"))[group], "y": rng.normal(rng.normal(10, 1.5, 8)[group], 3)}


def generate_galaxies(rng: Generator) -> Columns:
    """Generate a two-component mixture in `x`, correlated errors, and `y` left-censored at -1."""
    xi = np.where(rng.random(150) < 0.6, rng.normal(-1, 0.6, 150), rng.normal(1.5, 0.8, 150))
    x_err, y_err, correlation = rng.uniform(0.2, 0.5, 150), rng.uniform(0.2, 0.6, 150), 0.4
    shared_noise, y_noise = rng.standard_normal((2, 150))
    y = rng.normal(0.5 + 1.2 * xi, 0.5) + y_err * (
        correlation * shared_noise + np.sqrt(1 - correlation**2) * y_noise
    )
    errors = {"x_err": x_err, "y_err": y_err, "xy_cov": correlation * x_err * y_err}
    return {
        "x": xi + x_err * shared_noise,
        "y": np.maximum(y, -1),
        **errors,
        "detected": (y > -1).astype(int),
    }


def generate_units(rng: Generator) -> Columns:
    return {"unit": [f"u{number}" for number in range(1, 11)], "bias": rng.normal(0, 0.5, 10)}


def generate_links(rng: Generator) -> Columns:
    i, j = rng.permutation(np.transpose(np.triu_indices(10, 1)))[:18].T + 1
    return {"i": [f"u{k}" for k in i], "j": [f"u{k}" for k in j], "weight": rng.normal(0, 0.8, 18)}


def generate_noisy_shapes(rng: Generator) -> Any:
    """Generate a binary image of a ring and a bar, and flip each pixel with probability 1/7."""
    row, column = np.indices((48, 64))
    radius = np.hypot(row - 24, column - 22)
    true_image = ((radius > 7) & (radius < 16)) | ((abs(column - 51) < 5) & (abs(row - 24) < 17))
    return (true_image ^ (rng.random(true_image.shape) < 1 / 7)).astype(int)


def generate_spikes(rng: Generator) -> Columns:
    """Generate a line with four positive outliers at large `x`."""
    x, y_err = np.sort(rng.uniform(0, 10, 30)), rng.uniform(0.3, 0.6, 30)
    y = rng.normal(1 + 0.5 * x, y_err)
    y[[21, 24, 26, 28]] += [3, 6, 4, 7]
    return {"x": x, "y": y, "y_err": y_err}


def generate_predictors(rng: Generator) -> Columns:
    """Generate 12 correlated predictors, of which x1, x2, x5 and x9 have nonzero coefficients."""
    x = rng.standard_normal((60, 12)) + 0.6 * rng.standard_normal((60, 1))
    y = rng.normal(1 + x[:, [0, 1, 4, 8]] @ [3, -2, 1.5, 0.7], 1)
    return {**{f"x{number}": column for number, column in enumerate(x.T, 1)}, "y": y}


def generate_blurred_signal(rng: Generator) -> Columns:
    """Generate two peaks, convolved with a Gaussian response with an sd of 3 bins."""
    position = np.arange(1, 61)
    true_signal = 10 * np.exp(-0.5 * ((position - 22) / 3.5) ** 2) + 6 * np.exp(
        -0.5 * ((position - 35) / 3) ** 2
    )
    response = np.exp(-0.5 * ((position[:, None] - position) / 3) ** 2) / (3 * np.sqrt(2 * np.pi))
    return {"position": position, "signal": rng.normal(response @ true_signal, 0.1)}


def generate_second_differences(rng: Generator) -> Any:
    return np.diff(np.eye(60, dtype=int), 2, axis=0)


def generate_scattered_pixels(rng: Generator) -> Columns:
    """Sample 256 pixels of a 32 x 32 image of a Gaussian peak plus one DCT basis function."""
    i, j = np.divmod(np.sort(rng.choice(32 * 32, 256, replace=False)), 32)
    gaussian_peak = np.exp(-0.5 * (np.hypot(i - 12, j - 19) / 5) ** 2)
    dct_basis = np.cos(np.pi * (i + 0.5) * 3 / 32) * np.cos(np.pi * (j + 0.5) * 13 / 32)
    return {
        "i": i + 1,
        "j": j + 1,
        "brightness": rng.normal(0.2 + 0.7 * gaussian_peak + 0.15 * dct_basis, 0.02),
    }


TABLE_GENERATORS: dict[str, Callable[[Generator], Columns]] = {
    "line": generate_line,
    "outliers": generate_outliers,
    "nights": generate_nights,
    "two-lines": generate_two_lines,
    "rooms": generate_rooms,
    "rooms-selected": generate_selected_rooms,
    "errors-in-x-and-y": generate_errors_in_x_and_y,
    "light-curve": generate_light_curve,
    "groups": generate_groups,
    "galaxies": generate_galaxies,
    "units": generate_units,
    "links": generate_links,
    "spikes": generate_spikes,
    "predictors": generate_predictors,
    "blurred": generate_blurred_signal,
    "scattered": generate_scattered_pixels,
}
ARRAY_GENERATORS: dict[str, Callable[[Generator], Any]] = {
    "noisy-shapes": generate_noisy_shapes,
    "second-differences": generate_second_differences,
}


def _make_rng(stem: str) -> Generator:
    return np.random.default_rng(zlib.crc32(stem.replace("-", "_").encode()))


def write_data_sets(output_directory: Path) -> None:
    for stem, generate_array in ARRAY_GENERATORS.items():
        np.savetxt(output_directory / f"{stem}.txt", generate_array(_make_rng(stem)), "%.3g")
    for stem, generate_table in TABLE_GENERATORS.items():
        columns = generate_table(_make_rng(stem))
        with (output_directory / f"{stem}.csv").open("w", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(columns)
            for row in zip(*columns.values(), strict=True):
                writer.writerow(f"{cell:.3f}" if isinstance(cell, float) else cell for cell in row)


if __name__ == "__main__":
    write_data_sets(Path(__file__).parent)
