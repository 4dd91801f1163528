"""Compile a graphical model written in YAML, and sample it until it converges."""

from importlib import import_module

__version__ = "0.1.0"

# Imported lazily, because every command imports this package. __init__.pyi declares their types.
_MODULE_BY_EXPORT = {
    "Density": "api.density",
    "ExpectationError": "api.results",
    "Fit": "api.results",
    "InputError": "errors",
    "Model": "api.model",
    "Result": "api.results",
    "UntrustedError": "api.results",
    "load": "api.model",
}
__all__ = list(_MODULE_BY_EXPORT)


def __getattr__(name: str) -> object:
    if name not in _MODULE_BY_EXPORT:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_EXPORT[name]}"), name)


def __dir__() -> list[str]:
    return [*_MODULE_BY_EXPORT, "__version__"]
