"""Compiler options for programs that a test runs once, and which take far longer to compile than to run."""

import jax

QUICK = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,  # the tests keep the cores busy already
}
if jax.__version_info__ < (0, 11):  # it still has XLA's older code generator, which takes a third of the time
    QUICK["xla_cpu_use_fusion_emitters"] = False


def quickly(function, *arguments):
    """The result of one call of a compiled function."""
    return jax.jit(function).lower(*arguments).compile(QUICK)(*arguments)
