"""K-ary trees, and the double binary tree.

A k-ary tree is laid out like a heap. A rank's *node* is its distance from the root, counting
upwards and wrapping round. The children of node i are the nodes ki + 1 to ki + k. The tree's depth
d is about log_k(p).

The double tree is two binary trees over the same ranks, each of which all-reduces one half of the
message. Both are numbered in order, as shown for 12 nodes. A node's *level* is its number of
trailing zero bits.

    level 4   0-------------------------------.
    level 3                   .---------------8-------.
    level 2           .-------4-------.               |
    level 1       .---2---.       .---6---.       .---10--.
    level 0       1       3       5       7       9       11

Odd nodes are leaves. The second tree gives the odd nodes to the even ranks, so a rank that has
children in one tree has none in the other, and all ranks' links carry about the same load. (When
p is odd, rank 0 has one child in each.)
"""

from collections import defaultdict
from collections.abc import Callable, Iterator

from hpccoll.schedules.steps import (
    WHOLE,
    Complexity,
    Position,
    Receive,
    Reduce,
    Round,
    Send,
    Step,
    ceil_log2,
    chunk,
)

# Of the double tree
TREE_COUNT = 2
_ROOT = 0
_MOST_CHILDREN = 2
_MOST_LINKS = 4  # a parent in each tree, and two children in one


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


def double_tree(position: Position) -> Iterator[Round]:
    """Reduce up both trees at once, then broadcast down both at once.

    Steps: 2 ceil(log2(p)). Bytes: 2n.
    Source: Sanders, Speck and Träff, "Two-tree algorithms for full bandwidth broadcast, reduction
    and scan" (2009). The trees are NCCL's.
    """
    size = position.size

    def unchanged(index: int) -> int:
        return index

    def mirrored(index: int) -> int:
        return size - 1 - index

    def shifted(node: int) -> int:
        return (node + 1) % size

    first = _timetable(position.rank, size, unchanged, chunk(0))
    if size % 2 == 0:
        second = _timetable(mirrored(position.rank), size, mirrored, chunk(1))
    else:  # a mirror would leave the odd ranks as leaves
        second = _timetable((position.rank - 1) % size, size, shifted, chunk(1))

    # Both trees keep one clock, and both ends of a message name the same tick. So the trees
    # advance together, and cannot wait for each other in a cycle.
    steps_at: dict[int, Round] = defaultdict(list)
    for tick, step in (*first, *second):
        steps_at[tick].append(step)
    for tick in sorted(steps_at):
        yield steps_at[tick]


def double_tree_complexity(size: int, arity: int) -> Complexity:
    height = _level(_ROOT, size)
    return Complexity(
        rounds=2 * height,
        traffic=min(size, _MOST_LINKS) / TREE_COUNT,
        reduced=min(size - 1, _MOST_CHILDREN) / TREE_COUNT,
    )


def _timetable(
    node: int, size: int, rank_of: Callable[[int], int], half: range
) -> Iterator[tuple[int, Step]]:
    """One node's steps in one tree, each with its tick.

    A parent on level l hears from its children at tick l, and answers them as many ticks before
    the end.
    """
    end = 2 * _level(_ROOT, size) + 1

    if children := [rank_of(child) for child in _in_order_children(node, size)]:
        level = _level(node, size)
        yield level, Reduce((rank_of(node), *children), half)
        for child in children:
            yield end - level, Send(child, half)

    if node != _ROOT:
        parent = _in_order_parent(node, size)
        level = _level(parent, size)
        yield level, Send(rank_of(parent), half)
        yield end - level, Receive(rank_of(parent), half)


def _level(node: int, size: int) -> int:
    if node == _ROOT:
        return ceil_log2(size)
    lowest_bit = node & -node
    return lowest_bit.bit_length() - 1


def _in_order_parent(node: int, size: int) -> int:
    """Of the two nearest nodes on higher levels, the lower one that exists."""
    reach = 1 << _level(node, size)
    before, after = node - reach, node + reach
    if after < size and _level(after, size) < _level(before, size):
        return after
    return before


def _in_order_children(node: int, size: int) -> list[int]:
    reach = (1 << _level(node, size)) // 2
    children = []
    if reach > 0 and node != _ROOT:
        children.append(node - reach)
    while node + reach >= size:  # the right subtree is cut short, so its top is further down
        reach //= 2
    if reach > 0:
        children.append(node + reach)
    return children
