import math

import numpy as np
import pytest
import scipy.special
from native.lanes import compile_array_function

from pgmcli.expr.ops.elementwise import ScalarCall
from pgmcli.native.vector_math import routines
from pgmcli.native.vector_math.scalar_calls import define_wrapper


@pytest.mark.parametrize("width", [1, 4, 16])
@pytest.mark.parametrize(
    ("library", "name", "arity", "reference"),
    [
        ("libm", "pow", 2, np.power),
        ("libm", "atan", 1, np.arctan),
        ("scipy", "ndtri", 1, scipy.special.ndtri),
        ("scipy", "gammainc", 2, scipy.special.gammainc),
        ("scipy", "log_ndtr", 1, scipy.special.log_ndtr),  # also has a complex version
        ("scipy", "betainc", 3, scipy.special.betainc),  # also has a float version
    ],
)
def test_vector_lanes_match_scalar_function(library, name, arity, reference, width):
    arrays = np.random.default_rng(0).uniform(size=(arity, 37))
    arrays[0, :4] = 0, -1, math.inf, math.nan
    symbol, llvm_ir = define_wrapper(ScalarCall(library, name), arity, width)
    with np.errstate(all="ignore"):
        expected = reference(*arrays)
    np.testing.assert_allclose(
        compile_array_function(llvm_ir, symbol, width, arity)(*arrays), expected, rtol=1e-14
    )


def test_scalar_calls_and_routines_compile_in_one_module():
    calls = [ScalarCall("libm", "erf"), ScalarCall("scipy", "erf"), ScalarCall("libm", "sin")]
    ir_by_symbol = dict(define_wrapper(call, 1, 2) for call in calls)
    module_ir = "\n".join([routines.define_routines(["sin"], 2), *ir_by_symbol.values()])
    actual = [compile_array_function(module_ir, symbol, 2)([0.5])[0] for symbol in ir_by_symbol]
    assert actual == pytest.approx([math.erf(0.5), math.erf(0.5), math.sin(0.5)])


@pytest.mark.parametrize(("name", "arity"), [("no_such_function", 1), ("gammainc", 3)])
def test_missing_scipy_function_raises_lookup_error_with_name(name, arity):
    with pytest.raises(LookupError, match=name):
        define_wrapper(ScalarCall("scipy", name), arity, 4)
