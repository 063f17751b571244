"""What cudadoc knows of transformers, and of the tokenizers and peft packages that go with it."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from ..objects import peek
from .protocol import Adapter

POSITION_SETTINGS = ["n_positions", "max_position_embeddings", "max_target_positions", "max_source_positions"]
# How its models' own code speaks of their tables of positions and of token types.
POSITION_WORDS = re.compile(r"(?i)position|(?<![a-z])(pos|wpe|cos|sin)(?![a-z])")
TOKEN_TYPE_WORDS = re.compile("token_type")
CACHE = r"cache_utils\.py"
LOGITS_PROCESSOR = r"generation[/\\](logits_process|utils)\.py"  # or `generate`, since its own frame may be missing
_SPECIAL_IDS = ("pad_token_id", "decoder_start_token_id", "bos_token_id", "eos_token_id", "forced_bos_token_id")


class TrainerAdapter(Adapter):
    predict_methods = ("predict",)
    step_methods = ("training_step", "prediction_step")

    def repeat_step(self, method: str, args: list[Any], kwargs: dict[str, Any], batch: Any) -> None:
        if batch is not None:
            args[1] = batch  # the step moves it to the GPU itself
        getattr(self.value, method)(*args, **kwargs)

    def step_skipper(self, method: str) -> Callable[[], object] | None:
        """Lets a skipped batch count, so that the schedule, the evaluations and the checkpoints keep their steps."""
        return self._no_loss if method == "training_step" else None

    def _no_loss(self) -> torch.Tensor:
        """Returns the loss of a skipped batch: NaN, which the logs replace by their mean, or 0 for a part of a step.

        A GradScaler refuses a step without gradients, so it is shown an overflow, which it skips.
        """
        accelerator, args = self.value.accelerator, self.value.args
        weights = [
            each for group in self.value.optimizer.param_groups for each in group["params"] if each.requires_grad
        ]
        if accelerator.scaler and accelerator.sync_gradients and all(each.grad is None for each in weights):
            smallest = min(weights, key=torch.numel)
            smallest.grad = torch.full_like(smallest, torch.inf)
        is_replaced = args.logging_nan_inf_filter and args.gradient_accumulation_steps == 1
        return torch.full((), torch.nan if is_replaced else 0.0, device=args.device)

    def hurry(self, is_validated: bool, is_repeating: bool) -> None:
        if self.value.is_in_train and self.value.eval_dataset is not None and (is_repeating or not is_validated):
            self.value.control.should_evaluate = True
        if self.value.is_in_train and is_repeating:  # its progress bar fails at an end with no step taken
            self.value.control.should_training_stop, self.value.state.global_step = True, self.value.state.max_steps

    def bookkeepers(self) -> list[object]:
        """Lists what `evaluate` changes. It would count towards early stopping, for one."""
        return [self.value.state, self.value.control, *self.value.callback_handler.callbacks]

    def show_progress_again(self) -> list[Any]:
        for callback in self.value.callback_handler.callbacks:
            if tracker := peek.attribute(callback, "training_tracker"):
                tracker.output = None
        return []


class TokenLookup(NamedTuple):
    size_code: str  # an expression, with {} for the tokenizer, for the number of rows that its ids need
    base_size: int  # before any tokens were added
    text: Callable[[int], object]  # None for an id that it lacks


def datasets_of_trainer(value: object) -> dict[str, Any]:
    """Returns a Trainer's datasets, by the steps that lead to them. Any other object has none."""
    own = peek.attributes(value) if peek.inherits(value, "transformers", "Trainer") else {}
    found = {f".{name}": own[name] for name in ("train_dataset", "eval_dataset") if own.get(name) is not None}
    several = found.pop(".eval_dataset") if peek.is_a(found.get(".eval_dataset"), dict) else {}
    return found | {f".eval_dataset[{key!r}]": dataset for key, dataset in dict.items(several)}


def is_tokenizer(value: object) -> bool:
    return peek.inherits(value, "transformers", "PreTrainedTokenizerBase")


def decoded_text(ids: list[int], candidates: Iterable[Any]) -> str | None:
    """Decodes token ids. None unless exactly one of the candidates is a tokenizer, and it knows all the ids."""
    tokenizers = list({id(value): value for value in candidates if is_tokenizer(value)}.values())
    if len(tokenizers) != 1 or not all(0 <= token < len(tokenizers[0]) for token in ids):
        return None
    return str(tokenizers[0].decode(ids, skip_special_tokens=True))


def is_pretrained_model(value: object) -> bool:
    return peek.inherits(value, "transformers", "PreTrainedModel")


def is_encoder_decoder(model: object) -> bool:
    config = peek.attribute(model, "config")
    declared = [members.get("is_encoder_decoder") for _, _, members in peek.lineage(type(config))]
    return peek.attributes(config).get("is_encoder_decoder", True in declared) is True


def is_peft_model(value: object) -> bool:
    return peek.inherits(value, "peft", "PeftModel")


def is_pipeline(value: object) -> bool:
    return peek.inherits(value, "transformers", "Pipeline")


def config_size(config: object, key: str) -> int | None:
    labels = peek.attribute(config, "id2label")  # num_labels is computed from this
    return len(labels) if key == "num_labels" and type(labels) is dict else peek.integer(config, key)


def checkpoint_name(model: object) -> str:
    name = peek.attribute(peek.attribute(model, "config"), "_name_or_path")
    return name if type(name) is str else ""


def tokenizer_name(tokenizer: object) -> str | None:
    return name if type(name := peek.attribute(tokenizer, "name_or_path")) is str and name else None


def checkpoint_has_head(model: object) -> bool:
    """Says whether loading a model with another number of labels meets a stored head of the old size."""
    return peek.class_name(model) in (peek.attribute(peek.attribute(model, "config"), "architectures") or ())


def special_id_settings(model: object, number: int) -> list[str]:
    """Lists the settings that have this id, such as "config.pad_token_id"."""
    return [
        f"{owner}.{key}"
        for owner in ("config", "generation_config")
        for key in _SPECIAL_IDS
        if peek.integer(peek.attribute(model, owner), key) == number
    ]


def token_lookup(value: Any) -> TokenLookup | None:
    """Returns a quick way to look up one id of a tokenizer, for which even `len` can be slow. None for others."""
    size_code = "{}.get_vocab_size()"
    if is_tokenizer(value):
        size_code = "len({})"
        if (backend := peek.attribute(value, "_tokenizer")) is not None:
            value = backend
        elif peek.package_of(type(value)) == "transformers":
            return _python_lookup(value)
    if peek.class_name(value) != "Tokenizer" or peek.package_of(type(value)) != "tokenizers":
        return None

    def text(number: int) -> object:
        return value.id_to_token(number) and (value.decode([number], skip_special_tokens=False) or " ")

    return TokenLookup(size_code, value.get_vocab_size(with_added_tokens=False), text)


def _python_lookup(tokenizer: Any) -> TokenLookup:
    size, added = tokenizer.vocab_size, peek.attribute(tokenizer, "_added_tokens_decoder") or {}

    def text(number: int) -> object:
        if number >= size and number not in added:  # it would answer with the unknown token
            return None
        return tokenizer.convert_tokens_to_string([tokenizer.convert_ids_to_tokens(number)]) or " "

    return TokenLookup("len({})", size, text)


def tokenizer_stamp(value: Any) -> int | None:
    """Returns a number that changes when a tokenizer written in Rust gets new tokens. None for anything else."""
    is_in_rust = type(value).__module__ == "tokenizers" and peek.inherits(value, "tokenizers", "Tokenizer")
    return int(value.get_vocab_size()) if is_in_rust else None
