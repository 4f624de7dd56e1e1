"""Ports in NumPy, which compute in float32 as real ones do. Each takes the name of one bug to plant, or "" for none."""

from itertools import pairwise

import numpy as np

import opcli
from opcli.ops.sample_logits.reference import sample

F = np.float32


def serial(terms):
    return np.cumsum(terms, 0, F)[-1] if len(terms) else np.zeros(terms.shape[1:], F)


def pairwise_sum(terms):
    return np.ascontiguousarray(terms.T).sum(-1, F).T


def shuffled(terms):
    return serial(np.random.default_rng(0).permutation(terms))


def tol(values):
    return np.where(np.isinf(values), np.copysign(F(1e20), values), values)


def scatter(shape, rows, terms, add, bug):
    table = np.zeros(shape, F)
    if bug == "loses a repeated index":
        table[rows] += terms
    else:
        order = np.argsort(rows, kind="stable")
        for group in np.split(order, np.flatnonzero(np.diff(rows[order])) + 1) if len(rows) else ():
            table[rows[group[0]]] = add(terms[group])
    return table


def pool(t, attrs, grad, add, bug):
    x, offsets, kind = t["X"], t[max(name for name in t if name.startswith("X@LOD"))], attrs["pooltype"]
    out, index = np.zeros((len(offsets) - 1, x.shape[1]), F), np.full((len(offsets) - 1, x.shape[1]), -1)
    dx, columns = np.zeros_like(x), np.arange(x.shape[1])
    for s, (begin, end) in enumerate(pairwise(offsets[:1025] if bug == "stops at 1,024 sequences" else offsets)):
        count = end - begin
        if count == 0:
            out[s] = {"gives 0 for an empty sequence": 0, "leaves a stale row": out[s - 1]}.get(
                bug, attrs.get("pad_value", 0)
            )
            continue
        end -= count % 32 if bug == "loses the tail of a tile of rows" and count > 32 else 0
        rows = x[begin : min(end, begin + 4096) if bug == "stops at 4,096 rows" else end]
        if kind in ("MAX", "FIRST", "LAST"):
            keys = np.where(np.isnan(rows), -np.inf, rows) if bug == "skips NaN" else rows
            best = len(rows) - 1 - keys[::-1].argmax(0) if bug == "takes the last of ties" else keys.argmax(0)
            chosen = {"MAX": best, "FIRST": 0 * columns, "LAST": 0 * columns + len(rows) - 1}[kind]
            out[s], index[s] = rows[chosen, columns], begin + chosen
            if kind == "MAX" and bug in ("starts a maximum at 0", "starts a maximum at -1e20"):
                out[s] = np.maximum(out[s], F(bug.split()[-1]))
            dx[index[s], columns] = t["Out@GRAD"][s]
        else:
            size = F(count) + F(1e-3 if bug == "adds an epsilon to the length" else 0)
            size = F(np.uint16(count)) if bug == "counts rows in 16 bits" else size
            divisor = {"SUM": F(1), "AVERAGE": size, "SQRT": np.sqrt(size)}[kind]
            out[s] = (np.cumsum(rows, 0, np.float16)[-1] if bug == "sums in float16" else add(rows)) / divisor
            dx[begin:end] = t["Out@GRAD"][s] / (1 if bug == "forgets the gradient's divisor" else divisor)
    if bug == "loses the tail of a tile of columns" and x.shape[1] > 128:
        out[:, x.shape[1] // 128 * 128 :] = 0
    index = index.astype(np.uint16).astype(int) | (index >> 63) if bug == "keeps a row's number in 16 bits" else index
    return {"X@GRAD": dx} if grad else {"Out": out} | ({"MaxIndex": index} if kind == "MAX" else {})


def softmax(t, attrs, grad, add, bug):
    x, labels, rows = t["Logits"], t["Label"], np.arange(len(t["Label"]))[:, None]
    labels = (
        labels % 2**16
        if bug == "keeps a label in 16 bits"
        else labels[:, :1]
        if bug == "uses the first label alone"
        else labels
    )
    top = {"subtracts no maximum": x[:, :1] * 0, "takes the maximum of 1,024 columns": x[:, :1024]}.get(bug, x).max(
        1, keepdims=True
    )
    top = np.maximum(top, 0) if bug == "starts a maximum at 0" else top
    terms = np.exp(x - top)
    terms = np.where(terms < 1e-4, F(0), terms) if bug == "flushes small terms" else terms
    kept = x.shape[1] // 256 * 256 if bug == "loses the tail of a tile" and x.shape[1] > 256 else None
    total = add(terms[:, :kept].T)[:, None]
    if not grad:
        if bug == "takes the log of the softmax":
            return {"Loss": -np.log(terms[rows, labels] / total).mean(1, keepdims=True)}
        return {"Loss": top + np.log(total) - x[rows, labels].mean(1, keepdims=True)}
    dx = terms / total
    if bug == "loses a repeated index":
        dx[rows, labels] -= F(1 / labels.shape[1])
    else:
        np.subtract.at(dx, (rows, labels), F(1 / labels.shape[1]))
    return {"Logits@GRAD": dx * t["Loss@GRAD"]}


def cross_entropy(t, attrs, grad, add, bug):
    at = np.arange(len(t["X"]))[:, None], t["Label"] % 2**16 if bug == "keeps a label in 16 bits" else t["Label"]
    p = t["X"][at] + F(1e-12 if bug == "adds an epsilon" else 0)
    p = np.maximum(p, F(1e-20)) if bug == "clamps the probability" else p
    dx = np.full_like(t["X"], 1e-6 if bug == "leaves a stale buffer" else 0)
    dx[at] = -tol(t["Y@GRAD"] / p)
    loss = -np.log(p) if bug == "lets an infinity through" else -tol(np.log(p))
    loss[2048 if bug == "stops at 2,048 rows" else len(loss) :] = 0
    return {"X@GRAD": dx} if grad else {"Y": loss}


def tree(t, attrs, grad, add, bug):
    if "PathTable" in t:
        nodes, bits = t["PathTable"], t["PathCode"]
    else:
        shifted = (t["Label"] + attrs["num_classes"]) >> np.arange((attrs["num_classes"] - 1).bit_length())
        nodes, bits = (shifted >> 1) - 1, shifted & 1
    live = (nodes >= 0) & (np.arange(nodes.shape[1]) < (64 if bug == "stops at 64 steps" else 999))
    row, node, bit = (
        np.nonzero(live)[0],
        nodes[live] % (2**16 if bug == "keeps a node in 16 bits" else 2**62),
        bits[live].astype(F),
    )
    products = (t["W"][node] * t["X"][row])[:, : 1024 if bug == "stops at 1,024 columns" else None]
    raw = add(products.T) + (t["Bias"][node, 0] if "Bias" in t and bug != "forgets the bias" else F(0))
    z = raw if bug == "does not clip" else raw.clip(-40, 40)
    if not grad:
        pre_out, losses = np.full((2, *live.shape), np.log(2) if bug == "counts unused steps" else 0, F)
        pre_out[live], losses[live] = np.logaddexp(F(0), z), np.logaddexp(F(0), (1 - 2 * bit) * z)
        if bug == "cancels in a confident loss":
            losses[live] = pre_out[live] - bit * z
        return {"Out": add(losses.T)[:, None], "PreOut": pre_out}
    dz = np.where(
        (np.abs(raw) > 40) & (bug != "lets the gradient through the clip"),
        F(0),
        (1 / (1 + np.exp(-z)) - bit) * t["Out@GRAD"][row, 0],
    )[:, None]
    results = {"X@GRAD": scatter(t["X"].shape, row, dz * t["W"][node], add, "")}
    results["W@GRAD"] = scatter(t["W"].shape, node, dz * t["X"][row], add, bug)
    return results | ({"Bias@GRAD": scatter(t["Bias"].shape, node, dz, add, "")} if "Bias" in t else {})


def sample_logits(t, attrs, grad, add, bug):
    x, labels = t["Logits"], t["Labels"]
    if "CustomizedSamples" in t:
        samples, q = t["CustomizedSamples"], t["CustomizedProbabilities"]
    else:
        samples, q = sample(labels, x.shape[1], {"uniq": True, **attrs})
    rows, q = np.arange(len(x))[:, None], q.astype(F)
    if grad:
        flat = scatter(x.size, (rows * x.shape[1] + samples).ravel(), t["SampledLogits@GRAD"].ravel(), add, bug)
        return {"Logits@GRAD": flat.reshape(x.shape)}
    hit = (samples[:, :, None] == labels[:, None, : 1 if bug == "masks the first label alone" else None]).any(2)
    hit[:, : labels.shape[1]] = False
    hit &= attrs.get("remove_accidental_hits", True)
    shift = tol(np.log(q + F(1e-6 if bug == "adds an epsilon" else 0)))
    return {"SampledLogits": np.where(hit & (q == 0), F(-1e20), tol(x[rows, samples] - hit * F(1e20) - shift))}


def shard_index(t, attrs, grad, add, bug):
    x = t["X"].astype({"keeps an index in 32 bits": np.int32, "divides in float32": F}.get(bug, np.int64))
    size = (
        attrs["index_num"] // attrs["nshards"]
        if bug == "rounds the size down"
        else -(-attrs["index_num"] // attrs["nshards"])
    )
    shard = x // F(size) if x.dtype == F else x.astype(np.int64) // size
    return {"Out": np.where(shard == attrs["shard_id"], t["X"].astype(np.int64) % size, attrs.get("ignore_value", -1))}


PORTS = {
    "sequence-pool": pool,
    "softmax-cross-entropy": softmax,
    "cross-entropy": cross_entropy,
    "hierarchical-sigmoid": tree,
    "sample-logits": sample_logits,
    "shard-index": shard_index,
}
BUGS = {
    "sequence-pool": (
        "stops at 1,024 sequences",
        "gives 0 for an empty sequence",
        "leaves a stale row",
        "loses the tail of a tile of rows",
        "stops at 4,096 rows",
        "skips NaN",
        "takes the last of ties",
        "starts a maximum at 0",
        "starts a maximum at -1e20",
        "adds an epsilon to the length",
        "counts rows in 16 bits",
        "sums in float16",
        "forgets the gradient's divisor",
        "loses the tail of a tile of columns",
        "keeps a row's number in 16 bits",
    ),
    "softmax-cross-entropy": (
        "keeps a label in 16 bits",
        "uses the first label alone",
        "subtracts no maximum",
        "takes the maximum of 1,024 columns",
        "starts a maximum at 0",
        "flushes small terms",
        "loses the tail of a tile",
        "takes the log of the softmax",
        "loses a repeated index",
    ),
    "cross-entropy": (
        "keeps a label in 16 bits",
        "adds an epsilon",
        "clamps the probability",
        "leaves a stale buffer",
        "lets an infinity through",
        "stops at 2,048 rows",
    ),
    "hierarchical-sigmoid": (
        "stops at 64 steps",
        "keeps a node in 16 bits",
        "stops at 1,024 columns",
        "forgets the bias",
        "does not clip",
        "counts unused steps",
        "cancels in a confident loss",
        "lets the gradient through the clip",
        "loses a repeated index",
    ),
    "sample-logits": ("loses a repeated index", "masks the first label alone", "adds an epsilon"),
    "shard-index": ("keeps an index in 32 bits", "divides in float32", "rounds the size down"),
}


def planted(operator, before=lambda t, attrs: None, after=lambda t, attrs, out: None, **options):
    """opcli itself as a port, with a fault before or after it."""

    def port(tensors, attrs, direction):
        before(tensors, attrs)
        results = opcli.run(operator, tensors, grad=direction == "grad", **attrs, **options)
        after(tensors, attrs, results)
        return results

    return port
