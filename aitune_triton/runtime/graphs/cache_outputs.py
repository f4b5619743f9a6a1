"""Finds, in a contract, the outputs that go into a library's cache, such as Transformers' `DynamicCache`."""

from collections.abc import Iterator

from ..specs import Contract, Node


def cache_outputs_of(contract: Contract) -> set[str]:
    """Returns the outputs that go only into objects of a library's classes, which the user's code does not reshape."""
    outcome, first_output = contract.outcome, len(contract.tensor_names)
    classes = [node[1].partition(":")[0] for node in _nodes(contract.signature[0], "object")]
    in_cache, elsewhere = set[int](), {node[1] for node in _nodes(outcome.result, "tensor")}
    for place, content in outcome.rewritten_objects:
        is_librarys = classes[place] not in ("builtins", "collections", "types", *contract.reads.homes)
        (in_cache if is_librarys else elsewhere).update(node[1] for node in _nodes(content, "tensor"))
    return {outcome.outputs[place - first_output][0] for place in in_cache - elsewhere if place >= first_output}


def _nodes(tree: object, kind: str) -> Iterator[Node]:
    """Yields the nodes of one kind, in the order in which they were made."""
    if isinstance(tree, tuple):
        if tree[:1] == (kind,) and not isinstance(tree[1], tuple):  # Not an argument or a key that is named so.
            yield tree
        for member in tree:
            yield from _nodes(member, kind)
