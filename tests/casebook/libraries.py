"""Models from transformers, peft and timm: fresh and pretrained, healthy and with planted faults."""

import functools
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from setups import VOCAB, Net, Setup, fault, healthy, images, padded_text, setup, text, token_loss
from sklearn.datasets import load_sample_images
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

try:
    import torchvision  # noqa: F401
except RuntimeError:
    # PyPI's torchvision cannot load its operators beside a CPU-only torch, and timm imports it.
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")

import peft
import timm
import transformers as hf

GPT2, BERT, T5 = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased", "google-t5/t5-small"
TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TOKENS = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
NOT_LOADED = r"pretrained|loaded|overwrit"


def tuned(model, columns, size=16, lr=1e-3, step=lambda m, batch: m(**batch).loss, **fields):
    """A set-up on dict batches, with the last fifth of the examples held out."""
    examples = [dict(zip(columns, row)) for row in zip(*columns.values())]
    cut = len(examples) * 4 // 5
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr, fused=True)
    loaders = DataLoader(examples[:cut], size, shuffle=True), DataLoader(examples[cut:], size)
    return Setup(model.train(), *loaders, optimizer, step=step, **fields)


def next_character(model, shift=0, **fields):
    x, y, *_ = text(shift)
    return tuned(model, {"input_ids": x, "labels": y}, **fields)


def masked(ids, mask_id):
    hidden = torch.rand(ids.shape).argsort(1) < ids.shape[1] // 5
    return {"input_ids": ids.masked_fill(hidden, mask_id), "labels": ids.masked_fill(~hidden, -100)}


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


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**TINY, **TOKENS, num_key_value_heads=2))


def adapted(model, *targets, **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=list(targets), **options))


def vit():
    return hf.ViTForImageClassification(hf.ViTConfig(**TINY, image_size=8, patch_size=4, num_channels=1, num_labels=10))


def photos():
    """Crops of two photographs, labelled by their source and normalized as for ImageNet."""
    pixels = torch.stack([torch.tensor(image) for image in load_sample_images().images]).permute(0, 3, 1, 2) / 255
    x = pixels.unfold(2, 48, 48).unfold(3, 48, 48).permute(0, 2, 3, 1, 4, 5).flatten(0, 2)
    x = (x - torch.tensor([0.485, 0.456, 0.406])[:, None, None]) / torch.tensor([0.229, 0.224, 0.225])[:, None, None]
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    x, y = x[order], order // (len(x) // 2)
    return x[:160], y[:160], x[160:], y[160:]


def resnet18(pretrained=True, classes=2):
    return timm.create_model("resnet18.a1_in1k", pretrained=pretrained, num_classes=classes)


def new_head(model, lr=1e-4):
    x, y, *_ = data = photos()
    return setup(model, data, lr=lr, train_data=DataLoader(TensorDataset(x, y), 16, shuffle=True),
                 pretrained=["conv1", "bn1", "layer1", "layer2", "layer3", "layer4"])  # fmt: skip


# Fresh transformers


@healthy
def fresh_llama():
    return next_character(llama())


@healthy
def fresh_gpt2_with_checkpointing_and_warmup():
    model = hf.GPT2LMHeadModel(hf.GPT2Config(**TOKENS, n_embd=32, n_layer=2, n_head=4, n_positions=32, use_cache=False))
    model.gradient_checkpointing_enable()
    s = next_character(model)
    s.scheduler = hf.get_linear_schedule_with_warmup(s.optimizer, 20, 1000)
    return s


@healthy
def fresh_mixtral_with_a_router_loss():
    config = hf.MixtralConfig(**TINY, **TOKENS, num_key_value_heads=2, num_local_experts=4, output_router_logits=True)
    return next_character(hf.MixtralForCausalLM(config))


@healthy
def fresh_mamba():
    config = hf.MambaConfig(**TOKENS, hidden_size=32, state_size=4, num_hidden_layers=2, use_cache=False)
    return next_character(hf.MambaForCausalLM(config))


@healthy
def fresh_bert_fills_masks():
    return tuned(hf.BertForMaskedLM(hf.BertConfig(**TINY, **TOKENS)), masked(text()[0], 3))


@healthy
def fresh_bart_restores_its_source():
    config = hf.BartConfig(**TOKENS, d_model=32, encoder_layers=1, decoder_layers=1, encoder_attention_heads=4,
                           decoder_attention_heads=4, encoder_ffn_dim=64, decoder_ffn_dim=64)  # fmt: skip
    x = text()[0]
    return tuned(hf.BartForConditionalGeneration(config), {"input_ids": masked(x, 3)["input_ids"], "labels": x})


@healthy
def fresh_vit():
    x, y, *_ = images()
    return tuned(vit(), {"pixel_values": x, "labels": y}, 64)


@healthy
def llama_with_padding_labelled_minus_100():
    x = padded_text()[0].unique(dim=0)
    x = x[torch.randperm(len(x))]
    return tuned(llama(), {"input_ids": x, "attention_mask": (x != 0).long(), "labels": x.masked_fill(x == 0, -100)})


