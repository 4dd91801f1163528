"""Provides a wrapper that applies an LLVM vector function to NumPy arrays."""

import ctypes

import numpy as np

from pgmcli.native import jit


def compile_array_function(definitions, name, width, arity=1):
    vector_type = f"<{width} x double>"
    loads = "".join(
        f"%p{k} = getelementptr double, ptr %in{k}, i64 %i\n%x{k} = load {vector_type}, ptr %p{k}, align 8\n"
        for k in range(arity)
    )
    module = jit.compile_module(f"""{definitions}
        define void @apply(i64 %count, ptr %out, {", ".join(f"ptr %in{k}" for k in range(arity))}) {{
        start:
          br label %loop
        loop:
          %i = phi i64 [0, %start], [%next, %loop]
          {loads}
          %y = call {vector_type} @{name}({", ".join(f"{vector_type} %x{k}" for k in range(arity))})
          %cell = getelementptr double, ptr %out, i64 %i
          store {vector_type} %y, ptr %cell, align 8
          %next = add i64 %i, {width}
          %has_next = icmp slt i64 %next, %count
          br i1 %has_next, label %loop, label %end
        end:
          ret void
        }}""")

    def apply_function(*arrays):
        element_count = len(arrays[0])
        padded_arrays = [np.resize(np.asarray(array, dtype=float), element_count + width) for array in arrays]
        results = np.empty(element_count + width)
        signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * (arity + 1))
        signature(module.get_address("apply"))(
            element_count, *(array.ctypes.data for array in (results, *padded_arrays))
        )
        return results[:element_count]

    return apply_function
