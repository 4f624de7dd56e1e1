"""How a folder of sentence-transformers pools its token embeddings."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opcli.errors import InputError, Option

POOLTYPES = {"cls": "FIRST", "mean": "AVERAGE", "max": "MAX", "mean_sqrt_len_tokens": "SQRT", "lasttoken": "LAST"}
FLAGGED = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max", "weightedmean_tokens": "weightedmean"}
"""The modes whose flag, pooling_mode_NAME, has another name than the mode."""
FLAG = "pooling_mode_"


def _refusal(path: Path, problem: str) -> InputError:
    fix = ". To pool without that, leave out ", Option("model"), ", and give ", Option("pooltype")
    return InputError(f"{path}: {problem}, which opcli does not compute", *fix)


def _modes(config: dict[str, Any]) -> list[str]:
    if named := config.get("pooling_mode"):
        return [str(mode).lower() for mode in (named if isinstance(named, list) else [named])]
    flags = {FLAG + "mean_tokens": True} | config
    names = [name.removeprefix(FLAG) for name, is_set in flags.items() if name.startswith(FLAG) and is_set]
    return [FLAGGED.get(name, name) for name in names]


def pooling_of(folder: Path, read: Callable[[Path], Any]) -> dict[str, Any]:
    """The attributes pooltype and normalize. `read` gives a JSON file's content, or None if it is not there."""
    listing = folder / "modules.json"
    if (modules := read(listing)) is None:
        problem = f"{folder} has no modules.json, so it is no folder of sentence-transformers. Give "
        raise InputError(problem, Option("pooltype"), " in its place")
    kinds = [str(module["type"]).rpartition(".")[2] for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise _refusal(listing, f"the model is a chain of {', '.join(kinds)}")
    if (config := read(path := folder / modules[1]["path"] / "config.json")) is None:
        raise InputError(f"{path} is missing, and it says how the model pools")
    modes = _modes(config)
    if len(modes) != 1 or modes[0] not in POOLTYPES:
        raise _refusal(path, f"the pooling mode is {json.dumps(modes)}")
    if not config.get("include_prompt", True):
        raise _refusal(path, "include_prompt is false, so the model pools without the prompt's tokens")
    if (read(path := folder / "config_sentence_transformers.json") or {}).get("truncate_dim"):
        raise _refusal(path, "truncate_dim cuts the embeddings short")
    return {"pooltype": POOLTYPES[modes[0]], "normalize": "Normalize" in kinds}
