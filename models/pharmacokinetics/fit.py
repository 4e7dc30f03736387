"""Fits a model whose own function solves an ODE. It needs diffrax: pip install "jaxgibbs[ode]"."""

from pathlib import Path

import diffrax
import jax
import jax.numpy as jnp

import jaxgibbs as jg


def slope(t, level, parameters):
    """First-order absorption from the gut, and Michaelis-Menten elimination."""
    dose, ka, vmax, km = parameters
    return dose * ka * jnp.exp(-ka * t) - vmax * level / (km + jnp.abs(level))


@jax.custom_jvp
def solve(times, parameters):
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(slope),
        diffrax.Tsit5(),
        t0=0.0,
        t1=times[-1],
        dt0=0.1,
        y0=jnp.zeros((), times.dtype),
        args=parameters,
        saveat=diffrax.SaveAt(ts=times),
        stepsize_controller=diffrax.PIDController(rtol=1e-6, atol=1e-8),
        adjoint=diffrax.ForwardMode(),
        max_steps=500,
        throw=False,
    )
    # NaN tells the sampler to refuse these parameters, where an exception would end the run.
    return jnp.where(solution.result == diffrax.RESULTS.successful, solution.ys, jnp.nan)


@solve.defjvp
def solve_with_sensitivities(primals, tangents):
    """With few parameters, their sensitivities are cheaper than a backward pass. The times are taken to be data."""
    times, parameters = primals
    sensitivities, levels = jax.jacfwd(lambda p: (solve.fun(times, p),) * 2, has_aux=True)(parameters)
    return levels, jnp.sum(sensitivities * tangents[1], axis=-1)


def concentrations(times, dose, ka, vmax, km):
    """One subject's levels at some increasing times. The dose and vmax are per litre."""
    return solve(times, jnp.stack([dose, ka, vmax, km]))


FUNCTIONS = {"concentrations": jg.function(concentrations, ranks=(1, 0, 0, 0, 0))}

if __name__ == "__main__":
    folder = Path(__file__).parent
    model = jg.Model.from_file(folder / "model.bug", data=folder / "data.json", functions=FUNCTIONS)
    print(jg.summary(model.sample(seed=1), ["ka", "volume", "vmax", "km", "sd.vmax", "sigma"]))
