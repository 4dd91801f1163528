"""Compiles LLVM IR text for the host CPU. llvmlite is slow to import, so it is imported lazily."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

# LLVM's optimising back end takes quadratic time, so longer IR is compiled at level 0, to slower code.
MAX_OPTIMISED_LINES = 12_000
_LOCK = threading.Lock()  # all modules share one LLVM context


class JitModule:
    """Machine code that LLVM compiles on a background thread. It is freed with this object."""

    def __init__(self, ir_text: str) -> None:
        _detect_host_cpu()  # imports llvmlite here, since a background import would contend for the GIL
        pool = ThreadPoolExecutor(1, "pgm-compiler")
        self._engine = pool.submit(_compile_ir, ir_text)
        pool.shutdown(wait=False)

    def get_address(self, name: str) -> int:
        """Return the address of the function `name`, blocking until compilation finishes."""
        engine = self._engine.result()
        with _LOCK:
            address = engine.get_function_address(name)
        if not address:
            raise LookupError(f"the JIT module has no function `{name}`")
        return address


def get_host_width() -> int:
    """Return the number of doubles in the host's widest SIMD vector."""
    features = _detect_host_cpu()[1].split(",")
    return 8 if "+avx512f" in features else 4 if "+avx" in features else 2


def register_symbol(symbol: str, address: int) -> None:
    """Make the function at `address` callable from JIT modules as `symbol`."""
    _load_llvm().add_symbol(symbol, address)


@functools.lru_cache(maxsize=64)
def compile_module(ir_text: str) -> JitModule:
    return JitModule(ir_text)


def _compile_ir(ir_text: str) -> Any:
    llvm = _load_llvm()
    cpu, features = _detect_host_cpu()
    opt_level = 2 if ir_text.count("\n") <= MAX_OPTIMISED_LINES else 0
    with _LOCK:
        # The engine takes ownership of its target machine, so each module needs a new one.
        target = llvm.Target.from_triple(llvm.get_process_triple())
        machine = target.create_target_machine(cpu, features, opt=opt_level, jit=True)
        module = llvm.parse_assembly(ir_text)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        _optimise_module(module, machine)
        engine = llvm.create_mcjit_compiler(module, machine)
        engine.finalize_object()
    return engine


def _optimise_module(module: Any, machine: Any) -> None:
    """Run a few passes on `module` that give loops as fast as -O2, in under half the compile time."""
    llvm = _load_llvm()
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))


@functools.cache
def _detect_host_cpu() -> tuple[str, str]:
    return _load_llvm().get_host_cpu_name(), _load_llvm().get_host_cpu_features().flatten()


@functools.cache
def _load_llvm() -> Any:
    import llvmlite.binding as llvm

    with _LOCK:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    return llvm
