"""Turns a JAX function into an executable: precision, compiler options and reuse."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import numpy as np
from jax import lax

from jaxgibbs.backend import lapack, one_kernel, padding, target, waiting
from jaxgibbs.backend.grouping import grouped
from jaxgibbs.backend.importing import quick_imports
from jaxgibbs.backend.programs import Program, Store
from jaxgibbs.backend.target import devices

Precision = Literal["float64", "float32"]

CPU_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_experimental_ynn_fusion_type": "",  # library calls for small reductions cost more than they save
}
GPU_OPTIONS: dict[str, Any] = {
    "xla_gpu_exclude_nondeterministic_ops": True,  # with atomic sums, a seed would not fix the draws
    # Nor would it if kernels were chosen by timing them, as each compilation could then round differently.
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,  # whose tiles are chosen in that way
    # Loops join the CUDA graph, so that they do not wait for the host at each turn.
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,WHILE,CONDITIONAL",
    "xla_gpu_graph_min_graph_size": 1,  # or a short loop between two library calls stays outside
}
_REFUSALS = (jax.errors.JaxRuntimeError, ValueError, TypeError)

Rules = Any  # pairs of a primitive and its lowering rule, whose types are private to JAX


def default_precision() -> Precision:
    return "float32" if target.current().platform == "tpu" else "float64"


@contextlib.contextmanager
def precision_scope(precision: Precision | None = None) -> Iterator[None]:
    """The JAX settings that our programs assume, on this thread only. It must enclose tracing and calling."""
    with (
        jax.enable_x64((precision or default_precision()) == "float64"),
        # A CPU always multiplies in full precision, and asking for it there turns off the vectorised products.
        jax.default_matmul_precision(None if target.compiler() == "cpu" else "highest"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.disable_jit(False),
    ):
        yield


def cast(array: Any) -> np.ndarray:
    """A NumPy array in the precision of the enclosing scope."""
    array = np.asarray(array)
    with np.errstate(over="ignore"):
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def compiled(
    function: Callable[..., Any],
    *example_args: Any,
    donate: tuple[int, ...] = (),
    while_compiling: Callable[[], None] | None = None,
    one_thread: bool = False,
) -> Callable[..., Any]:
    """`function` compiled for arguments shaped like the examples. Call both inside one `precision_scope`.

    It must have no side effects, as it is not even traced if an earlier process has compiled a function with the same
    fingerprint. If only the lowered text is the same, it is traced but not compiled. `while_compiling`, meant for
    imports, runs on another thread while XLA works. A call consumes the device arrays at the positions in `donate`.
    With `one_thread`, a CPU does not split the program's long loops among threads.
    """
    options = _options() | ({"xla_disable_hlo_passes": "cpu-parallel-task-assigner"} if one_thread else {})
    store = Store(target.current(), options, example_args)
    structure = store.structure((function, donate, _lowerings))
    if key := store.linked(structure):
        with _beside(while_compiling):
            program = store.get(key)
        if program:
            return program
    with waiting.for_compiler():
        for lowered, text, has_witness in _lowerings(function, example_args, donate):
            key = store.key(lowered, text)
            if program := store.get(key):
                break
            if "callback" in text:
                _scope_callbacks(lowered)
            # XLA may find another operation that does not fit in one kernel.
            with contextlib.suppress(*[jax.errors.JaxRuntimeError] * has_witness):
                with _beside(while_compiling), _however_short():
                    program = Program(_compile(lowered, options), has_witness, uses_lapack="lapack_" in text)
                store.put(key, program)
                break
    assert program
    store.link(structure, key)
    return program


def compile_only(function: Callable[..., Any], *example_args: Any, **options: Any) -> Any:
    """As `compiled`, for inspection: with no cache, with more options, and for whichever device the examples name."""
    return next(_lowerings(function, example_args, ()))[0].compile(_options() | options)


def _options() -> dict[str, Any]:
    return dict({"cpu": CPU_OPTIONS, "gpu": GPU_OPTIONS}.get(target.compiler(), {}))


def _lowerings(
    function: Callable[..., Any], example_args: tuple[Any, ...], donate: tuple[int, ...]
) -> Iterator[tuple[Any, str, bool]]:
    """The lowered program, its text and whether it has the extra result of `one_kernel`, the fastest form first."""
    on_cpu = target.compiler() == "cpu"

    def lowering(function: Callable[..., Any], rules: Rules = ()) -> Any:
        with waiting.without_collections():
            traced = jax.jit(function, keep_unused=True, donate_argnums=donate).trace(*example_args)
            return _lower(traced, (*rules, (lax.pad_p, padding.lower_pad), *lapack.rules()) if on_cpu else rules)

    if len(devices()) <= 1:
        with waiting.without_collections():
            function = grouped(function, *example_args)
        if on_cpu and one_kernel.NEEDED:
            function = jax.jit(function)  # so that both lowerings share one trace
            if found := one_kernel.lower(lowering, function, example_args):
                yield *found, True
    lowered = lowering(function)
    yield lowered, lowered.as_text(), False


def _lower(traced: Any, rules: Rules) -> Any:
    """With our own rules for some primitives. The way to give them is private to JAX, and may move."""
    try:
        from jax._src.interpreters.mlir import LoweringParameters

        lower = functools.partial(traced.lower, _private_parameters=LoweringParameters(override_lowering_rules=rules))
        inspect.signature(lower)
    except (ImportError, TypeError, ValueError):
        lower = traced.lower
    lowered = lower()
    forget_lowerings()
    return lowered


def forget_lowerings() -> None:
    """In JAX 0.12, an entry of this private cache keeps its own weak key alive, and with it a whole traced program."""
    with contextlib.suppress(ImportError, AttributeError):
        from jax._src.interpreters import pxla

        pxla._dce_jaxpr.cache_clear()


def _scope_callbacks(lowered: Any) -> None:
    """XLA calls back on its own threads, where JAX would round to the default precision and then refuse the result."""
    wide = jax.dtypes.canonicalize_dtype(np.float64) == np.float64

    def scoped(callback: Callable[..., Any], *arguments: Any) -> Any:
        with jax.enable_x64(wide):
            return callback(*arguments)

    with contextlib.suppress(AttributeError, KeyError):  # private to JAX
        given = lowered._lowering.compile_args
        given["host_callbacks"] = [
            functools.partial(scoped, own) if callable(own) else own for own in given["host_callbacks"]
        ]


def _compile(lowered: Any, options: dict[str, Any]) -> Any:
    try:
        return lowered.compile(options)
    except _REFUSALS:
        known = {name: value for name, value in options.items() if _is_known(name, value)}
        if known == options:
            raise
        return lowered.compile(known)


@functools.cache
def _is_known(name: str, value: Any) -> bool:
    """Whether this jaxlib takes the option, found by compiling a program that does nothing."""
    try:
        jax.jit(lambda: ()).lower().compile({name: value})
    except _REFUSALS:
        return False
    return True


@contextlib.contextmanager
def _beside(task: Callable[[], None] | None) -> Iterator[None]:
    thread = threading.Thread(target=task and target.carried(quick_imports()(task)), name="jaxgibbs-while-compiling")
    thread.start()
    try:
        yield
    finally:  # or the caller would meet half-imported modules
        thread.join()


def _however_short() -> contextlib.AbstractContextManager[object]:
    """JAX's own cache, if the user has set one, otherwise leaves out what compiles within a second."""
    try:
        from jax._src.config import persistent_cache_min_compile_time_secs  # private to JAX, and may move
    except ImportError:
        return contextlib.nullcontext()
    return persistent_cache_min_compile_time_secs(0)
