"""Time exact queries against pyAgrum, and the mode of a large image against SciPy's minimum cut.

Usage: python benchmarks/queries.py [NETWORK...]

A NETWORK is a .bif or .uai file, and requires the `benchmark` extra. Evidence is read from NETWORK.evid if
that file exists. The times include parsing and exclude imports.
"""

import resource
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_flow

from pgmcli.api.query import QueryRequest, run_query
from pgmcli.discrete.formats import read_evidence, read_network
from pgmcli.discrete.min_cut import find_map_by_min_cut
from pgmcli.discrete.network import FactorBlock, Network

PGM = Path(sys.executable).with_name("pgm")
TIME_BUDGET = 10  # total seconds after which repetition stops


def measure_min_seconds(function: Callable[[], object], max_repeats: int = 5) -> float:
    durations: list[float] = []
    while len(durations) < max_repeats and sum(durations) < TIME_BUDGET:
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def query_with_pgm(network_path: Path, evidence_path: Path | None) -> None:
    run_query(read_network(network_path).named_network, QueryRequest(evidence_file=evidence_path), "")


def query_with_pyagrum(network_path: Path, evidence: dict[int, int]) -> None:
    """Compute all marginals by LazyPropagation, or by Shafer-Shenoy for a Markov network."""
    import pyagrum

    if network_path.suffix == ".uai":
        network = pyagrum.loadMRF(str(network_path))
        engine = pyagrum.ShaferShenoyMRFInference(network)
    else:
        network = pyagrum.loadBN(str(network_path))
        engine = pyagrum.LazyPropagation(network)
    engine.setEvidence(evidence)
    engine.makeInference()
    for node in network.nodes():
        engine.posterior(node)


def compare_marginals(network_paths: list[Path]) -> None:
    print("| all marginals of | pgm, ms | pyAgrum, ms |\n|---|---|---|")
    for path in network_paths:
        evidence_path = path.with_name(f"{path.name}.evid")
        evidence = (
            read_evidence(evidence_path, read_network(path).named_network) if evidence_path.exists() else {}
        )
        pgm_seconds = measure_min_seconds(partial(query_with_pgm, path, evidence_path if evidence else None))
        pyagrum_seconds = measure_min_seconds(partial(query_with_pyagrum, path, evidence))
        print(f"| {path.name} | {1e3 * pgm_seconds:.0f} | {1e3 * pyagrum_seconds:.0f} |", flush=True)


def compare_startup_time(network_path: Path) -> None:
    commands = [PGM, "query", network_path], [sys.executable, "-c", "import numpy, yaml, click"]
    pgm_seconds, import_seconds = (
        measure_min_seconds(partial(subprocess.check_output, command), 15) for command in commands
    )
    print(
        f"\n`pgm query {network_path.name}` takes {1e3 * pgm_seconds:.0f} ms; "
        f"importing its libraries, {1e3 * import_seconds:.0f} ms\n"
    )


def compare_minimum_cut(side: int = 1024, coupling: float = 0.7) -> None:
    site_count = side * side
    sites = np.arange(site_count).reshape(side, side)
    true_image = np.sign(np.sin(sites // side / 17) * np.cos(sites % side / 23) + 0.2).ravel()
    log_odds = 2 * np.random.default_rng(0).normal(true_image)
    edges = np.c_[np.r_[sites[:-1].flat, sites[:, :-1].flat], np.r_[sites[1:].flat, sites[:, 1:].flat]]
    unary_block = FactorBlock(sites.reshape(-1, 1), np.c_[np.zeros(site_count), log_odds])
    network = Network(
        np.full(site_count, 2), [unary_block, FactorBlock(edges, 2 * coupling * np.eye(2)[None])]
    )
    pgm_seconds = measure_min_seconds(partial(find_map_by_min_cut, network))
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e3
    )

    tails = np.r_[edges[:, 0], edges[:, 1], np.where(log_odds > 0, site_count, sites.ravel())]
    heads = np.r_[edges[:, 1], edges[:, 0], np.where(log_odds > 0, sites.ravel(), site_count + 1)]
    capacities = (2**25 * np.r_[np.full(edges.size, 2 * coupling), abs(log_odds)]).astype(np.int32)
    graph = csr_array((capacities, (tails.astype(np.int32), heads.astype(np.int32))), (site_count + 2,) * 2)
    scipy_seconds = measure_min_seconds(partial(maximum_flow, graph, site_count, site_count + 1))
    print(
        f"The mode of {side} x {side} takes {pgm_seconds:.2f} s and {megabytes:.0f} MB; SciPy's maximum "
        f"flow takes {scipy_seconds:.2f} s\n"
    )


if __name__ == "__main__":
    compare_minimum_cut()
    if network_paths := list(map(Path, sys.argv[1:])):
        compare_marginals(network_paths)
        compare_startup_time(min(network_paths, key=lambda file: file.stat().st_size))
