"""Loads the graph of a spec or a network file, and draws its diagram."""

from pathlib import Path

from pgmcli.api.options import reject_network_overrides
from pgmcli.discrete.formats import ImportedNetwork, is_network_file, read_network
from pgmcli.errors import InputError, Location
from pgmcli.frontend import load_model
from pgmcli.model import ModelIR
from pgmcli.report.diagram.outline import build_diagram, build_network_diagram
from pgmcli.report.diagram.write import write_diagram
from pgmcli.spec.records import Overrides, get_stem


def load_structure(spec: Path, overrides: Overrides) -> ModelIR | ImportedNetwork:
    if not is_network_file(spec):
        return load_model(spec, overrides)
    reject_network_overrides(spec, overrides.nodes, overrides.data, overrides.data_dir)
    return read_network(spec)


def draw_graph(spec: Path, overrides: Overrides, output_path: Path | None) -> Path:
    source = load_structure(spec, overrides)
    diagram = build_diagram(source) if isinstance(source, ModelIR) else build_network_diagram(source)
    output_path = output_path or Path(f"{get_stem(spec)}.svg")
    try:
        output_path.parent.mkdir(parents=True, exist_ok=True)
        write_diagram(diagram, output_path)
    except (FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"cannot write the diagram: {error.strerror}", Location(str(output_path))) from error
    return output_path
