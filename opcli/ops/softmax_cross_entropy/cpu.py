"""softmax-cross-entropy on the CPU."""

from opcli.host import Array
from opcli.kernels import LANES
from opcli.kernels.launch import Threads
from opcli.kernels.ranking import Metrics
from opcli.kernels.signature import scratch
from opcli.kernels.softmax import Slopes
from opcli.ops.job import Block
from opcli.ops.metrics import has_metrics
from opcli.ops.plan import Plan
from opcli.ops.softmax_cross_entropy import cpu_metrics, portable
from opcli.ops.softmax_cross_entropy.cpu_one_label import NARROW, TILE, Tile, gradient_from_label, loss_from_label
from opcli.ops.softmax_cross_entropy.portable import Softmax

__all__ = ["Forward", "Gradient", "Softmax"]
MOST_KEPT = 1 << 18  # classes, whose exponentials stay in a core's cache


def _tile(plan: Plan, wide: int) -> Tile:
    """`wide` is the room for the terms of a row that is not narrow."""
    terms = (TILE, plan["K"]) if plan["K"] <= NARROW else (1, wide)
    return Tile(scratch(1, TILE, plan.dtype), scratch(*terms, plan.dtype))


def _has_one_label(plan: Plan) -> bool:
    return not plan.attrs["soft_label"] and plan["NT"] == 1


def _forward_tile(plan: Plan) -> Tile | None:
    """None if the job has to go the general way."""
    is_plain = _has_one_label(plan) and not plan.attrs["label_smoothing"] and not (has_metrics(plan) or plan.compat)
    return _tile(plan, 0) if is_plain and plan["K"] < 2**31 else None


def _gradient_tile(plan: Plan) -> Tile | None:
    return _tile(plan, plan["K"]) if _has_one_label(plan) and plan["K"] <= MOST_KEPT else None


class Forward(portable.Forward):
    launcher: Threads

    def with_metrics(self, block: Block, metrics: Metrics) -> None:
        x = block["Logits"]
        if x.shape[1] > cpu_metrics.MOST_CLASSES:
            return super().with_metrics(block, metrics)
        args = x, block.targets, block["Loss"], metrics, scratch(x.shape[1] + 2, LANES, self.plan.dtype)
        self.launcher.run(cpu_metrics.short_rows, len(x), 256 + 32 * x.shape[1], *args)

    def __call__(self, block: Block) -> None:
        x = block["Logits"]
        if (tile := self.plan.kept[_forward_tile]) is None:
            return super().__call__(block)
        self.launcher.run(loss_from_label, len(x), 256 + 8 * x.shape[1], x, block.targets, block["Loss"], tile)


class Gradient(portable.Gradient):
    def with_hard_labels(self, x: Array, block: Block, slopes: Slopes) -> None:
        if (tile := self.plan.kept[_gradient_tile]) is None:
            return super().with_hard_labels(x, block, slopes)
        self.launcher.run(gradient_from_label, len(x), 256 + 12 * x.shape[1], x, block.targets, slopes, tile)
