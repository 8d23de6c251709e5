"""Load a model and its tokenizer, or take one that is already loaded."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import torch
import transformers

from forelens.console import notify
from forelens.errors import GIB, ModelError, SettingsError
from forelens.hub import cached_commit, fetching, refuse_foreign_path
from forelens.model.chat import Chat
from forelens.model.model import Model
from forelens.model.placement import choose_device, choose_dtype, placement, room_for
from forelens.settings import DEFAULT_MODEL, Study, checked

ModelSource: TypeAlias = "str | Path | Model | transformers.PreTrainedModel"
"""A hub id, a folder, what `load_model` gave, or a transformers model."""
Tokenizer: TypeAlias = "transformers.PreTrainedTokenizerBase | Chat"

ROUND_TRIP = "a b\n ℕ"


def load_model(
    model: ModelSource = DEFAULT_MODEL,
    tokenizer: "Tokenizer | None" = None,
    *,
    device: str = "auto",
    dtype: str = "auto",
    revision: str | None = None,
    markers: Sequence[str] | None = None,
    trust_remote_code: bool = False,
) -> Model:
    """Load a hub id or a folder, or wrap a transformers model, which is left as it is.

    `tokenizer` is needed only for a model object that was not loaded from a hub id or a folder.
    The other arguments are `Study`'s. A model that is already loaded is never moved or converted,
    so one that is not as they ask is refused.
    """
    checked(Study, {"device": device, "dtype": dtype, "revision": revision, "markers": markers})
    options: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
    chat = load_chat(model, tokenizer, markers=markers, **options)
    name, commit = model_name(model), partial(cached_commit, revision=revision)
    if isinstance(model, str | Path):
        network = _load_network(name, choose_device(device), dtype, options)
        return Model(network, chat, name, commit(name), owned=True)
    loaded = model if isinstance(model, Model) else Model(model, chat, name, commit(name))
    record = loaded.record
    if dtype not in ("auto", record.dtype):
        raise _already_loaded("dtype", record.dtype, dtype)
    if device not in ("auto", record.device, loaded.device.type):
        raise _already_loaded("device", record.device, device)
    if revision is not None and commit(name) != record.revision:
        raise _already_loaded("revision", record.revision, revision)
    return loaded


def load_chat(
    model: ModelSource,
    tokenizer: "Tokenizer | None" = None,
    *,
    revision: str | None = None,
    markers: Sequence[str] | None = None,
    trust_remote_code: bool = False,
) -> Chat:
    """The tokenizer and thinking convention of what `load_model` takes, without any weights."""
    if isinstance(model, Model):
        if tokenizer not in (None, model.chat, model.chat.tokenizer):
            raise _already_loaded("tokenizer", "its own", "another")
        tokenizer = model.chat
    if isinstance(tokenizer, Chat):
        if markers is not None and tuple(markers) != tokenizer.markers:
            raise _already_loaded("markers", tokenizer.markers, markers)
        return tokenizer
    name, generation = model_name(model), None
    options = {"revision": revision, "trust_remote_code": trust_remote_code}
    if isinstance(model, transformers.PreTrainedModel):
        config, generation = model.config, getattr(model, "generation_config", None)
        if tokenizer is None and not model.name_or_path:
            raise ModelError("This model has no name to find its tokenizer by. Pass tokenizer=.")
    else:
        config = _load_config(name, options)
        with suppress(OSError):  # The file is optional.
            generation = transformers.GenerationConfig.from_pretrained(name, revision=revision)
    tokenizer = _load_tokenizer(name, options) if tokenizer is None else tokenizer
    eos = (generation or transformers.GenerationConfig.from_model_config(config)).eos_token_id
    text_config = config.get_text_config(decoder=True)
    # Added tokens are not counted, as some that stand for images have no row.
    if tokenizer.vocab_size > (rows := getattr(text_config, "vocab_size", tokenizer.vocab_size)):
        raise ModelError(
            f"The tokenizer has {tokenizer.vocab_size:,} tokens, and {name} knows {rows:,}. Use "
            "the model's own tokenizer."
        )
    context = getattr(text_config, "max_position_embeddings", None)
    return Chat(tokenizer, context, eos if isinstance(eos, list) else [eos], markers, rows)


def model_name(model: ModelSource) -> str:
    """The hub id or the absolute path of what `load_model` takes."""
    if isinstance(model, Model):
        return model.name
    if isinstance(model, transformers.PreTrainedModel):
        model = model.name_or_path or type(model).__name__
    if not isinstance(model, str | Path):
        raise ModelError(
            f"A model is a hub id, a folder or a transformers model, not a {type(model).__name__}."
        )
    folder = Path(model).expanduser()
    return str(folder.absolute() if model and folder.is_dir() else model)


def _already_loaded(setting: str, actual: object, asked: object) -> SettingsError:
    return SettingsError(
        f"This model is already loaded, with {setting}: {actual}, so it can't be given {asked}. "
        f"Leave {setting} out, or give it where the model is loaded."
    )


def _load_config(name: str, options: dict[str, Any]) -> Any:
    refuse_foreign_path(name, ModelError)
    with fetching(f"the model {name}", ModelError):
        config = transformers.AutoConfig.from_pretrained(name, **options)
    if config.is_encoder_decoder or any(
        architecture.endswith("MaskedLM") for architecture in config.architectures or ()
    ):
        raise ModelError(f"{name} ({config.model_type}) is not a causal language model. Use one.")
    return config


def _load_tokenizer(name: str, options: dict[str, Any]) -> Any:
    def round_trips(tokenizer: Any) -> bool:
        ids = tokenizer.encode(ROUND_TRIP, add_special_tokens=False)
        return tokenizer.decode(ids, clean_up_tokenization_spaces=False) == ROUND_TRIP

    with fetching(f"the tokenizer of {name}", ModelError):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    if round_trips(tokenizer):
        return tokenizer
    # A tokenizer class may rebuild the pipeline wrongly, where the file as written is right.
    with suppress(OSError, ValueError):
        return transformers.PreTrainedTokenizerFast.from_pretrained(name, **options)
    if not tokenizer.encode(ROUND_TRIP, add_special_tokens=False):
        raise ModelError(f"{name} has no tokenizer files. Save the tokenizer beside the model.")
    return tokenizer


def _load_network(name: str, device: str, dtype_name: str, options: dict[str, Any]) -> Any:
    config, causal = _load_config(name, options), transformers.AutoModelForCausalLM
    with fetching(f"the model {name}", ModelError), _quietly():
        with torch.device("meta"):
            shell = causal.from_config(config, trust_remote_code=options["trust_remote_code"])
        dtype = choose_dtype(dtype_name, torch.device(device), shell.num_parameters())
        quantised = getattr(config, "quantization_config", None)
        needed = shell.num_parameters() * (0.5 if quantised else dtype.itemsize)
        free = room_for(needed, device)
        if needed > sum(free.values()):
            halving = "a half-precision --dtype, " if dtype == torch.float32 else ""
            raise ModelError(
                f"{name} needs {needed / GIB:,.1f} GiB for its weights in {dtype}, and {device} "
                f"has {sum(free.values()) / GIB:,.1f} GiB free. Use {halving}a larger device or a "
                "smaller model."
            )
        notify(f"Model: {name}, on {' and '.join(free)}, in {str(dtype).removeprefix('torch.')}.")
        network, report = causal.from_pretrained(
            name,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # They are refused below, with a better message.
            **placement(needed, free),
            **options,
        )
    if unset := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
        raise ModelError(
            f"{name} lacks {len(unset)} of the weights that its config.json describes, such as "
            f"{unset[0]}. Use a complete checkpoint of a causal language model."
        )
    return network


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide transformers' own bar. The hub's download bars stay."""
    logging = transformers.utils.logging
    before = logging.set_tqdm_hook(lambda bar, args, kw: bar(*args, **kw | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(before)
