"""Record a tiny model of each form of head for the tests, with the losses that transformers gives.

    python -m tools.record_heads

Each folder of tests/recorded/models holds what save_pretrained writes, less the layers before the head. Its dump.npz
has the model's inputs, its last hidden states and each token's `expected` loss.
"""

import shutil
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from tools import tiny_models

FOLDER = Path(__file__).resolve().parent.parent / "tests" / "recorded" / "models"
MODELS = {
    "untied": ("LlamaForCausalLM", {}),
    "tied": ("GPT2LMHeadModel", {}),
    "bias": ("PhiForCausalLM", {}),
    "cap": ("Gemma2ForCausalLM", {"final_logit_softcapping": 4.0}),
    "scale": ("CohereForCausalLM", {}),
    "divisor": ("GraniteForCausalLM", {"logits_scaling": 6.0}),
    "scale-by-width": ("MiniCPM3ForCausalLM", {"dim_model_base": 16}),
    "cut-vocabulary": ("InklingForCausalLM", {"unpadded_vocab_size": 93}),
    "text-config": ("AyaVisionForConditionalGeneration", {}),
    "seq2seq-bias": ("BartForConditionalGeneration", {}),
    "seq2seq-scaled": ("T5ForConditionalGeneration", {}),
    "seq2seq-unscaled": ("T5ForConditionalGeneration", {"tie_word_embeddings": False}),
    "dense-layer": ("BertForMaskedLM", {}),
}


def is_its_own(architecture: tiny_models.Architecture) -> bool:
    """Some model types borrow the class of another."""
    return getattr(transformers, architecture.name).config_class.model_type == architecture.model_type


def record(folder: Path, architecture: tiny_models.Architecture, changes: dict[str, object]) -> None:
    torch.manual_seed(0)
    model = tiny_models.build(architecture, tiny_models.small_settings(architecture)[0] | changes)
    model.half().float()  # so that the weights can be saved in half the room
    dump = tiny_models.forward(model)
    ids = dump.inputs["input_ids"]
    mask = dump.inputs["attention_mask"]
    labels = ids.flip(1).masked_fill(mask.flip(0) == 0, -100) if dump.is_seq2seq else ids.masked_fill(mask == 0, -100)
    targets = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100) if architecture.kind == "causal" else labels
    expected = torch.nn.functional.cross_entropy(dump.logits.double().transpose(1, 2), targets, reduction="none")
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    tensors = load_file(folder / "model.safetensors")
    kept = {name: value.half() for name, value in tensors.items() if tiny_models.CLASSES in value.shape}
    save_file(kept, folder / "model.safetensors")
    saved = {"input_ids": ids, "attention_mask": mask, "labels": labels, "last_hidden_state": dump.hidden}
    saved |= {"head_input": dump.head_input} if architecture.kind == "masked" else {}
    np.savez(folder / "dump.npz", **saved, expected=expected)


if __name__ == "__main__":
    for form, (name, changes) in MODELS.items():
        own = next(each for each in tiny_models.architectures() if each.name == name and is_its_own(each))
        record(FOLDER / form, own, changes)
