"""Its passes, in NumPy."""

import numpy as np

from opcli.ops.job import Pass

LOOKUPS = ("A", "I", "X"), ("B", "J", "Y")


def slots(job, table, indices):
    return job.table_rows[table].searchsorted(indices[:, 0]) if table in job.table_rows else indices[:, 0]


def slabs(block, summing):
    for u, v in zip(block["U"].slabs(summing), block["V"].slabs(summing), strict=True):
        assert (u.first, len(u.values)) == (v.first, len(v.values))
        yield u, v, block["X"] @ u.values.T, block["Y"] @ v.values.T


class Forward(Pass):
    def __call__(self, block):
        looked_up = (block[table][slots(self.job, table, block[ids])] * block[rows] for table, ids, rows in LOOKUPS)
        terms = [*looked_up, *(xu * yv for _, _, xu, yv in slabs(block, False))]
        block["Out"][:, 0] = sum(term.sum(1) for term in terms)


class Gradient(Pass):
    def prepare(self):
        self.sums = {name: np.zeros((self.job.rows_held(name), self.plan.inputs[name].width)) for name in "AB"}

    def __call__(self, block):
        dy = block["Out@GRAD"]
        for table, ids, rows in LOOKUPS:
            np.add.at(self.sums[table], slots(self.job, table, block[ids]), dy * block[rows])
        for u, v, xu, yv in slabs(block, True):
            u.sums[...] += (dy * yv).T @ block["X"]
            v.sums[...] += (dy * xu).T @ block["Y"]

    def finish(self):
        return {f"{name}@GRAD": sums for name, sums in self.sums.items()}
