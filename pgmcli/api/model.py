"""Defines the Python API: `load`, and the `Model` whose methods mirror the commands."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pgmcli.api.density import Density
from pgmcli.api.options import PLOT_FORMATS, override_sampler
from pgmcli.api.results import ExpectationError, Fit, Result, UntrustedError, scatter_to_shape
from pgmcli.api.run import build_run_record, run_model
from pgmcli.data.in_memory import convert_to_builtins, copy_array, copy_data, format_source_name
from pgmcli.errors import PYTHON_STYLE, Diagnostics, InputError
from pgmcli.failures.formatting import format_failures
from pgmcli.frontend.build import build_model
from pgmcli.frontend.sources import load_sources
from pgmcli.infer.pipeline import build_inference_plan, infer_posterior
from pgmcli.model import ModelIR
from pgmcli.results.identity import compute_identity
from pgmcli.runtime.libraries import import_emcee_without_stats, limit_blas_threads
from pgmcli.runtime.resources import resolve_job_count
from pgmcli.spec import load_spec
from pgmcli.spec.records import InMemoryOverrides
from pgmcli.spec.yaml.loader import read_spec_text, to_yaml

PathLike = str | os.PathLike[str]


@contextmanager
def _use_python_style() -> Iterator[None]:
    """Make an `InputError` name Python arguments instead of command-line options."""
    try:
        yield
    except InputError as error:
        error.diagnostics = error.args = tuple(d.format_options(PYTHON_STYLE) for d in error.diagnostics)
        raise


@_use_python_style()
def load(
    spec: PathLike | Mapping[str, Any],
    data: Mapping[str, Any] | None = None,
    *,
    set: Mapping[str, str | float] | None = None,
    allow_python: bool = False,
) -> Model:
    """Read and validate `spec`, a path or a mapping. Raise `InputError` with every diagnostic.

    Each value of `data` is a path, a data frame or mapping of columns, or an array. `set` overrides the
    distribution or value of nodes, and `allow_python` permits the spec's `functions` to run.
    """
    data_paths, contents = {}, {}
    for name, source in (data or {}).items():
        if isinstance(source, str | os.PathLike):
            data_paths[name] = Path(source).absolute()
        else:
            data_paths[name], contents[name] = Path(format_source_name(name)), copy_data(name, source)
    if isinstance(spec, Mapping):
        spec_mapping = {"data": data_paths, **spec} if data_paths else spec
        path, display_name = Path("model.yaml"), format_source_name("spec")
        text = to_yaml(convert_to_builtins(spec_mapping))
    else:
        path, text, display_name = Path(spec), read_spec_text(Path(spec)), str(spec)
    nodes = {name: str(expression) for name, expression in (set or {}).items()}
    overrides = InMemoryOverrides(
        data_paths, None, nodes, {}, allow_python, text=text, display_name=display_name, contents=contents
    )
    return Model(path.absolute(), overrides)


class Model:
    """A spec with its data, created by `load`. An argument that is None defaults to the spec's setting."""

    def __init__(self, path: Path, overrides: InMemoryOverrides) -> None:
        self._path, self._overrides, diagnostics = path, overrides, Diagnostics()
        spec = load_spec(path, overrides, diagnostics)
        self._sources = load_sources(spec, diagnostics)
        self.title: str = build_model(spec, self._sources, diagnostics).title

    def __repr__(self) -> str:
        return f"<Model {self.title!r}>"

    @_use_python_style()
    def run(
        self,
        *,
        ess: float | None = None,
        seed: int | None = None,
        method: str | None = None,
        max_time: float | None = None,
        jobs: int | None = None,
        out: PathLike | None = None,
        plots: bool | str = True,
        resume: bool = False,
        check: bool = True,
    ) -> Result:
        """Sample the posterior. If `check` is true, raise `UntrustedError` or `ExpectationError` on failure.

        Results are written only if `out` is given; `plots` is then a boolean, or png, pdf or svg.
        """
        start_time, job_count = time.perf_counter(), _resolve_job_count(jobs)
        plot_format = "png" if plots is True else plots or None
        if plot_format not in (*PLOT_FORMATS, None):
            formats = ", ".join(PLOT_FORMATS)
            raise InputError(f"`plots` must be True, False or one of {formats}, not `{plots}`")
        if resume and out is None:
            raise InputError("`resume=True` requires `out`, the output directory of the run")
        import_emcee_without_stats()
        with limit_blas_threads():
            model = self._build_model(ess=ess, seed=seed, method=method, max_time=max_time)
            if out is None:
                posterior = infer_posterior(build_inference_plan(model, job_count), job_count).posterior
                record = build_run_record(model, compute_identity(model), posterior, dict(posterior.seconds))
            else:
                output = run_model(model, start_time, Path(out), plot_format, job_count, resume=resume)
                record = output.record
        result = _check_result(Result(record), check)
        if check and record.posterior.expectation_failures:
            raise ExpectationError(record.posterior.expectation_failures, result)
        return result

    @_use_python_style()
    def fit(
        self,
        *,
        marginalise: str | list[str] | tuple[str, ...] = (),
        seed: int | None = None,
        jobs: int | None = None,
        out: PathLike | None = None,
        check: bool = True,
    ) -> Fit:
        """Find the mode. If `check` is true, raise `UntrustedError` unless the mode is unique."""
        from pgmcli.api.fit import fit_model

        names = [marginalise] if isinstance(marginalise, str) else marginalise
        output_directory = None if out is None else Path(out)
        with limit_blas_threads():
            model = self._build_model(seed=seed)
            fit_result = fit_model(model, names, output_directory, _resolve_job_count(jobs)).map_estimate
        mode, sd = {}, {}
        for estimate in fit_result.estimates:
            shape = tuple(plate.size for plate in fit_result.model.nodes[estimate.name].plates)
            mode[estimate.name] = scatter_to_shape(estimate.mode, estimate.flat_indices, shape)
            sd[estimate.name] = scatter_to_shape(estimate.sd, estimate.flat_indices, shape)
        reasons = format_failures(fit_result.failures, PYTHON_STYLE)
        return _check_result(Fit(mode, sd, fit_result.log_density, reasons, fit_result.notes), check)

    @_use_python_style()
    def logp(self, values: Mapping[str, Any]) -> float:
        """Return the joint log density of the spec as written, at `values` of the latent nodes."""
        from pgmcli.api.logp import evaluate_log_density

        arrays = {name: copy_array(value) for name, value in values.items()}
        point = {name: item.tolist() if item.ndim else str(item.tolist()) for name, item in arrays.items()}
        log_density = evaluate_log_density(self._build_model(), point, None, PYTHON_STYLE)
        total = sum(log_density.terms.values())
        if log_density.failures:
            raise UntrustedError(format_failures(log_density.failures, PYTHON_STYLE), total)
        return total

    @_use_python_style()
    def density(self, *, jobs: int | None = 1) -> Density:
        """Return the compiled log density and its gradient, for use with an external sampler."""
        return Density(self._build_model(), _resolve_job_count(jobs))

    def _build_model(self, **settings: str | float | None) -> ModelIR:
        """Build a new model from the cached data, so that runs share no state."""
        overrides, diagnostics = override_sampler(self._overrides, **settings), Diagnostics()
        return build_model(load_spec(self._path, overrides, diagnostics), self._sources, diagnostics)


def _check_result[ResultT: (Result, Fit)](result: ResultT, check: bool) -> ResultT:
    if check and result.reasons:
        raise UntrustedError(result.reasons, result)
    return result


def _resolve_job_count(jobs: int | None) -> int:
    if jobs is not None and jobs < 1:
        raise InputError(f"`jobs` must be at least 1, not {jobs}")
    return resolve_job_count(jobs)
