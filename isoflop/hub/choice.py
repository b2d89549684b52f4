"""Chooses the class of Transformers that computes what a model computes."""

from dataclasses import dataclass

from isoflop.errors import UserError
from isoflop.hub.families import FAMILIES
from isoflop.hub.family import Family, ModelClass, Unsupported, read_config, spelled_out, write_config
from isoflop.models.config import ModelConfig
from isoflop.models.task_heads import TASK_HEADS, is_mean_pooled
from isoflop.pretrained import Model
from isoflop.settings import require

# An export must keep the first of these that a model has. The heads that only serve pre-training may be left out.
ESSENTIAL_HEADS = (*TASK_HEADS, "vocabulary_head")


@dataclass(frozen=True)
class Choice:
    family: Family
    model_class: ModelClass
    obstacles: list[str]  # the settings and heads that it cannot express

    @property
    def name(self) -> str:
        return self.family.name + self.model_class.suffix


def choose_class(model: Model) -> Choice:
    """Of the classes that can express the model, the one that keeps most heads and is its nearest relative."""
    config, heads = model.config, set(model.parameters)
    require(
        not is_mean_pooled(config, model.parameters),
        "No class of Transformers has this classifier, which averages over the text as isoflop 0.1.0's did. "
        "Fine-tune the pre-trained model again, and export that run.",
    )
    if config.architecture != "encoder" and config.tied_output:
        heads.add("vocabulary_head")  # it has no parameters of its own
    essential = [head for head in ESSENTIAL_HEADS if head in heads][:1]
    if "tagger_transform" in heads and essential != ["classifier"]:
        essential.append("tagger_transform")
    choices = [
        Choice(family, model_class, _obstacles(model, family, model_class, essential))
        for family in FAMILIES.values()
        for model_class in family.classes
        if family.defaults.architecture == config.architecture and set(model_class.heads) <= heads
    ]

    if fitting := [choice for choice in choices if not choice.obstacles]:
        # A pooler alone is no reason to prefer a distant family.
        return min(fitting, key=lambda each: (-len({*each.model_class.heads} - {"pooler"}), _distance(config, each)))
    choices.sort(key=lambda each: _distance(config, each))
    nearest = min(choices, key=lambda each: len(each.obstacles) + _distance(config, each))
    raise UserError(
        f"No class of Transformers computes what this model does. The nearest, {nearest.name}, cannot have "
        f"{', '.join(nearest.obstacles)}. Use the model in isoflop, or train one without that."
    )


def _distance(config: ModelConfig, choice: Choice) -> int:
    """How unlike the family's usual models this one is, in what tells families apart."""

    def traits(each: ModelConfig) -> tuple[object, ...]:
        return each.positions, each.pooler, each.position_offset > 0, each.segments > 0, each.shared_block

    return sum(ours != theirs for ours, theirs in zip(traits(config), traits(choice.family.defaults), strict=True))


def _obstacles(model: Model, family: Family, model_class: ModelClass, essential: list[str]) -> list[str]:
    """A setting can be expressed if it comes back unchanged from the config.json that is written for it."""
    obstacles = [f"this {head}" for head in essential if head not in model_class.heads]
    try:
        returned = read_config(family, write_config(family, model.config, model.tokenizer.special))
    except Unsupported as error:
        return [*obstacles, f"{family.settings.get(error.key, error.key)}={error.value}"]
    except UserError:  # the heads' width was lost, and the model's does not divide among them
        return [*obstacles, f"head_width={model.config.head_width}"]
    ours, theirs = spelled_out(model.config), spelled_out(returned) | model_class.needs
    ignored = _without_effect(model.config, model_class.heads)
    return obstacles + [f"{name}={ours[name]}" for name in ours if name not in ignored and ours[name] != theirs[name]]


def _without_effect(config: ModelConfig, heads: list[str]) -> set[str]:
    """The settings that do not change the logits. The position table is shifted to suit any offset."""
    names = {"kernels", "initializer", "dropout", "attention_dropout", "extra_dropout", "position_offset"}
    in_effect = {
        ("decoder_layers",): config.architecture == "encoder_decoder",
        ("rotary_base", "rotary_scaling"): config.positions == "rotary",
        ("relative_buckets", "relative_distance"): config.positions == "relative",
        ("local_reach", "local_rotary_base"): config.global_every > 1,
        ("tied_output", "scale_output"): "vocabulary_head" in heads,
        ("pooler",): "pooler" in heads,
        ("pooling",): "pooler" in heads and config.architecture == "encoder",
    }
    return names.union(*(group for group, matters in in_effect.items() if not matters))
