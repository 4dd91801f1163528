"""Imports and calls user-defined NumPy functions, and locates their errors in the source file."""

import hashlib
import linecache
import modulefinder
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from pgmcli.errors import Diagnostics, InputError, Location, suggest_name
from pgmcli.expr.graph import Array, get_shape
from pgmcli.expr.ops.external import ExternalCall
from pgmcli.model.plates import Plates, broadcast_plates, format_plates, get_plate_axes
from pgmcli.model.scope import Scope
from pgmcli.model.values import Numeric
from pgmcli.spec.expression.ast import Call
from pgmcli.spec.records import FunctionSpec

_USER_CODE_LOCK = threading.RLock()  # user code may be stateful


@dataclass(frozen=True, eq=False)
class UserFunction:
    name: str
    file: str
    implementation: Callable[..., Any]

    def lower_call(self, call: Call, arguments: Sequence[Numeric]) -> Numeric:
        """Lower `call` to a foreign operation. `arguments` lists positional, then keyword, arguments."""
        plates = broadcast_plates(call.location, *(argument.plates for argument in arguments))
        if not arguments:
            raise InputError(f"`{self.name}` requires at least one argument, but has none", call.location)
        call_site = _CallSite(self, tuple(key.name for key, _ in call.keywords), plates, call.location)
        operation = ExternalCall(call_site, get_plate_axes(plates))
        return Numeric(operation(*(argument.expr for argument in arguments)), plates)


@dataclass
class PythonScope(Scope):
    """Extends `Scope` with user functions. None marks a function whose import failed."""

    functions: dict[str, UserFunction | None] = field(default_factory=dict)


@dataclass(frozen=True)
class _CallSite:
    function: UserFunction
    keywords: tuple[str, ...]
    plates: Plates
    location: Location = field(compare=False)

    def __call__(self, arrays: Sequence[Array]) -> Array:
        copies = [np.array(array, order="C") for array in arrays]
        positional_count = len(copies) - len(self.keywords)
        kwargs = dict(zip(self.keywords, copies[positional_count:], strict=True))
        try:
            with _USER_CODE_LOCK, redirect_stdout(sys.stderr):  # stdout may be reserved for JSON
                result = np.array(self.function.implementation(*copies[:positional_count], **kwargs))
        except (Exception, SystemExit) as error:
            message = f"`{self.function.name}` raised {_format_exception(error)}"
            hint = f"called from {self.location} with ({', '.join(map(_format_value_range, arrays))})"
            location = _locate_exception(error, self.function.file) or self.location
            raise InputError(message, location, hint) from error
        if result.dtype.kind not in "biuf":
            description = "None" if result.ndim == 0 and result.item() is None else f"`{result.dtype}` values"
            raise self._make_result_error(f"{description}, not real numbers", "")
        if result.shape != (expected_shape := get_shape(get_plate_axes(self.plates))):
            hint_suffix = f"; its arguments are indexed by {format_plates(self.plates)}"
            raise self._make_result_error(f"shape {result.shape}, not {expected_shape}", hint_suffix)
        return result.astype(float, copy=False)

    def _make_result_error(self, description: str, hint_suffix: str) -> InputError:
        function = self.function
        code = getattr(function.implementation, "__code__", None)
        line_number = code.co_firstlineno if code and code.co_filename == function.file else None
        message, hint = f"`{function.name}` returned {description}", f"called from {self.location}"
        return InputError(message, _make_line_location(function.file, line_number), hint + hint_suffix)


def import_functions(
    specs: Mapping[str, FunctionSpec], reserved_names: Collection[str], diagnostics: Diagnostics
) -> dict[str, UserFunction | None]:
    functions: dict[str, UserFunction | None] = dict.fromkeys(specs)
    modules: dict[Path, ModuleType | None] = {}
    for name, spec in specs.items():
        with diagnostics.catch_errors():
            if name in reserved_names:
                hint = "rename the user function"
                raise InputError(f"`{name}` is already a function or a distribution", spec.location, hint)
            if spec.path not in modules:
                modules[spec.path] = None  # a file that fails to import is executed only once
                modules[spec.path] = _import_module(spec)
            if module := modules[spec.path]:
                implementation = getattr(module, spec.attribute, None)
                if not callable(implementation):
                    hint = suggest_name(spec.attribute, vars(module))
                    raise InputError(f"{spec.path} has no function `{spec.attribute}`", spec.location, hint)
                functions[name] = UserFunction(name, str(spec.path), implementation)
    return functions


def _import_module(spec: FunctionSpec) -> ModuleType:
    """Execute `spec.path` as a new module, with its directory on `sys.path` and no bytecode cache."""
    file, directory = str(spec.path), str(spec.path.resolve().parent)
    try:
        source = spec.path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}", spec.location) from None
    module = ModuleType(f"pgm_functions_{spec.path.stem}")
    module.__file__ = str(spec.path.absolute())
    sys.modules[module.__name__] = module  # dataclasses and pickle look for it there
    sys.path.insert(0, directory)
    loaded_modules = set(sys.modules)
    try:
        with redirect_stdout(sys.stderr):
            exec(compile(source, file, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        location = _locate_exception(error, file) or Location(file)
        raise InputError(f"importing {spec.path.name} raised {_format_exception(error)}", location) from error
    finally:
        sys.path.remove(directory)
        for name in _find_sibling_modules(spec.path).keys() - loaded_modules:  # names may clash across models
            sys.modules.pop(name, None)
    return module


def _find_sibling_modules(path: Path) -> dict[str, Path]:
    finder = modulefinder.ModuleFinder([str(path.resolve().parent)])
    with suppress(SyntaxError, ImportError, ValueError):  # `_import_module` reports these
        finder.run_script(str(path))
    files = {name: getattr(module, "__file__", None) for name, module in sorted(finder.modules.items())}
    return {name: Path(file) for name, file in files.items() if file and name != "__main__"}


def list_code_files(path: Path) -> list[Path]:
    """Return `path` and the modules that it imports from its own directory."""
    return [path, *_find_sibling_modules(path).values()]


def compute_code_digest(path: Path) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in list_code_files(path))).hexdigest()


def _locate_exception(error: BaseException, file: str) -> Location | None:
    """Return the innermost location in `file` from the traceback of `error`, or None."""
    if isinstance(error, SyntaxError) and error.filename == file:
        return _make_line_location(file, error.lineno)
    frames = traceback.walk_tb(error.__traceback__)
    line_numbers = [line_number for frame, line_number in frames if frame.f_code.co_filename == file]
    return _make_line_location(file, line_numbers[-1]) if line_numbers else None


def _make_line_location(file: str, line_number: int | None) -> Location:
    linecache.checkcache(file)
    return Location(file, line_number, text=linecache.getline(file, line_number or 0).rstrip())


def _format_exception(error: BaseException) -> str:
    message = error.msg if isinstance(error, SyntaxError) else str(error)
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def _format_value_range(array: Array) -> str:
    low, high = np.min(array), np.max(array)
    return f"{low:.6g}" if low == high else f"{low:.6g} to {high:.6g}"
