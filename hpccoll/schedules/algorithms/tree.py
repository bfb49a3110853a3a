"""K-ary trees, laid out like a heap.

A rank's *node* is its distance from the root, counting upwards and wrapping round. The children
of node i are the nodes ki + 1 to ki + k. The tree's depth d is about log_k(p).
"""

from collections.abc import Iterator

from hpccoll.schedules.steps import WHOLE, Complexity, Position, Receive, Reduce, Round, Send


def all_reduce(position: Position) -> Iterator[Round]:
    """Reduce up the tree to rank 0, then broadcast down it.

    Steps: 2d. Bytes: (k + 1)n.
    Source: MPICH's tree all-reduce.
    """
    rooted_at_zero = position._replace(root=0)
    yield from reduce(rooted_at_zero)
    yield from broadcast(rooted_at_zero)


def all_reduce_complexity(size: int, arity: int) -> Complexity:
    upwards = reduce_complexity(size, arity)
    # Node 1 has a parent as well as children, which can make it busier than the root.
    links_of_first_child = 1 + len(_child_nodes(1, size, arity))
    return Complexity(
        rounds=2 * upwards.rounds,
        traffic=max(upwards.traffic, links_of_first_child),
        reduced=upwards.reduced,
    )


def reduce(position: Position) -> Iterator[Round]:
    """Combine the children's totals with this rank's value, and pass that to the parent.

    Steps: d. Bytes: kn.
    Source: MPICH's k-ary tree reduce.
    """
    if children := _children(position):
        yield [Reduce((position.rank, *children), WHOLE)]
    if position.rank != position.root:
        yield [Send(_parent(position), WHOLE)]


def reduce_complexity(size: int, arity: int) -> Complexity:
    depth = _depth(size, arity)
    fan_in = len(_child_nodes(0, size, arity))
    return Complexity(rounds=depth, traffic=fan_in, reduced=fan_in)


def broadcast(position: Position) -> Iterator[Round]:
    """Take the message from the parent, and pass it to the children.

    Steps: d. Bytes: kn.
    Source: MPICH's k-ary tree broadcast.
    """
    if position.rank != position.root:
        yield [Receive(_parent(position), WHOLE)]
    yield [Send(child, WHOLE) for child in _children(position)]


def broadcast_complexity(size: int, arity: int) -> Complexity:
    return reduce_complexity(size, arity)._replace(reduced=0)


def _parent(position: Position) -> int:
    parent_node = (_node(position) - 1) // position.arity
    return _rank(parent_node, position)


def _children(position: Position) -> list[int]:
    child_nodes = _child_nodes(_node(position), position.size, position.arity)
    return [_rank(node, position) for node in child_nodes]


def _child_nodes(node: int, size: int, arity: int) -> range:
    first = arity * node + 1
    return range(first, min(first + arity, size))


def _depth(size: int, arity: int) -> int:
    if arity == 1:
        return size - 1
    depth = 0
    node = size - 1  # no node is deeper than the last
    while node > 0:
        node = (node - 1) // arity
        depth += 1
    return depth


def _node(position: Position) -> int:
    return (position.rank - position.root) % position.size


def _rank(node: int, position: Position) -> int:
    return (node + position.root) % position.size