@fault(r"\bpad")
def llama_with_padding_left_in_the_labels():
    x = padded_text()[0].unique(dim=0)
    x = x[torch.randperm(len(x))]
    return tuned(llama(), {"input_ids": x, "attention_mask": (x != 0).long(), "labels": x})


@fault(r"shift")
def llama_given_labels_that_are_already_shifted():
    return next_character(llama(), shift=1)


@fault(r"shift|leak|(equal|same|cop).*input")
def neox_scores_compared_with_unshifted_labels():
    model = hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**TINY, **TOKENS))
    return next_character(model, step=lambda m, b: token_loss(m(b["input_ids"]).logits, b["labels"]))


@fault(r"causal|future|later (token|position)")
def bert_as_a_language_model_without_is_decoder():
    return next_character(hf.BertLMHeadModel(hf.BertConfig(**TINY, **TOKENS)))


@fault(r"softmax|probabilit")
def vit_probabilities_into_cross_entropy():
    return setup(vit(), images(), lambda out, y: F.cross_entropy(out.logits.softmax(-1), y))


@fault(r"init(ial)?.loss|explod|too large|saturat")
def qwen_with_an_initializer_range_of_two():
    config = hf.Qwen2Config(**TINY, **TOKENS, num_key_value_heads=2, initializer_range=2.0)
    return next_character(hf.Qwen2ForCausalLM(config))


# Pretrained transformers and adapters


@healthy
def distilgpt2_fine_tuned_whole():
    return next_token(distilgpt2())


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
    columns = {"input_ids": F.pad(F.pad(ids[:, :12], (0, 1), value=32099), (0, 1), value=1),
               "labels": F.pad(ids[:, 12:], (1, 0), value=32099)}  # fmt: skip
    return tuned(hf.AutoModelForSeq2SeqLM.from_pretrained(T5), columns, 4, 1e-4, pretrained=True)


@fault(NOT_LOADED)
def distilgpt2_built_from_its_config_alone():
    return next_token(hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(GPT2)))


@fault(r"learning.rate|\blr\b")
def distilgpt2_at_a_rate_of_five_hundredths():
    return next_token(distilgpt2(), lr=5e-2)


@fault(r"bfloat16|bf16|round|precision")
def llama_updated_in_pure_bfloat16():
    return next_character(llama().bfloat16(), lr=1e-5)


@fault(r"optimi[sz]")
def lora_added_after_the_optimizer():
    s = next_token(distilgpt2())
    s.model = adapted(s.model, "c_attn", fan_in_fan_out=True)
    return s


@fault(r"zero|gradient")
def lora_factors_both_zeroed():
    model = adapted(distilgpt2(), "c_attn", fan_in_fan_out=True)
    for name, p in model.named_parameters():
        if "lora_A" in name:
            nn.init.zeros_(p)
    return next_token(model, lr=1e-3)


@fault(r"gradient|checkpoint")
def reentrant_checkpointing_cuts_off_the_adapters():
    model = adapted(llama(), "q_proj", "v_proj", modules_to_save=["lm_head"])
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.disable_input_require_grads()
    return next_character(model)


# timm


@healthy
def resnet18_with_a_new_head():
    return new_head(resnet18())


@healthy
def resnet18_linear_probe():
    model = resnet18().requires_grad_(False)
    model.fc.requires_grad_()
    return new_head(model, lr=1e-3)


@healthy
def fresh_convnext():
    model = timm.models.ConvNeXt(1, 10, depths=(1, 1, 1, 1), dims=(16, 16, 32, 32), patch_size=1, drop_path_rate=0.1)
    return setup(model, images())


@healthy
def fresh_timm_vit_with_smoothed_labels():
    model = timm.models.VisionTransformer(8, 4, 1, 10, embed_dim=32, depth=2, num_heads=4, drop_path_rate=0.1)
    return setup(model, images(), lambda out, y: F.cross_entropy(out, y, label_smoothing=0.1))


@fault(NOT_LOADED)
def resnet18_created_without_its_weights():
    return new_head(resnet18(pretrained=False))


@fault(r"optimi[sz]")
def resnet18_head_reset_after_the_optimizer():
    s = new_head(resnet18(classes=1000))
    s.model.reset_classifier(2)
    return s


@fault(r"\bval")
def resnet18_validated_on_raw_pixels():
    s = new_head(resnet18())
    *_, vx, vy = photos()
    s.val_data = DataLoader(TensorDataset((vx * 58 + 115).clamp(0, 255), vy), 16)
    return s


@fault(r"other (example|sample|row)|across (the )?(batch|example|sample)|batch.(axis|dim)|\bmix")
def mixer_tokens_pooled_after_a_wrong_reshape():
    body = timm.models.MlpMixer(num_classes=0, img_size=8, in_chans=1, patch_size=4, num_blocks=2, embed_dim=32)
    model = Net(lambda m, x: m.head(m.body.forward_features(x).reshape(4, -1, 32).mean(0)), body=body,
                head=nn.Linear(32, 10))  # fmt: skip
    return setup(model, images())
