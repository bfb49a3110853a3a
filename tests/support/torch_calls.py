"""Every call of torch.distributed, each checked against what one process computes.

Any rank can make any other's input, so the reference needs no communication.
"""

import functools
import itertools
import warnings

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from hpccoll.interop.torch.backend import UNPACKED_FROM_BYTES

LONG = UNPACKED_FROM_BYTES + 3  # in elements, so that any dtype is beyond the threshold
REFERENCES = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}
DTYPES = (torch.uint8, torch.int64, torch.bfloat16, torch.float32, torch.complex64)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class Calls:
    """The calls on one group, of one dtype, blocking or not."""

    def __init__(self, group, dtype, async_op):
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.ranks, self.root = range(self.size), self.size - 1
        self.group, self.dtype, self.async_op = group, dtype, async_op

    def of(self, rank, *shape):
        """Small integers, whose sums are exact in every dtype."""
        generator = torch.Generator().manual_seed(rank)
        return torch.randint(1, 6, shape, generator=generator).to(self.dtype)

    def blank(self, *shape):
        return torch.zeros(shape, dtype=self.dtype)

    def total(self, *shape):
        return functools.reduce(torch.add, (self.of(rank, *shape) for rank in self.ranks))

    def run(self, call, *arguments, **options):
        work = call(*arguments, **options, group=self.group, async_op=self.async_op)
        if self.async_op:
            assert work.wait()
            assert work.is_completed()

    def check_elementwise(self):
        for shape in [(), (0,), (5, 3), (LONG,)]:
            x = self.of(self.rank, *shape)
            self.run(dist.all_reduce, x)
            assert_equal(x, self.total(*shape))

            x = self.of(self.rank, *shape)
            self.run(dist.reduce, x, group_dst=self.root)
            is_root = self.rank == self.root
            assert_equal(x, self.total(*shape) if is_root else self.of(self.rank, *shape))

            x = self.of(self.rank, *shape)
            self.run(dist.broadcast, x, group_src=self.root)
            assert_equal(x, self.of(self.root, *shape))

        x, expected = self.of(self.rank, 4, 3), self.of(self.rank, 4, 3)
        self.run(dist.all_reduce, x[:, 1])
        expected[:, 1] = self.total(4, 3)[:, 1]
        assert_equal(x, expected)
        self.run(dist.barrier)

    def check_single_tensors(self):
        size, rank = self.size, self.rank
        for shape in [(), (2, 3), (LONG,)]:
            stacked = torch.stack([self.of(each, *shape) for each in self.ranks])
            for out in (self.blank(size, *shape), self.blank(stacked.numel())):
                self.run(dist.all_gather_single, out, self.of(rank, *shape))
                assert_equal(out.view(stacked.shape), stacked)
            in_place = self.blank(size, *shape)
            in_place[rank] = stacked[rank]
            self.run(dist.all_gather_single, in_place, in_place[rank])
            assert_equal(in_place, stacked)

            x = self.of(rank, size, *shape)
            for given in (x, x.view(-1), x.view(1, -1)):
                out = self.blank(*shape)
                self.run(dist.reduce_scatter_single, out, given)
                assert_equal(out, self.total(size, *shape)[rank])

            out = self.blank(size, *shape)
            self.run(dist.all_to_all_single, out, x)
            assert_equal(out, torch.stack([self.of(r, size, *shape)[rank] for r in self.ranks]))

        def piece(source, dest):
            return self.of(source * size + dest, (source + 2 * dest) % 3, 2)

        xs, expected = [piece(rank, r) for r in self.ranks], [piece(r, rank) for r in self.ranks]
        out = torch.zeros_like(torch.cat(expected))
        rows = [[len(each) for each in pieces] for pieces in (expected, xs)]
        self.run(dist.all_to_all_single, out, torch.cat(xs), *rows)
        assert_equal(out, torch.cat(expected))
        outs = list(map(torch.zeros_like, expected))
        self.run(dist.all_to_all, outs, xs)
        assert_equal(outs, expected)

    def check_lists(self):
        rank, is_root = self.rank, self.rank == self.root
        for length, step in itertools.product((0, 3, LONG), (0, 1)):
            shapes = [(length + step * each, 2) for each in self.ranks]
            expected = [self.of(each, *shapes[each]) for each in self.ranks]
            outs = [self.blank(*reversed(shape)).T for shape in shapes]
            self.run(dist.all_gather, outs, expected[rank])
            assert_equal(outs, expected)

            xs = [self.of(rank, *shape) for shape in shapes]
            for out in (self.blank(*shapes[rank]), xs[rank]):
                self.run(dist.reduce_scatter, out, xs)
                assert_equal(out, self.total(*shapes[rank]))

            out = self.blank(*shapes[rank])
            self.run(dist.scatter, out, expected if is_root else None, group_src=self.root)
            assert_equal(out, expected[rank])

            if step == 0:
                outs = list(map(torch.zeros_like, expected)) if is_root else None
                self.run(dist.gather, expected[rank], outs, group_dst=self.root)
                assert_equal(outs, expected if is_root else None)

    def check_coalesced(self):
        rank, size, lengths = self.rank, self.size, (1, 4)

        def coalescing(device=None):
            return dist._coalescing_manager(self.group, device, async_ops=self.async_op)

        for device in (None, torch.device("cpu")):
            xs = [self.of(rank, n) for n in lengths]
            with coalescing(device) as manager:
                for x in xs:
                    dist.all_reduce(x, group=self.group)
            manager.wait()
            assert_equal(xs, [self.total(n) for n in lengths])

        outs = [self.blank(size, n) for n in lengths]
        with coalescing() as manager:
            for out, n in zip(outs, lengths, strict=True):
                dist.all_gather_single(out, self.of(rank, n), group=self.group)
        manager.wait()
        assert_equal(outs, [torch.stack([self.of(r, n) for r in self.ranks]) for n in lengths])

        outs = [self.blank(n) for n in lengths]
        with coalescing() as manager:
            for out, n in zip(outs, lengths, strict=True):
                dist.reduce_scatter_single(out, self.of(rank, size, n), group=self.group)
        manager.wait()
        assert_equal(outs, [self.total(size, n)[rank] for n in lengths])

        outs = [[self.blank(n) for n in lengths] for _ in self.ranks]
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            xs = [self.of(rank, n) for n in lengths]
            pending = dist.all_gather_coalesced(outs, xs, self.group, self.async_op)
        if self.async_op:
            pending.wait()
        assert_equal(outs, [[self.of(r, n) for n in lengths] for r in self.ranks])

    def check_messages(self):
        after, before = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        for length in (0, 3, LONG):
            x, out = self.of(self.rank, length), self.blank(length)
            ring = [
                dist.P2POp(dist.isend, x, group=self.group, tag=7, group_peer=after),
                dist.P2POp(dist.irecv, out, group=self.group, tag=7, group_peer=before),
            ]
            for work in dist.batch_isend_irecv(ring):
                work.wait()
            assert_equal(out, self.of(before, length))

            if self.rank == 0 and self.root != 0:
                dist.send(x, group=self.group, group_dst=self.root)
            elif self.rank == self.root != 0:
                sender = dist.recv(out, group=self.group, group_src=0)
                assert sender == dist.get_process_group_ranks(self.group)[0]
                assert_equal(out, self.of(0, length))

    def check_ops(self):
        """The dtype is an integer."""
        xs = [self.of(rank, 6) for rank in self.ranks]
        for op, reference in REFERENCES.items():
            x = xs[self.rank].clone()
            self.run(dist.all_reduce, x, op)
            assert_equal(x, functools.reduce(reference, xs))

        total = self.total(self.size, 2).double()
        for op, factor in [(ReduceOp.AVG, 1 / self.size), (ReduceOp.PREMUL_SUM(0.25), 0.25)]:
            x, out = self.of(self.rank, self.size, 2).double(), torch.zeros(2).double()
            self.run(dist.reduce_scatter_single, out, x, op)
            self.run(dist.all_reduce, x, op)
            torch.testing.assert_close([out, x], [total[self.rank] * factor, total * factor])

    def check_objects(self):
        everyone = [{"rank": "x" * rank} for rank in self.ranks]
        own, is_root = everyone[self.rank], self.rank == self.root
        found = [None] * self.size
        dist.all_gather_object(found, own, self.group)
        assert found == everyone
        found = [None] * self.size if is_root else None
        dist.gather_object(own, found, group=self.group, group_dst=self.root)
        assert found == (everyone if is_root else None)
        found = [own]
        dist.broadcast_object_list(found, group=self.group, group_src=self.root)
        assert found == [everyone[self.root]]
        given = everyone if is_root else None
        dist.scatter_object_list(found, given, group=self.group, group_src=self.root)
        assert found == [own]


def check_every_call(group, dtypes=DTYPES):
    for async_op in (False, True):
        for dtype in dtypes:
            calls = Calls(group, dtype, async_op)
            calls.check_elementwise()
            calls.check_single_tensors()
            calls.check_lists()
            calls.check_coalesced()
            calls.check_messages()
        Calls(group, torch.int64, async_op).check_ops()
    Calls(group, None, async_op=False).check_objects()
