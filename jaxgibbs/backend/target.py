"""The target: the devices that a call computes on, and the kind of device for which its programs are written.

Code that has one form for a CPU and another for an accelerator asks here, and never JAX's default backend, which is
the GPU even while a small model runs on the CPU beside it.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax

from jaxgibbs.backend.forks import refuse_fork
from jaxgibbs.backend.memo import Memo
from jaxgibbs.errors import ModelError

Device: TypeAlias = "str | jax.Device | Sequence[jax.Device] | None"  # type: ignore[valid-type]
_Result = TypeVar("_Result")

_NAME = re.compile(r"(cpu|gpu|cuda|tpu)(?::(\d{1,9}(?:,\d{1,9})*))?", re.ASCII)
_EXTRAS = {"gpu": "cuda", "cuda": "cuda", "tpu": "tpu"}
# An accelerator takes about as long to start an array operation as a core takes for this many elements. That is about
# where an H100 and 16 cores drew level. The machine's own cores do not count, or the threads would change the draws.
_LAUNCH, _CORES = 2**13, 16


@dataclass(frozen=True)
class Target:
    """With no devices, programs can only be lowered. With CPUs under another `platform`, they run that one's forms."""

    platform: str  # "cpu", "gpu" or "tpu"
    devices: tuple[Any, ...] = ()

    @property
    def name(self) -> str:
        """As `device=` takes it."""
        every = _all(self.platform).devices
        numbers = ",".join(str(every.index(device)) for device in self.devices)
        return self.platform if self.devices == every else f"{self.platform}:{numbers}"

    @property
    def attributes(self) -> dict[str, str]:
        """What a fit records."""
        return {"device": self.name, "device_kind": self.devices[0].device_kind}


class Load(NamedTuple):
    """The work of one sweep, or of one evaluation."""

    lanes: int  # the chains, starts or draws that could run side by side
    elements: int  # that each lane computes
    operations: int  # on arrays, one after another


class _Choice(Memo):
    """Each thread's own. JAX keys its traces by it, and `programs.py` does the same for our executables."""

    def __init__(self) -> None:
        self.context = jax.make_user_context(None)


_choice = _Choice()


def _all(kind: str | None = None) -> Target:
    """All devices of a kind, on all hosts; by default, of the best kind. Raises RuntimeError if there are none."""
    refuse_fork()
    found = jax.devices(kind)
    return Target(found[0].platform, tuple(found))


def _jax_default() -> Any:
    return jax.config.jax_default_device  # type: ignore[attr-defined]


def current() -> Target:
    """That of the enclosing `using`, or else JAX's default device if the user has set one, or else the best kind."""
    refuse_fork()
    if chosen := _choice.context.value:
        return chosen
    default = _jax_default()
    return _all(default) if default is None or isinstance(default, str) else Target(default.platform, (default,))


def is_open() -> bool:
    """Whether the user has left the choice of a device to us."""
    return _choice.context.value is None and _jax_default() is None


def devices() -> list[Any]:
    return list(current().devices)


def for_cpu() -> bool:
    """Whether to write the forms that are fast on a CPU."""
    return current().platform == "cpu"


def compiler() -> str:
    """The platform whose compiler gets the program, and whose options and faults therefore apply."""
    target = current()
    return target.devices[0].platform if target.devices else target.platform


def find(device: Device | Target) -> Target:
    """What the user has given as `device`."""
    if isinstance(device, Target):
        return device
    if isinstance(device, str) and (name := _NAME.fullmatch(device.lower())):
        found = _named(device, *name.groups())
    else:
        given = tuple(device) if isinstance(device, list | tuple) else (device,)
        if not given or not all(isinstance(own, jax.Device) for own in given):
            remedy = 'Give "cpu", "gpu" or "tpu", some of them as in "gpu:0" or "gpu:0,1", or devices of JAX.'
            raise ModelError(f"device cannot be {device!r}", None, remedy)
        found = Target(given[0].platform, given)  # type: ignore[union-attr]
    if len(set(found.devices)) < len(found.devices) or len({own.platform for own in found.devices}) > 1:
        raise ModelError(f"device must list different devices of one kind, not {device!r}")
    if not _local(found):
        raise ModelError(f"device {device!r} belongs to another process", None, "Give one of jax.local_devices().")
    return found


def _named(name: str, kind: str, numbers: str | None) -> Target:
    try:
        every = _all(kind)
    except RuntimeError as error:
        install = f'Install "jaxgibbs[{_EXTRAS[kind]}]" on a machine that has one. ' if kind in _EXTRAS else ""
        problem = f"device is {name!r}, but JAX finds no {kind} here; it uses the {_all().platform}"
        raise ModelError(problem, None, f"{install}If JAX_PLATFORMS is set, it must list it.") from error
    if numbers is None:
        return every
    positions, count = list(map(int, numbers.split(","))), len(every.devices)
    if max(positions) >= count:
        known = f"{kind}:0" + f" to {kind}:{count - 1}" * (count > 1)
        raise ModelError(f"device is {name!r}, but JAX finds only {known}")
    return Target(every.platform, tuple(every.devices[k] for k in positions))


def _local(target: Target) -> list[Any]:
    return [own for own in target.devices if own.process_index == own.client.process_index()]


def _if_present(name: str | None) -> Target | None:
    with contextlib.suppress(ModelError):
        return None if name is None else find(name)
    return None


def suited(loads: Iterable[Load], earlier: str | None = None) -> Target:
    """The target for some work: the one in use, or the `earlier` one if this machine has it, or the faster one.

    Work is counted, so the same call makes the same choice. The loads are only read if there is a choice to make.
    """
    if _choice.context.value is None and (kept := _if_present(earlier)):
        return kept
    best = current()
    if not is_open() or best.platform == "cpu" or jax.process_count() > 1:
        return best
    saved = sum(-(-load.lanes // _CORES) * load.elements - _LAUNCH * load.operations for load in loads)
    return best if saved > 0 else _if_present("cpu") or best


@contextlib.contextmanager
def using(device: Device | Target) -> Iterator[None]:
    """A scope in which this thread computes on the device. None changes nothing."""
    if device is None:
        yield
        return
    target = find(device)
    # Arrays that nothing else places go to JAX's default device.
    with _choice.context(target), jax.default_device(next(iter(_local(target)), None)):
        yield


def carried(task: Callable[[], _Result]) -> Callable[[], _Result]:
    """The task for another thread, with this thread's target."""
    chosen, default = _choice.context.value, _jax_default()

    def there() -> _Result:
        with _choice.context(chosen), jax.default_device(default):
            return task()

    return there
