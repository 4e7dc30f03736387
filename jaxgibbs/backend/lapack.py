"""Lowering rules that give LAPACK one matrix at a time.

jaxlib shares a stack of matrices among XLA's threads, and waits for them on one of those threads. When as many such
calls run at once as there are threads, each waits for ever.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import TYPE_CHECKING, Any

import jax
from jax import lax
from jax.interpreters import mlir

if TYPE_CHECKING:
    from jax.extend.core import Primitive


def _one_at_a_time(primitive: Primitive, context: Any, *operands: Any, **parameters: Any) -> Any:
    stack = context.avals_in[0].shape[:-2]
    count = math.prod(stack)

    def each(*arrays: jax.Array) -> Any:
        if count <= 1:
            return primitive.bind(*arrays, **parameters)
        flat = [x.reshape(count, *x.shape[len(stack) :]) for x in arrays]
        results = lax.map(lambda one: primitive.bind(*one, **parameters), flat)
        return jax.tree.map(lambda x: x.reshape(*stack, *x.shape[1:]), results)

    module = context.module_context
    usual = dataclasses.replace(module.lowering_parameters, override_lowering_rules=None)
    inner = context.replace(module_context=module.replace(lowering_parameters=usual))
    return mlir.lower_fun(each, multiple_results=primitive.multiple_results)(inner, *operands)


def rules() -> tuple[tuple[Primitive, Any], ...]:
    from jax.extend.core import primitives  # slow to import, and a cached program is never lowered

    called = (getattr(primitives, f"{name}_p") for name in ("cholesky", "triangular_solve", "lu", "qr", "eigh"))
    return tuple((own, functools.partial(_one_at_a_time, own)) for own in called)
