"""Turns a JAX function into an executable: precision, compiler options and reuse."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import numpy as np
from jax import lax

from jaxgibbs.backend import cache, one_kernel, padding
from jaxgibbs.backend.forks import refuse_fork

Precision = Literal["float64", "float32"]

CPU_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_experimental_ynn_fusion_type": "",  # library calls for small reductions cost more than they save
}
GPU_OPTIONS: dict[str, Any] = {
    "xla_gpu_exclude_nondeterministic_ops": True,  # with atomic sums, a seed would not fix the draws
    # Loops join the CUDA graph, so that they do not wait for the host at each turn.
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,WHILE,CONDITIONAL",
}
_REFUSALS = (jax.errors.JaxRuntimeError, ValueError, TypeError)
_MOST_KEPT = 32

Rules = Any  # pairs of a primitive and its lowering rule, whose types are private to JAX

_executables: OrderedDict[tuple[Any, ...], Any] = OrderedDict()
_lock = threading.Lock()


def devices() -> list[Any]:
    """All of JAX's devices, on all hosts, unless the user has set a default one."""
    refuse_fork()
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.devices(chosen) if chosen is None or isinstance(chosen, str) else [chosen]


def default_precision() -> Precision:
    return "float32" if devices()[0].platform == "tpu" else "float64"


@contextlib.contextmanager
def precision_scope(precision: Precision | None = None) -> Iterator[None]:
    """The JAX settings that our programs assume, on this thread only. It must enclose tracing and calling."""
    with (
        jax.enable_x64((precision or default_precision()) == "float64"),
        # A CPU always multiplies in full precision, and asking for it there turns off the vectorised products.
        jax.default_matmul_precision(None if devices()[0].platform == "cpu" else "highest"),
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
) -> Callable[..., Any]:
    """`function` compiled for arguments shaped like the examples. Call both inside one `precision_scope`.

    A program that this process or an earlier one has compiled is only traced. `while_compiling` runs on another thread
    while XLA works, and not at all if this process has the program already. A call consumes the device
    arrays at the positions in `donate`.
    """
    on_cpu = devices()[0].platform == "cpu"
    options = dict({"cpu": CPU_OPTIONS, "gpu": GPU_OPTIONS}.get(devices()[0].platform, {}))

    def lowering(function: Callable[..., Any], rules: Rules = ()) -> Any:
        traced = jax.jit(function, keep_unused=True, donate_argnums=donate).trace(*example_args)
        return _lower(traced, (*rules, (lax.pad_p, padding.lower_pad)) if on_cpu else rules)

    if on_cpu and one_kernel.NEEDED and len(devices()) == 1:
        function = jax.jit(function)  # so that both lowerings share one trace
        if found := one_kernel.lower(lowering, function, example_args):
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # XLA found another operation that does not fit
                executable = _executable(*found, options, while_compiling)
                return lambda *args: executable(*args)[0]
    lowered = lowering(function)
    return _executable(lowered, lowered.as_text(), options, while_compiling)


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


def _executable(lowered: Any, text: str, options: dict[str, Any], meanwhile: Callable[[], None] | None) -> Any:
    digest = hashlib.sha256(text.encode()).digest()
    key = (digest, lowered.in_tree, lowered.out_tree, tuple(devices()), tuple(options.items()))
    # The text leaves out which Python functions are called back, and the values of arrays that a function closes over
    # if JAX passes them as hidden arguments.
    calls_back = "callback" in text
    reusable = not calls_back and "jax.const" not in text
    if calls_back:
        _scope_callbacks(lowered)
    with _lock:
        if key in _executables:
            _executables.move_to_end(key)
            return _executables[key]
    with _beside(meanwhile), cache.persistent():
        executable = _compile(lowered, options)
    if reusable:
        with _lock:
            _executables[key] = executable
            if len(_executables) > _MOST_KEPT:
                _executables.popitem(last=False)
    return executable


@contextlib.contextmanager
def _beside(task: Callable[[], None] | None) -> Iterator[None]:
    if task is None:
        yield
        return
    thread = threading.Thread(target=task, name="jaxgibbs-while-compiling")
    thread.start()
    yield
    thread.join()
