"""The model's graph: what it holds, and that its drawing is legible."""

import itertools
import random
import re
from xml.etree import ElementTree

import pytest

import jaxgibbs as jg
from jaxgibbs.plots import drawing, layers

SVG = "{http://www.w3.org/2000/svg}"

STATES = """model {
  x[1] ~ dnorm(0, 1)
  for (t in 2:T) { mean[t] <- rho * x[t - 1]
                   x[t] ~ dnorm(mean[t], 1) }
  for (t in 1:T) { y[t] ~ dnorm(x[t], w[t]) T(low, ) }
  for (k in 1:0) { never[k] ~ dnorm(rho, 1) }
  rho ~ dunif(-1, 1)
  total <- sum(x[1:T]) / length(w)
}"""


def texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter(f"{SVG}text")]


def test_stacks_has_its_kinds_plates_and_arrows():
    graph = jg.examples.load("stacks_f").graph()
    kinds = {name: graph.nodes[name].kind for name in ("Y", "beta", "mu", "x")}
    assert kinds == {"Y": "observed", "beta": "unknown", "mu": "deterministic", "x": "data"}
    assert graph.nodes["z"].plates == graph.nodes["x"].plates == ("i in 1:N", "j in 1:p")
    assert {parent for parent, child in graph.edges if child == "Y"} == {"mu", "tau"}
    assert not {"N", "p", "i"} & set(graph.nodes)
    assert {"Y[i]", "dt", "i in 1:N", "observed"} <= set(texts(graph._repr_svg_()))
    assert len(re.findall(" -> ", graph.dot)) == graph.svg.count('class="arrow"') == len(graph.edges)
    assert graph.dot.count("subgraph cluster") == graph.svg.count('class="plate"') == 3
    assert graph.svg == jg.examples.load("stacks_f").graph().svg


def test_time_steps_missing_values_bounds_and_empty_loops():
    graph = jg.Model(STATES, {"T": 3, "y": [1, None, 2], "w": [1, 1, 1], "low": 0}).graph()
    assert set(graph.edges) == {
        *[("rho", "mean"), ("x", "mean"), ("mean", "x"), ("x", "total")],
        *[("x", "y"), ("w", "y"), ("low", "y")],
    }
    assert (graph.nodes["y"].kind, graph.nodes["x"].label) == ("partly observed", "x[t]")
    assert graph.svg.count('class="arrow"') == len(graph.edges)


def test_a_corner_constraint_does_not_hide_an_unknown():
    beta = jg.examples.load("alligators").graph().nodes["beta"]
    assert (beta.kind, beta.plates) == ("unknown", ("k in 2:K", "i in 2:I"))


def test_one_node_is_drawn_and_saved_by_suffix(tmp_path):
    graph = jg.Model("model { a ~ dnorm(0, 1) }").graph()
    graph.save(tmp_path / "g.SVG")
    graph.save(tmp_path / "g.dot")
    assert texts((tmp_path / "g.SVG").read_text()) == ["a", "dnorm", "unknown"]
    assert (tmp_path / "g.dot").read_text() == str(graph)
    with pytest.raises(jg.ModelError, match=r"\.svg or \.dot"):
        graph.save(tmp_path / "g.png")


def test_markup_in_labels_stays_text():
    label = 'a<b & "c" \\N'
    nodes = {"node": drawing.Node(label, "unknown", "", ("</text>",), "<script>")}
    assert {label, "</text>"} <= set(texts(drawing.to_svg(nodes, [("node", "node")])))
    assert r'"node" [label="a<b & \"c\" \\N"' in drawing.to_dot(nodes, [])


def overlap(a, b):
    return min(a[2], b[2]) > max(a[0], b[0]) and min(a[3], b[3]) > max(a[1], b[1])


def within(a, b):
    return b[0] < a[0] and b[1] < a[1] and a[2] < b[2] and a[3] < b[3]


@pytest.mark.parametrize("seed", range(12))
def test_forty_variables_never_overlap_and_plates_hold_only_their_own(seed):
    chance, half = random.Random(seed), layers.NODE_HEIGHT / 2
    nests = [(), (), ("i",), ("j",), ("i", "j"), ("i", "k"), ("i", "j", "k"), ("m", "n")]
    widths = {f"v{k}": chance.uniform(30, 120) for k in range(40)}
    plates = {name: chance.choice(nests) for name in widths}
    edges = [tuple(chance.sample(list(widths), 2)) for _ in range(50)]  # with cycles
    layout = layers.lay_out(widths, plates, edges, lambda title: 80)
    boxes = {n: (x - widths[n] / 2, y - half, x + widths[n] / 2, y + half) for n, (x, y) in layout.centres.items()}
    assert not any(overlap(a, b) for a, b in itertools.combinations(boxes.values(), 2))
    for path, plate in layout.plates.items():
        assert within(plate, (-1, -1, layout.width + 1, layout.height + 1))
        for name, box in boxes.items():
            assert within(box, plate) if plates[name][: len(path)] == path else not overlap(box, plate)
    for (outer, a), (inner, b) in itertools.combinations(sorted(layout.plates.items()), 2):
        assert within(b, a) if inner[: len(outer)] == outer else not overlap(a, b)
    assert {frozenset((route.upper, route.lower)) for route in layout.routes} == set(map(frozenset, edges))
    bends = [(x - 1, y - 1, x + 1, y + 1) for route in layout.routes for x, y in route.points[1:-1]]
    assert not any(overlap(bend, box) for bend in bends for box in boxes.values())


def test_a_graph_too_large_to_draw_still_has_dot():
    graph = jg.Model("model {" + "\n".join(f"a{k} ~ dnorm(0, 1)" for k in range(layers.MOST_NODES + 1)) + "}").graph()
    assert graph.dot.count("dnorm") == layers.MOST_NODES + 1
    with pytest.raises(jg.ModelError, match="too large to draw"):
        graph._repr_svg_()
