"""What usually puts a value out of range, by the role that it has. Advice and the log reader both draw on this."""

from typing import Literal

Role = Literal[
    "label",  # a class for each sample or token
    "mask",  # a class for each pixel or voxel
    "ctc_target",
    "box_label",  # a class for each box of a detector that keeps 0 for the background
    "token",
    "position",
    "token_type",
    "category",  # the id of a user, an item or a feature's value
    "timestep",  # of a diffusion schedule
    "node",  # of a graph, or the number of a graph in a batch
    "cache_slot",
    "image_slots",  # the mask that says where image features go
    "index",  # of which no more is known
    "prediction",  # a probability that a model gave
    "binary_target",
    "sampling_weight",
    "scale",  # a standard deviation or a rate
    "other",
]

_CAUSES: dict[Role, tuple[str, ...]] = {
    "label": (
        "labels that start at 1 or have gaps",
        "too few outputs",
        "-1 or 255 for unlabelled items without ignore_index",
        "one mistyped label",
    ),
    "mask": (
        "255 for void pixels without ignore_index",
        "a mask of 0 and 255",
        "colours or grey levels in place of class numbers",
        "a mask that was resized with blending",
    ),
    "ctc_target": ("no output for the blank", "target lengths that count the padding"),
    "box_label": ("num_classes that leaves out the background", "category ids with gaps, as COCO's"),
    "token": (
        "tokens added without resizing the embedding",
        "another model's tokenizer",
        "-1 or -100 as padding",
    ),
    "position": ("a sequence longer than the table of positions",),
    "token_type": ("token types from another model's tokenizer",),
    "category": (
        "a category that training did not see",
        "ids with gaps",
        "a table sized by the largest id without adding 1",
    ),
    "timestep": ("timesteps drawn up to and including their number", "a schedule shorter than the sampler assumes"),
    "node": ("edges that count from 1", "node numbers from before a selection", "nn.DataParallel splitting a graph"),
    "cache_slot": ("a full static key-value cache",),
    "image_slots": ("more image tokens in the text than image features, in a vision-language model",),
    "index": (
        "an index made for another tensor or dimension",
        "a last batch that is smaller than the others",
        "a length used as a position",
    ),
    "prediction": ("logits given to BCELoss in place of BCEWithLogitsLoss", "NaN before the sigmoid"),
    "binary_target": ("masks stored as 0 and 255", "labels -1 and 1", "images normalised to -1 to 1"),
    "sampling_weight": (
        "float16 overflow",
        "a temperature near zero",
        "a row with every entry masked",
        "NaN in the inputs or weights",
    ),
    "scale": ("a layer's raw output without softplus or exp", "NaN in the inputs or weights"),
}


def usual_causes(*roles: Role) -> str:
    """Returns a sentence that lists the usual causes for these roles, or "" if none is known."""
    causes = list(dict.fromkeys(cause for role in roles for cause in _CAUSES.get(role, ())))
    if len(causes) < 2:
        return f"The usual cause is {causes[0]}." if causes else ""
    return f"Usual causes: {'; '.join(causes)}."
