"""hierarchical-sigmoid on the GPU. A team takes a row's dot products together, and then shares out its steps."""

from typing import Any

from opcli.kernels import LANES
from opcli.kernels.primitives import (
    Matrix,
    any_of,
    cast,
    fma,
    lane,
    load,
    present,
    rank,
    store,
    team,
    team_barrier,
    total,
    type_of,
)
from opcli.kernels.scalars import team_sum
from opcli.ops.hierarchical_sigmoid.paths import (
    ENDED,
    LN2,
    AlongPaths,
    Model,
    Paths,
    Slopes,
    Tree,
    disagrees,
    slope,
    softplus_and_loss,
    write_path,
)
from opcli.ops.job import Block


def scores(i: int, tree: Tree, paths: Paths, model: Model, z: Matrix) -> bool:
    """Write the path, and z[i] without its bias. Two steps go at a time, so that more loads are in flight."""
    bad = write_path(i, tree, paths, 0)
    depth = z.shape[1]
    team_barrier()  # so that each thread sees the steps that the others wrote
    for j in range(0, depth, 2):
        first = paths.slots[i, j]
        second = paths.slots[i, min(j + 1, depth - 1)]
        if first < 0 and second < 0:
            continue
        a = b = cast(0, z)
        for c in range(rank() * LANES, model.x.shape[1], team() * LANES):
            features = load(model.x, i, c)
            a, b = fma(load(model.w, max(first, 0), c), features, a), fma(load(model.w, max(second, 0), c), features, b)
        one = team_sum(total(a))
        other = team_sum(total(b))
        if rank() == 0:
            z[i, j] = one
            if j + 1 < depth:
                z[i, j + 1] = other
    team_barrier()  # so that each thread sees the z that the first one wrote
    return bad


def biased(model: Model, slot: int, z: Any) -> Any:
    """As a vector, which the shared formulas take. The compiler drops the lanes that are not used."""
    return cast(z + model.bias[slot, 0] if present(model.bias) else z, model.x)


def forward(i: int, tree: Tree, paths: Paths, model: Model, out: Matrix, pre_out: Matrix) -> bool:
    real = type_of(out)
    bad = scores(i, tree, paths, model, pre_out)
    loss = real(0)
    for j in range(rank(), pre_out.shape[1], team()):
        softplus = term = real(LN2) if model.compat and paths.slots[i, j] == ENDED else real(0)
        if paths.slots[i, j] >= 0:
            z = biased(model, paths.slots[i, j], pre_out[i, j])
            both = softplus_and_loss(z, cast(paths.bits[i, j], out) == 1)
            softplus, term = lane(both[0], 0), lane(both[1], 0)
        pre_out[i, j] = softplus
        loss += term
    loss = team_sum(loss)
    if rank() == 0:
        out[i, 0] = loss
    return bad


def gradient(i: int, tree: Tree, paths: Paths, model: Model, slopes: Slopes) -> bool:
    dz = slopes.dz
    bad = scores(i, tree, paths, model, dz)
    for j in range(rank(), dz.shape[1], team()):
        if paths.slots[i, j] >= 0:
            z = biased(model, paths.slots[i, j], dz[i, j])
            stored = cast(slopes.stored[i, j], dz) if present(slopes.stored) else z
            bad |= present(slopes.stored) and any_of(disagrees(z, stored, slopes))
            dz[i, j] = lane(slope(z, stored, cast(paths.bits[i, j], dz) == 1, slopes, i, model.compat), 0)
    team_barrier()  # so that each thread sees the slopes of all the steps
    for c in range(rank() * LANES, slopes.dx.shape[1], team() * LANES):
        sums = cast(0, dz)
        for j in range(dz.shape[1]):
            if paths.slots[i, j] >= 0:
                sums = fma(dz[i, j], load(model.w, paths.slots[i, j], c), sums)
        store(slopes.dx, i, c, sums)
    return bad


class Forward(AlongPaths):
    def __call__(self, block: Block) -> None:
        shape = len(block.rows), self.plan["L"]
        pre_out = block["PreOut"] if "PreOut" in block else self.launcher.empty(shape, self.plan.dtype)  # z lies there
        tree, model = self.unpack(block)
        args = tree, self.room_for_paths(block), model, block["Out"], pre_out
        self.launcher.run_rows(forward, len(block.rows), (block["X"], block["W"]), *args, steps=2)


class Gradient(AlongPaths):
    def __call__(self, block: Block) -> None:
        tree, model = self.unpack(block)
        paths = self.room_for_paths(block)
        slopes = self.room_for_slopes(block)
        rows = model.x, model.w, slopes.dx
        self.launcher.run_rows(gradient, len(block.rows), rows, tree, paths, model, slopes, steps=2)
        self.add(paths, slopes.dz, model.x)
