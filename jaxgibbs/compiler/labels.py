"""Names the cells along each axis: in `u[lake[i]]`, the cells of `u` are the lakes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from jaxgibbs.compiler.plates import Axis, Plate, Plates

Labels = tuple[str, ...]


def axis_labels(
    plates: Plates, levels: Mapping[str, Labels], given: Mapping[Axis, Labels], shapes: Mapping[str, tuple[int, ...]]
) -> dict[Axis, Labels]:
    """The labels of the axes of arrays with these `shapes`. Cells beyond the last label go by their numbers.

    `levels` are those of the variables that are text, and `given` the labels with which axes of data came.
    """
    found: dict[Plate, Labels | None] = {}
    for axis, labels in given.items():
        found[plates.of_axis(*axis)] = _longer(found.get(plates.of_axis(*axis), ()), labels)
    coded: dict[Plate, Labels | None] = {}
    for name, labels in levels.items():
        if plate := plates.of_values(name):
            coded[plate] = _longer(coded.get(plate, ()), labels)
    found |= {plate: _longer(labels, found.get(plate) or ()) for plate, labels in coded.items()}
    # A loop passes labels on to the arrays that only it reads. It may also give priors to as many unrelated slopes,
    # which the model then reads as b[1] or b[].
    offered: dict[Plate, set[Labels | None]] = defaultdict(set)
    for plate, own in found.items():
        for other in {other for loop in plate.loops for other in plates.of_loop(loop)}:
            if not other.codes and plates.read_whole.isdisjoint(other.axes):
                offered[other].add(own)
    result = dict(given)
    for name, shape in shapes.items():
        for position, size in enumerate(shape):
            plate = plates.of_axis(name, position)
            if plate in found:
                own = _padded(found[plate] or (), size)
                own = own[:size] if size == plate.size else own  # a category may list levels that have no cell
            else:
                own = next(iter(offered[plate])) if len(offered[plate]) == 1 else None
            if own and len(own) == size:
                result[name, position] = own
    return result


def _longer(first: Labels | None, second: Labels) -> Labels | None:
    """None if they disagree, as the columns y1, y2 and x1, x2 of two wide tables do."""
    if first is None or first[: len(second)] != second[: len(first)]:
        return None
    return max(first, second, key=len)


def _padded(labels: Labels, size: int) -> Labels:
    if not 0 < len(labels) < size:
        return labels
    numbers, taken = map(str, range(len(labels) + 1, size + 1)), set(labels)
    return (*labels, *(f"#{number}" if number in taken else number for number in numbers))
