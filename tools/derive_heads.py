"""Derive opcli/models/heads.json from the installed transformers.

    python -m tools.derive_heads [--check] [MODEL_TYPE ...]

A tiny model of each architecture runs many times, each with some settings changed. Its form is the simplest one that
gives the library's logits in all those trials, both from the config.json that the library saves and from one that
leaves the defaults out. A setting whose effect no form explains must have its default.
"""

import argparse
import copy
import inspect
import json
import multiprocessing
import os
import re
import resource
import sys
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors.torch import load_file

from opcli.models.forms import ABSENT, SCALE_RULES, TABLE, Form, lookup
from tools import tiny_models
from tools.tiny_models import Architecture

TIED = "tie_word_embeddings"
NOT_TEXT = re.compile("vision|visual|audio|image|video|encoder|perceiver|vq|rope_|projector")
PLUMBING = re.compile(
    r"return_dict|output_(attentions|hidden_states)|use_cache|is_(encoder_)?decoder|\w+_token_(id|index)"
)
TEXT_SIDE = "text_config.", "decoder."  # whose settings a config may repeat at its top, and leave stale there
MEMORY = 6 << 30  # bytes for each process
SECONDS = 120  # for each architecture


class Trial(NamedTuple):
    changed: dict[str, Any]
    configs: list[dict[str, Any]]
    """config.json as the library saves it, and with only what was set."""
    dump: tiny_models.Dump
    weight: torch.Tensor
    bias: torch.Tensor
    is_tied: bool
    names: dict[str, set[str]]
    """The names of the head's tensors, in the model and in its file, by the field of `Form` that they belong to."""


