"""The Jacobian lenses that need no fitting: the one in the package, and Neuronpedia's."""

import re
from pathlib import Path

REPOSITORY = "hf://neuronpedia/jacobian-lens"
SHIPPED = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": Path(__file__).parent
    / "shipped"
    / "SmolLM2-135M-Instruct.safetensors"
}

_GEMMAS = (
    *(f"gemma-2-{size}" for size in ("2b", "2b-it", "9b", "9b-it", "27b")),
    *(f"gemma-3-{size}" for size in ("270m", "270m-it", "1b-it", "4b-it", "12b-it", "27b-it")),
    *(f"gemma-3-{size}-pt" for size in ("1b", "4b", "12b", "27b")),
    *(f"gemma-4-{size}" for size in ("E2B", "E4B", "31B")),
)
_FOLDERS = {
    **{f"Qwen/Qwen3-{size}B": f"qwen3-{size}b" for size in ("1.7", "4", "8", "14", "32")},
    **{f"Qwen/Qwen3.5-{size}B": f"qwen3.5-{size}b" for size in ("0.8", "2", "4", "27")},
    **{f"Qwen/Qwen3.5-{size}B-Base": f"qwen3.5-{size}b-pt" for size in ("2", "9")},
    **{f"Qwen/Qwen2.5-{size}B-Instruct": f"qwen2.5-{size}b-it" for size in ("1.5", "7")},
    **{f"google/{name}": name.lower().removesuffix("-pt") for name in _GEMMAS},
    "meta-llama/Llama-3.1-8B": "llama3.1-8b",
    "meta-llama/Llama-3.1-8B-Instruct": "llama3.1-8b-it",
    "meta-llama/Llama-3.3-70B-Instruct": "llama3.3-70b-it",
    "allenai/Olmo-3-1025-7B": "olmo-3-1025-7b",
    "allenai/Olmo-3-1125-32B": "olmo-3-1125-32b",
    "openai/gpt-oss-20b": "gpt-oss-20b",
    "openai-community/gpt2": "gpt2-small",
    "EleutherAI/pythia-70m-deduped": "pythia-70m-deduped",
    "Poseidon-Research/Dolos-1.5B": "dolos-1.5b",
}
RELEASED = {
    **{
        model: f"{folder}/jlens/Salesforce-wikitext/{Path(model).name}_jacobian_lens.pt"
        for model, folder in _FOLDERS.items()
    },
    "Qwen/Qwen3.6-27B": "qwen3.6-27b/jlens/Salesforce-wikitext/Qwen3.6-27B_jacobian_lens_n1000.pt",
    "Qwen/Qwen3.8-27B": "qwen3.8-27b/jlens/bilingual-wikitext-zhwiki/Qwen3.8-27B_jacobian_lens.pt",
}
UNREADABLE = {"deepseek-ai/DeepSeek-V4-Flash": "it has four residual streams"}

_LENS_FILE = re.compile(r"(.+)_(?:jacobian_lens|(jpp)_lens|(rlens))(?:_\w+)?\.pt")
_CACHE_FOLDER = re.compile(r"models--([^/\\]+?)--([^/\\]+)")


def known_model(name: str) -> str | None:
    """The tables' id for a hub id, a bare name, or a folder that is named after a model."""
    if cached := _CACHE_FOLDER.search(name):
        name = "/".join(cached.groups())
    elif Path(name).is_absolute():
        name = Path(name).name
    for model in (*SHIPPED, *RELEASED, *UNREADABLE):
        if name.casefold() in (model.casefold(), Path(model).name.casefold()):
            return model
    return None


def ready_source(name: str) -> str | None:
    """Where the Jacobian lens of this model is, if there is one."""
    model = known_model(name)
    if model in SHIPPED:
        return str(SHIPPED[model])
    return f"{REPOSITORY}/{RELEASED[model]}" if model in RELEASED else None


def model_of_file(source: str) -> str | None:
    """The model that a released lens's file name stands for."""
    named = _LENS_FILE.fullmatch(Path(source).name)
    return known_model(named[1]) if named else None


def variant_of_file(source: str) -> str | None:
    """Either "jpp" or "rlens", for the released lenses that only share the Jacobian lens's form."""
    named = _LENS_FILE.fullmatch(Path(source).name)
    return (named[2] or named[3]) if named else None
