"""What a vector's entries stand for: the students, the teachers, or neither."""

import functools

from sgdlimit.problem.formulas.tree import Call, Formula, Symbol, nodes
from sgdlimit.problem.language.graph import Graph


def _named(graph: Graph, name: str, size: int, is_of_teachers: bool) -> tuple[str, ...]:
    if size == graph.k and (is_of_teachers or size != graph.p):
        return ("teacher",)
    return ("student",) if size == graph.p else (f"{name}_entry",)


def _is_a_vector(formula: Formula) -> bool:
    """Whether it is written as one, though it may have only one entry."""
    vectors: set[Formula] = {Symbol("teacher_second", formula.size)}
    for node in nodes([formula]):
        match node:
            case Call("sum" | "largest" | "index"):
                pass
            case Call(name, operands) if name in ("vector", "ones") or vectors & set(operands):
                vectors.add(node)
    return formula in vectors


@functools.lru_cache(maxsize=1024)
def of_variable(graph: Graph, name: str) -> tuple[str, ...]:
    """Its dimension in results. A number has none."""
    first = graph.first_values[name]
    if first.size == 1 and not (_is_a_vector(first) and 1 in (graph.p, graph.k)):
        return ()
    is_of_teachers = bool(graph.lines[f"{name}(0)"].symbols & {"k", "teacher_second"})
    return _named(graph, name, first.size, is_of_teachers)


def of_measure(graph: Graph, name: str) -> tuple[str, ...]:
    line = graph.line(name)
    is_of_teachers = line.symbols & {"h", "z"} == {"z"}
    return _named(graph, name, line.size, is_of_teachers) if line.size > 1 else ()


@functools.lru_cache(maxsize=1024)
def treats_students_alike(graph: Graph) -> bool:
    """Whether swapping two students, with their variables, only swaps their steps."""
    own = [x for x in graph.first_values if of_variable(graph, x) == ("student",)]
    of_students: set[Formula] = {Symbol(name, graph.p) for name in ("h", "norm2", *own)}
    labelled: set[Formula] = set()  # Other vectors whose entries differ.
    for node in nodes(graph.step):
        operands = node.operands if isinstance(node, Call) else ()
        name = node.name if isinstance(node, Call) else ""
        reads_students = node in of_students or not of_students.isdisjoint(operands)
        reads_labelled = not labelled.isdisjoint(operands)
        if node in graph.overlaps or (reads_students and (reads_labelled or name == "index")):
            return graph.p == 1
        if node.size > 1 and reads_students:
            of_students.add(node)
        elif node.size > 1 and (reads_labelled or name in ("", "vector")):
            labelled.add(node)
    results = (
        graph.dw,
        *(graph.changes.get(x) for x in own),
        "decay" in graph and graph.line("decay"),
    )
    others = (x for name, x in graph.changes.items() if name not in own)
    return labelled.isdisjoint(results) and of_students.isdisjoint([*others, graph.shift])
