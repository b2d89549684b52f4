"""Transformers' models on PyTorch, pre-trained as fast as we know how.

Batches have no padding, so no attention mask is passed. Every shape is static, so a whole loss compiles as one graph.
"""

import time
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from transformers.modeling_layers import GradientCheckpointingLayer

from benchmarks.contender import FIRST_WORD, LEARNING_RATE, Variant, random_tokens
from benchmarks.material import LLAMA
from benchmarks.works import Work

MASK_RATE = 0.15
MEAN_SPAN = 3
MASK_TOKEN = 103
END_TOKEN = 1
SAMPLING_BLOCK = 256


def shape(width: int, heads: int, inner: int) -> dict[str, Any]:
    return {"hidden_size": width, "num_attention_heads": heads, "intermediate_size": inner}


MODERN = {"global_attn_every_n_layers": 1, "global_rope_theta": 10000.0, "max_position_embeddings": 512}
MODERN |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)
# What differs from each class's defaults.
ENCODERS = {
    "electra-small": (transformers.ElectraForMaskedLM, {}),
    "electra-base": (transformers.ElectraForMaskedLM, shape(768, 12, 3072) | {"embedding_size": 768}),
    "bert-base": (transformers.BertForMaskedLM, {}),
    "modern-tiny": (
        transformers.ModernBertForMaskedLM,
        MODERN | shape(128, 2, 256) | {"num_hidden_layers": 3, "vocab_size": 4096},
    ),
    "modern-small": (
        transformers.ModernBertForMaskedLM,
        MODERN | shape(256, 4, 512) | {"num_hidden_layers": 12, "vocab_size": 16384},
    ),
}
GENERATORS = {"electra-small": shape(64, 1, 256), "electra-base": shape(256, 4, 1024)}


class WordLoss(nn.Module):
    """A module of its own, so that it can be compiled apart from the model."""

    def forward(self, logits: Tensor, targets: Tensor, sampling: bool = False) -> tuple[Tensor, Tensor | None]:
        # One normalisation serves both the loss and the sampling.
        log_probabilities = logits.flatten(0, 1).log_softmax(-1, dtype=torch.float32)
        samples = sample(log_probabilities.detach().exp()).view_as(targets) if sampling else None
        return functional.nll_loss(log_probabilities, targets.flatten()), samples


class MaskedLM(nn.Module):
    def __init__(self, work: Work, **changes: Any) -> None:
        super().__init__()
        kind, settings = ENCODERS[work.model]
        self.model, self.word_loss = kind(encoder_config(kind, work, settings | changes)), WordLoss()
        self.head = nn.Sequential(*(part for part in self.model.children() if part is not self.model.base_model))
        self.length = work.length

    def forward(self, tokens: Tensor) -> Tensor:
        _, logits, targets = self.predict(tokens, random_share=0.1, kept_share=0.1)
        return self.word_loss(logits, targets)[0]

    def predict(self, tokens: Tensor, random_share: float, kept_share: float) -> tuple[Tensor, Tensor, Tensor]:
        """Masks some positions. Returns them, the logits there and nowhere else, and the original tokens there."""
        slots = max(1, round(MASK_RATE * tokens.shape[1]))
        positions = torch.rand(tokens.shape, device=tokens.device).topk(slots, sorted=False).indices
        targets = tokens.gather(1, positions)
        fate = torch.rand(targets.shape, device=tokens.device)
        random = torch.randint_like(targets, FIRST_WORD, self.model.config.vocab_size)
        shown = torch.where(fate < 1 - kept_share, torch.where(fate < random_share, random, MASK_TOKEN), targets)
        hidden = self.model.base_model(tokens.scatter(1, positions, shown)).last_hidden_state
        hidden = hidden.gather(1, positions[..., None].expand(-1, -1, hidden.shape[-1]))
        return positions, self.head(hidden), targets


