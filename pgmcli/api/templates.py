"""Lists and copies the example specs that `pgm new` uses as templates."""

import json
import os
import re
from pathlib import Path

import yaml

from pgmcli.errors import InputError, Location, format_names, suggest_name
from pgmcli.spec.keys import build_json_schema

SCHEMA_FILE = "pgm.schema.json"
DATA_PATH_PATTERN = re.compile(r"(?:\.\./)+data/([\w.-]+)")
PACKAGE_DIRECTORY = Path(__file__).parent.parent
# A wheel contains specs/ and data/ inside the package; in a checkout they are its siblings.
IS_WHEEL = (PACKAGE_DIRECTORY / "examples").is_dir()
EXAMPLES_DIRECTORY = PACKAGE_DIRECTORY / "examples" if IS_WHEEL else PACKAGE_DIRECTORY.parent


def find_templates() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in (EXAMPLES_DIRECTORY / "specs").rglob("*.yaml")))


def read_template_titles() -> dict[str, str]:
    paths = find_templates()
    return {name: yaml.load(path.read_bytes(), yaml.CBaseLoader)["title"] for name, path in paths.items()}


def format_schema() -> str:
    return json.dumps(build_json_schema(), indent=2) + "\n"


def copy_template(name: str, directory: Path) -> list[Path]:
    """Write the spec, data and schema of template `name` to `directory`, and return their paths in order.

    Templates can share a directory: identical data files and an existing schema of any release are retained.
    """
    contents = {directory / file: content for file, content in _build_template_files(name).items()}
    spec_path, location = next(iter(contents)), Location(str(directory))
    existing_paths = [path for path in contents if os.path.lexists(path)]
    try:
        if conflicts := [
            path.name
            for path in existing_paths
            if path.name != SCHEMA_FILE
            and (path == spec_path or not path.is_file() or path.read_bytes() != contents[path])
        ]:
            hint = f"specify another directory, as in `pgm new {name} DIR`"
            raise InputError(f"the example would overwrite {format_names(conflicts)}", location, hint)
        directory.mkdir(parents=True, exist_ok=True)
        for path in contents.keys() - existing_paths:
            with path.open("xb") as file:
                file.write(contents[path])
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        message = f"cannot write the example `{name}`: {error.strerror}"
        raise InputError(message, location, "specify a writable directory") from None
    return list(contents)


def _build_template_files(name: str) -> dict[str, bytes]:
    template_paths = find_templates()
    if name not in template_paths:
        hint = suggest_name(name, template_paths) or "`pgm new` lists the examples"
        raise InputError(f"there is no example `{name}`", hint=hint)
    path = template_paths[name]
    text = path.read_text(encoding="utf-8")
    data_files = DATA_PATH_PATTERN.findall(text)
    data_contents = {file: (EXAMPLES_DIRECTORY / "data" / file).read_bytes() for file in data_files}
    text = DATA_PATH_PATTERN.sub(r"\1", text)
    text = text.replace(path.relative_to(EXAMPLES_DIRECTORY).as_posix(), path.name)  # in comments
    spec_text = f"# yaml-language-server: $schema={SCHEMA_FILE}\n{text}"
    return {path.name: spec_text.encode(), **data_contents, SCHEMA_FILE: format_schema().encode()}