def flattened(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """The settings of a model's text side, by their paths."""
    found = {}
    for name, value in settings.items():
        if isinstance(value, dict) and not NOT_TEXT.search(str(name)):
            found |= flattened(value, f"{prefix}{name}.")
        elif not isinstance(value, dict | list | tuple) and not PLUMBING.fullmatch(str(name)):
            found[f"{prefix}{name}"] = value
    return found


def with_changes(settings: dict[str, Any], changed: dict[str, Any]) -> dict[str, Any]:
    settings = copy.deepcopy(settings)
    for path, value in changed.items():
        *parents, name = path.split(".")
        part = settings
        for parent in parents:
            part = part.setdefault(parent, {})
        part[name] = value
    return settings


def saved_tensors(model: Any) -> dict[str, torch.Tensor]:
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return {name: value.clone() for name, value in load_file(Path(folder, "model.safetensors")).items()}


def run_trial(architecture: Architecture, settings: dict[str, Any], changed: dict[str, Any]) -> Trial:
    settings = with_changes(settings, changed)
    model = tiny_models.build(architecture, settings)
    dump = tiny_models.forward(model)
    layer = tiny_models.last_layer(model)
    weight = getattr(layer, "weight", None)
    if weight is None or weight.ndim != 2:
        weight = model.get_input_embeddings().weight
    tensors = model.state_dict()
    own = {f"{name}.weight" for name, module in model.named_modules() if module is layer}
    is_tied = any(name not in own and torch.equal(value, weight) for name, value in tensors.items())
    biases = {name: value for name, value in tensors.items() if "bias" in name and value.numel() == len(weight)}
    bias = next(iter(biases.values()), torch.zeros(len(weight))).flatten()
    if not changed or biases or any(TIED in path for path in changed):
        tensors |= saved_tensors(model)
    alike = {name for name, value in tensors.items() if torch.equal(value, weight)}
    names = {
        "weights": alike & own if is_tied else alike,
        "embeddings": alike - own if is_tied else set(),
        "biases": {name for name, value in tensors.items() if biases and torch.equal(value.flatten(), bias)},
    }
    saved = json.loads(model.config.to_json_string(use_diff=False))
    return Trial(changed, [saved, settings], dump, weight.detach(), bias, is_tied, names)


def mentioned(architecture: Architecture) -> tuple[set[str], set[str]]:
    """The words in the code of the model's head and of its config's properties; and the settings that may be absent."""
    model_class = getattr(transformers, architecture.name)
    properties = [each.fget for each in vars(model_class.config_class).values() if isinstance(each, property)]
    code = "".join(inspect.getsource(each) for each in (model_class.__init__, model_class.forward, *properties))
    code = re.sub(r'(?s)""".*?"""', "", code)
    optional = set(re.findall(r'(?:get|has)attr\([^,]*config[^,]*, "(\w+)"', code))
    return set(re.findall(r"\.(\w+)", code)) | optional, optional


def changes_to_try(architecture: Architecture, settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """All the real numbers at once. Then, one at a time, each truth value and whatever the head's code mentions."""
    words, optional = mentioned(architecture)
    reals = [path for path, value in settings.items() if isinstance(value, float) and 0 < value < 1e4]
    yield {path: settings[path] * (0.5 + 0.01 * at) for at, path in enumerate(reals)}
    for path, value in settings.items():
        name = path.rpartition(".")[2]
        if isinstance(value, bool):
            yield {path: not value}
        elif name in words or re.search("softcap|soft_cap|logit|multiplier|vocab", name):
            if value is None or isinstance(value, float):
                yield from ({path: each} for each in (3.0, 90, None) if each != value)
            elif isinstance(value, int):
                yield {path: value - 4 if "vocab" in name else 2 * value + 2}
    for name in sorted(optional - {path.rpartition(".")[2] for path in settings}):
        yield {("text_config." if "text_config.vocab_size" in settings else "") + name: 3.0}


def explains(form: Form, trial: Trial, x: torch.Tensor | None) -> bool:
    """Whether the form gives the trial's logits from `x`."""
    logits = trial.dump.logits
    if x is None or x.shape != (*logits.shape[:-1], trial.weight.shape[1]):
        return False
    for config in trial.configs:
        try:
            z = (x @ trial.weight.T + trial.bias) * form.logit_scale(config, x.shape[-1])
            z = cap * torch.tanh(z / cap) if (cap := form.softcap(config)) else z
            z = z[..., : form.setting(config, form.classes)] if form.cuts else z
        except (TypeError, ValueError, ZeroDivisionError):
            return False
        if z.shape != logits.shape or not (z - logits).abs().max() <= 3e-5 * z.abs().max():
            return False
    return True


def candidates(kind: str, trials: list[Trial], defaults: dict[str, Any]) -> Iterator[Form]:
    """The simplest forms come first."""
    paths = sorted({path for trial in trials for path in trial.changed}, key=lambda path: (-path.count("."), path))
    scales = [("", [])] + [(rule, [path]) for rule in SCALE_RULES for path in paths]
    scales += [(rule, [*path, TIED]) for rule, path in scales if rule.startswith("if")]  # T5's older spelling
    cuts = [[]] + [[path] for path in paths if "vocab" in path]
    for cap in [[], *([path] for path in paths)]:
        for rule, scale in scales:
            plain = Form(kind, scale_rule=rule, scale=scale, cap=cap, defaults=defaults)
            yield from (replace(plain, classes=cut, cuts=bool(cut)) for cut in cuts)


def best_form(kind: str, trials: list[Trial], defaults: dict[str, Any]) -> tuple[Form | None, list[Trial]]:
    """The form that explains the first trial and most others, and the trials that it does not."""
    best, failed = None, trials
    for form in candidates(kind, trials, defaults):
        if explains(form, trials[0], trials[0].dump.hidden):
            missed = [trial for trial in trials if not explains(form, trial, trial.dump.hidden)]
            if len(missed) < len(failed):
                best, failed = form, missed
            if not failed:
                break
    return best, failed


def with_tensors(form: Form, trials: list[Trial]) -> Form:
    """The form with the names of its tensors, and the settings that tie them and that count the classes."""
    names = {field: set().union(*(trial.names[field] for trial in trials)) for field in trials[0].names}
    names["embeddings"] -= names["weights"]
    form = replace(form, **{field: sorted(found) for field, found in names.items()})
    paths = [path for path in flattened(trials[0].configs[0]) if path.rpartition(".")[2] == TIED]
    if names["embeddings"] and not all(trial.is_tied for trial in trials):
        tied = sorted({TIED, *paths}, key=len)
        form = replace(form, tied=tied, defaults={**form.defaults, TIED: trials[0].is_tied})
    for path in sorted(flattened(trials[0].configs[0]), key=lambda path: (not path.startswith(TEXT_SIDE), len(path))):
        counts = all(lookup(trial.configs[0], path) == trial.dump.logits.shape[-1] for trial in trials)
        if counts and not form.classes and any(path in trial.changed for trial in trials):
            form = replace(form, classes=[path], defaults={**form.defaults, path: None})
    used = {*form.tied[:1], *form.scale[:1], *form.cap, *form.classes, *form.requires}
    return replace(
        form, defaults={path: value for path in sorted(used) if (value := form.defaults.get(path)) is not None}
    )


def succeeding(architecture: Architecture, tries: Any) -> Iterator[tuple[dict[str, Any], Trial]]:
    """Settings that the library itself cannot run are passed over."""
    for settings, changed in tries:
        try:
            yield settings, run_trial(architecture, settings, changed)
        except Exception as error:
            if not changed:
                print(f"{architecture.name}: {error!r:.150}", file=sys.stderr)


@torch.no_grad()
def derive(architecture: Architecture) -> Form | None:
    """None if no tiny model of it runs."""
    torch.manual_seed(0)
    tries = (
        (settings, {}) for settings in tiny_models.small_settings(architecture) if is_small(architecture, settings)
    )
    settings, first = next(succeeding(architecture, tries), ({}, None))
    if first is None:
        return None
    kind = "seq2seq" if first.dump.is_seq2seq else "causal" if architecture.kind == "seq2seq" else architecture.kind
    current = flattened(first.configs[0])
    defaults = current | flattened(tiny_models.config_of(architecture).to_dict())

    def trials_of(changes: Any) -> list[Trial]:
        return [trial for _, trial in succeeding(architecture, ((settings, each) for each in changes if each))]

    changes = list(changes_to_try(architecture, current))
    trials = [first, *trials_of(changes)]
    form, failed = best_form(kind, trials, defaults)
    together = [trial for trial in trials if len(trial.changed) > 1]
    if form and (not together or any(trial is together[0] for trial in failed)):
        trials = [trial for trial in trials if len(trial.changed) <= 1]
        trials += trials_of({path: value} for path, value in changes[0].items())
        form, failed = best_form(kind, trials, defaults)
    if form is None:
        is_linear = explains(Form(kind), first, first.dump.head_input)
        return with_tensors(Form(kind, "input"), [first]) if is_linear else Form(kind, "unknown")
    requires = sorted({path for trial in failed for path in trial.changed})
    if any(lookup(settings, path) not in (ABSENT, defaults.get(path)) for path in requires):
        return Form(kind, "unknown")  # it holds only at the tiny model's own sizes
    passed = [trial for trial in trials if not any(trial is each for each in failed)]
    return with_tensors(replace(form, requires=requires), passed)


def is_small(architecture: Architecture, settings: dict[str, Any]) -> bool:
    try:
        with torch.device("meta"):
            return tiny_models.build(architecture, settings).num_parameters() < tiny_models.MOST_PARAMETERS
    except Exception as error:
        print(f"{architecture.name}: {error!r:.150}", file=sys.stderr)
        return False


def derive_apart(architecture: Architecture) -> tuple[Architecture, Form | None]:
    """In a process of its own, whose memory and time are limited."""
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    try:
        architecture = tiny_models.as_saved(architecture)
        return architecture, derive(architecture)
    except Exception as error:
        print(f"{architecture.name}: {error!r:.150}", file=sys.stderr)
        return architecture, None


def grouped(forms: dict[tuple[str, str], dict[str, Any]]) -> str:
    """The table's text. `forms` are by model type and class."""
    groups: dict[str, dict[str, list[str]]] = {}
    for (model_type, name), form in sorted(forms.items()):
        groups.setdefault(json.dumps(form), {}).setdefault(model_type, []).append(name)
    entries = [f'{{"form": {form},\n "models": {json.dumps(models)}}}' for form, models in sorted(groups.items())]
    return f'{{"transformers": "{transformers.__version__}", "forms": [\n' + ",\n".join(entries) + "\n]}\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--check", action="store_true", help="write nothing, and exit with 1 if the table differs")
    parser.add_argument("model_types", nargs="*", help="derive only these, and keep the others")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    derive(Architecture("llama", "LlamaForCausalLM", "causal"))  # so that the children find the library imported

    entries = json.loads(TABLE.read_bytes())["forms"]
    old = {(key, name): each["form"] for each in entries for key, names in each["models"].items() for name in names}
    new = {key: form for key, form in old.items() if given.model_types and key[0] not in given.model_types}
    chosen = [each for each in tiny_models.architectures() if each.model_type in (given.model_types or each)]
    plain = asdict(Form(""))
    with multiprocessing.get_context("fork").Pool(os.cpu_count(), maxtasksperchild=1) as pool:
        for architecture, pending in [(each, pool.apply_async(derive_apart, [each])) for each in chosen]:
            pending.wait(SECONDS)
            saved, form = pending.get() if pending.ready() else (architecture, None)
            if form:
                fields = {name: value for name, value in asdict(form).items() if value and value != plain[name]}
                new[saved[:2]] = fields
            else:
                print(f"{architecture.name} is left out: no tiny model of it runs", flush=True)
    differing = sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key))
    for key in differing:
        print(f"{key[1]}: {old.get(key)} → {new.get(key)}")
    if not given.check:
        TABLE.write_text(grouped(new))
    return int(given.check and bool(differing))


if __name__ == "__main__":
    sys.exit(main())
