from pgmcli.api.density import Density
from pgmcli.api.model import Model, load
from pgmcli.api.results import ExpectationError, Fit, Result, UntrustedError
from pgmcli.errors import InputError

__version__: str
__all__ = ["Density", "ExpectationError", "Fit", "InputError", "Model", "Result", "UntrustedError", "load"]
