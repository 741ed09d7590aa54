"""Pretrained models from transformers, whole and under peft's adapters."""

import functools
from pydoc_data.topics import topics

import cpu_torchvision  # noqa: F401
import peft
import torch
import torch.nn.functional as F
import transformers as hf
from registry import fault, healthy
from setups.hugging_face import adapted, tuned
from torch import nn

GPT2 = "distilbert/distilgpt2"
BERT = "distilbert/distilbert-base-uncased"
T5 = "google-t5/t5-small"


@functools.cache
def prose(name, topic="specialnames", length=16):
    """Up to 160 distinct windows of English under a pretrained model's tokenizer."""
    words = [word for word in topics[topic].split() if word.strip(".,").isalpha()][:3000]
    ids = hf.AutoTokenizer.from_pretrained(name)(" ".join(words), add_special_tokens=False, verbose=False).input_ids
    windows = torch.tensor(ids).unfold(0, length, length).unique(dim=0)
    return windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))[:160]]


def next_token(model, lr=5e-5, pretrained=True):
    return tuned(model, {"input_ids": prose(GPT2), "labels": prose(GPT2)}, 2, lr, pretrained=pretrained)


def distilgpt2():
    return hf.AutoModelForCausalLM.from_pretrained(GPT2)


@fault("pretrained_not_loaded")
def distilgpt2_built_from_its_config_alone():
    return next_token(hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(GPT2)))


@fault("learning_rate_diverges")
def distilgpt2_at_a_rate_of_five_hundredths():
    return next_token(distilgpt2(), lr=5e-2)


@healthy
def distilgpt2_fine_tuned_whole():
    return next_token(distilgpt2())


@fault("not_in_optimizer")
def lora_added_after_the_optimizer():
    s = next_token(distilgpt2())
    s.model = adapted(s.model, "c_attn", fan_in_fan_out=True)
    return s


@fault("zero_gradient")
def lora_factors_both_zeroed():
    model = adapted(distilgpt2(), "c_attn", fan_in_fan_out=True)
    for name, p in model.named_parameters():
        if "lora_A" in name:
            nn.init.zeros_(p)
    return next_token(model, lr=1e-3)


@healthy
def distilgpt2_with_lora():
    return next_token(adapted(distilgpt2(), "c_attn", fan_in_fan_out=True, lora_dropout=0.05), lr=1e-3)


@healthy
def distilgpt2_with_a_tuned_prompt():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    return next_token(peft.get_peft_model(distilgpt2(), config), lr=1e-2)


@healthy
def distilbert_with_a_new_classifier():
    parts = [prose(BERT, topic)[:100] for topic in ("specialnames", "debugger")]
    order = torch.randperm(200)
    ids = F.pad(F.pad(torch.cat(parts), (1, 0), value=101), (0, 1), value=102)
    model = hf.AutoModelForSequenceClassification.from_pretrained(BERT)
    return tuned(model, {"input_ids": ids[order], "labels": order // 100}, 4, 3e-5, pretrained=["distilbert"])


@healthy
def t5_continues_a_passage():
    ids = prose(T5)
    columns = {
        "input_ids": F.pad(F.pad(ids[:, :12], (0, 1), value=32099), (0, 1), value=1),
        "labels": F.pad(ids[:, 12:], (1, 0), value=32099),
    }
    return tuned(hf.AutoModelForSeq2SeqLM.from_pretrained(T5), columns, 4, 1e-4, pretrained=True)
