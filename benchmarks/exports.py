"""Exports of the benchmark models that are published as PyTorch weights only."""

import warnings

import torch
import transformers


class _Adapter(torch.nn.Module):
    """Gives a Hugging Face model a forward of plain tensors."""

    def __init__(self, model, forward):
        super().__init__()
        self.model = model
        self._forward = forward

    def forward(self, *inputs):
        return self._forward(self.model, *inputs)


def _export(model, forward, inputs, outputs, path, dynamic=None):
    shapes = None if dynamic is None else (tuple(dynamic[name] for name in inputs),)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _Adapter(model, forward).eval(),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=shapes,
            external_data=False,
            verbose=False,
        )


def whisper_encoder(path):
    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    inputs = {"input_features": torch.zeros(1, 80, 3000)}
    _export(model, lambda m, x: m(x).last_hidden_state, inputs, ["last_hidden_state"], path)


def resnet50(path):
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    inputs = {"pixel_values": torch.zeros(1, 3, 224, 224)}
    _export(model, lambda m, x: m(x).logits, inputs, ["logits"], path)


def mobilenet(path):
    """The architecture with seeded weights, normalized over a batch of noise."""
    torch.manual_seed(0)
    config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    model = transformers.MobileNetV2ForImageClassification(config)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 224, 224))
    inputs = {"pixel_values": torch.zeros(1, 3, 224, 224)}
    _export(model, lambda m, x: m(x).logits, inputs, ["logits"], path)


def reranker(path):
    repository = "cross-encoder/ms-marco-MiniLM-L6-v2"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(repository)
    names = ("input_ids", "attention_mask", "token_type_ids")
    inputs = {name: torch.ones(2, 9, dtype=torch.int64) for name in names}

    def forward(m, *values):
        return m(**dict(zip(names, values, strict=True))).logits

    dynamic = {name: {0: "batch_size", 1: "sequence_length"} for name in inputs}
    _export(model, forward, inputs, ["logits"], path, dynamic)


def distilgpt2(path):
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    inputs = {name: torch.ones(2, 9, dtype=torch.int64) for name in ("input_ids", "attention_mask")}

    def forward(m, ids, mask):
        return m(input_ids=ids, attention_mask=mask, use_cache=False).logits

    dynamic = {name: {0: "batch_size", 1: "sequence_length"} for name in inputs}
    _export(model, forward, inputs, ["logits"], path, dynamic)


def decoder_step(repository, path):
    """A causal language model that takes its KV cache and returns the longer one."""
    model = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
    config = model.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    width = config.hidden_size // config.num_attention_heads
    slots = [f"{i}.{kind}" for i in range(config.num_hidden_layers) for kind in ("key", "value")]
    inputs = {
        "input_ids": torch.ones(2, 3, dtype=torch.int64),
        "attention_mask": torch.ones(2, 8, dtype=torch.int64),
    }
    dynamic = {
        "input_ids": {0: "batch_size", 1: "sequence_length"},
        "attention_mask": {0: "batch_size", 1: "total_length"},
    }
    for slot in slots:
        inputs[f"past.{slot}"] = torch.zeros(2, heads, 5, width)
        dynamic[f"past.{slot}"] = {0: "batch_size", 2: "past_length"}

    def forward(m, ids, mask, *past):
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = m(input_ids=ids, attention_mask=mask, past_key_values=cache, use_cache=True).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    outputs = ["logits", *(f"present.{slot}" for slot in slots)]
    _export(model, forward, inputs, outputs, path, dynamic)