class ReplacedTokenDetection(nn.Module):
    def __init__(self, work: Work) -> None:
        super().__init__()
        kind = transformers.ElectraForPreTraining
        self.generator = MaskedLM(work, **GENERATORS[work.model])
        self.model = kind(encoder_config(kind, work, ENCODERS[work.model][1]))
        self.model.electra.embeddings = self.generator.model.electra.embeddings
        self.length = work.length

    def forward(self, tokens: Tensor) -> Tensor:
        positions, logits, targets = self.generator.predict(tokens, random_share=0.0, kept_share=0.15)
        generation, samples = self.generator.word_loss(logits, targets, sampling=True)
        corrupted = tokens.scatter(1, positions, samples)
        verdicts = self.model(corrupted).logits
        detection = functional.binary_cross_entropy_with_logits(verdicts, (corrupted != tokens).float())
        return generation + 50 * detection


class SpanCorruption(nn.Module):
    def __init__(self, work: Work) -> None:
        super().__init__()
        # The class's defaults are T5-small.
        config = transformers.T5Config(dropout_rate=work.dropout, decoder_start_token_id=0, num_layers=work.layers or 6)
        self.model, self.word_loss = transformers.T5ForConditionalGeneration(config), WordLoss()
        # As in T5: the longest text that, once corrupted and ended, fits the encoder's length.
        for length in range(2 * work.length, 1, -1):
            self.length, self.hidden = length, max(1, round(MASK_RATE * length))
            self.spans = max(1, round(self.hidden / MEAN_SPAN))
            if length - self.hidden + self.spans + 1 <= work.length:
                break

    def forward(self, tokens: Tensor) -> Tensor:
        inputs, labels = self.corrupt(tokens)
        logits = self.model(inputs, decoder_input_ids=functional.pad(labels[:, :-1], (1, 0)), use_cache=False).logits
        return self.word_loss(logits, labels)[0]

    def corrupt(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The text is cut into kept and hidden spans by turns. Each side has a sentinel for each hidden span."""
        kept = random_ends(tokens, self.length - self.hidden, self.spans)
        hidden = random_ends(tokens, self.hidden, self.spans)
        hidden_before = functional.pad(hidden[:, :-1], (1, 0))
        span = torch.arange(self.spans, device=tokens.device)

        def sequence(count: int, sentinels_at: Tensor, skipped: Tensor) -> Tensor:
            """`count` tokens around the sentinels, skipping `skipped[:, n]` of the text after the nth sentinel."""
            index = torch.arange(count + self.spans, device=tokens.device)
            passed = (sentinels_at[:, None] <= index[:, None]).sum(-1)
            source = index - passed + functional.pad(skipped, (1, 0)).gather(1, passed)
            words = tokens.gather(1, source.clamp(0, self.length - 1))
            is_sentinel = (sentinels_at[:, None] == index[:, None]).any(-1)
            body = torch.where(is_sentinel, self.model.config.vocab_size - passed, words)
            return functional.pad(body, (0, 1), value=END_TOKEN)

        inputs = sequence(self.length - self.hidden, kept + span, hidden)
        return inputs, sequence(self.hidden, hidden_before + span, kept)


class CausalLM(nn.Module):
    def __init__(self, work: Work) -> None:
        super().__init__()
        settings = LLAMA | ({"num_hidden_layers": work.layers} if work.layers else {})
        config = transformers.LlamaConfig(attention_dropout=work.dropout, attn_implementation="unmasked", **settings)
        self.model, self.word_loss = transformers.LlamaForCausalLM(config), WordLoss()
        self.length = work.length + 1  # so that every position has a target

    def forward(self, tokens: Tensor) -> Tensor:
        logits = self.model(tokens[:, :-1], use_cache=False).logits
        return self.word_loss(logits, tokens[:, 1:])[0]


LOSSES = {"mlm": MaskedLM, "rtd": ReplacedTokenDetection, "span_corruption": SpanCorruption, "causal_lm": CausalLM}
# SDPA under a name that has no mask builder. Under its own name, compiled models may build a dense mask that hides
# nothing beyond what `is_causal` does, and so lose the fastest kernels.
transformers.AttentionInterface.register("unmasked", transformers.AttentionInterface()["sdpa"])


def encoder_config(kind: Any, work: Work, settings: dict[str, Any]) -> transformers.PreTrainedConfig:
    """ModernBERT has no dropout, and ignores these two settings."""
    dropout = {
        "hidden_dropout_prob": work.dropout,
        "attention_probs_dropout_prob": work.dropout * work.attention_dropout,
    }
    depth = {"num_hidden_layers": work.layers} if work.layers else {}
    return kind.config_class(attn_implementation="unmasked", **dropout, **settings | depth)


def sample(probabilities: Tensor) -> Tensor:
    """Draws a block of each row and then a token in it. `torch.multinomial` draws a number for every entry."""

    def draw(masses: Tensor) -> Tensor:
        running = masses.cumsum(-1)
        return (running[:, :-1] < torch.rand_like(running[:, -1:]) * running[:, -1:]).sum(-1)

    rows, size = probabilities.shape
    blocks = functional.pad(probabilities, (0, -size % SAMPLING_BLOCK)).view(rows, -1, SAMPLING_BLOCK)
    block = draw(blocks.sum(-1))
    inside = draw(blocks[torch.arange(rows, device=block.device), block])
    return (block * SAMPLING_BLOCK + inside).clamp(max=size - 1)


def random_ends(tokens: Tensor, total: int, spans: int) -> Tensor:
    """For each row, where each of `spans` non-empty runs ends, when together they are `total` long."""
    cuts = torch.rand(len(tokens), total - 1, device=tokens.device).topk(spans - 1).indices.sort().values + 1
    return functional.pad(cuts, (0, 1), value=total)


def bfloat16_is_faster(device: torch.device) -> bool:
    def seconds(dtype: torch.dtype) -> float:
        size = 512 if device.type == "cpu" else 4096
        matrix, times = torch.randn(size, size, dtype=dtype, device=device), []
        for _ in range(4):
            start = time.perf_counter()
            (matrix @ matrix)[0, 0].item()
            times.append(time.perf_counter() - start)
        return min(times)

    return seconds(torch.bfloat16) < seconds(torch.float32)


class Pretraining:
    def __init__(self, work: Work, variant: Variant, place: torch.device) -> None:
        torch.set_float32_matmul_precision("high")
        self.place = place
        self.loss = LOSSES[work.objective](work).to(self.place).train()
        tokens = random_tokens((work.batch, self.loss.length), self.loss.model.config.vocab_size)
        self.tokens = torch.from_numpy(tokens).long()
        if self.place.type == "cuda":
            self.tokens = self.tokens.pin_memory()
        self.micro_batches = variant.micro_batches
        self.weights = list(self.loss.parameters())
        groups = [
            {"params": [weight for weight in self.weights if weight.ndim > 1], "weight_decay": 0.01},
            {"params": [weight for weight in self.weights if weight.ndim == 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, LEARNING_RATE, eps=1e-6, fused=True)
        if variant.compiled:
            options = {"fallback_random": variant.eager_dropout, "triton.cudagraphs": variant.cuda_graphs}
            blocks = [part for part in self.loss.modules() if isinstance(part, GradientCheckpointingLayer | WordLoss)]
            for part in blocks if variant.by_block else [self.loss]:
                part.compile(fullgraph=True, dynamic=False, options=options)
        self.dtype = "bfloat16" if bfloat16_is_faster(self.place) else "float32"

    def step(self) -> Tensor:
        for part in self.tokens.to(self.place, non_blocking=True).chunk(self.micro_batches):
            with torch.autocast(self.place.type, torch.bfloat16, enabled=self.dtype == "bfloat16"):
                loss = self.loss(part)
            (loss / self.micro_batches).backward()
        nn.utils.clip_grad_norm_(self.weights, 1.0, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()
