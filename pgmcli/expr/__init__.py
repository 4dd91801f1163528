"""An immutable expression graph over named axes, with operations, autodiff and a NumPy evaluator."""

from pgmcli.expr.ops import arithmetic  # noqa: F401  (`Expr`'s operators look its operations up by name)
