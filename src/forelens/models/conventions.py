"""How each family of models marks its thought, and how it should be sampled."""

from dataclasses import dataclass

from forelens.study import Sampling


@dataclass(frozen=True)
class Convention:
    family: str
    template_signs: tuple[str, ...]
    """Texts that the family's chat template holds."""
    sampling: Sampling
    opening: str = "<think>"
    closing: str = "</think>"
    before_answer: str = ""
    """What stands between the closing marker and the answer."""
    after_opening: str = "\n"
    after_thought: str = "\n{closing}\n\n"
    """With `after_opening`, how the model lays out a thought."""
    always_thinks: bool = False
    """It thinks even if its template neither opens a thought nor has a switch."""
    stops: tuple[str, ...] = ()

    def with_markers(self, opening: str, closing: str) -> "Convention":
        return Convention(
            self.family, (), self.sampling, opening, closing, always_thinks=True, stops=self.stops
        )

    def written(self, thought: str, answer: str | None) -> str:
        """A reply as the model would write it. With no answer, the thought stays open."""
        ending = "" if answer is None else self.after_thought.format(closing=self.closing) + answer
        return f"{self.opening}{self.after_opening}{thought}{ending}"


_QWEN_STOPS = ("<|im_end|>", "<|endoftext|>")

# The first row whose signs all appear in the template applies.
CONVENTIONS = (
    Convention(
        "gpt-oss",
        ("<|channel|>", "analysis"),
        Sampling(1.0),
        opening="<|channel|>analysis<|message|>",
        closing="<|end|>",
        before_answer="<|channel|>final<|message|>",
        after_opening="",
        after_thought="{closing}<|start|>assistant<|channel|>final<|message|>",
        always_thinks=True,
        stops=("<|return|>", "<|call|>"),
    ),
    Convention(
        "Gemma 4",
        ("<|channel>", "<|think|>"),
        Sampling(1.0, 0.95, 64),
        opening="<|channel>thought",
        closing="<channel|>",
        after_thought="\n{closing}",
        stops=("<turn|>",),
    ),
    Convention("Gemma", ("<start_of_turn>",), Sampling(1.0, 0.95, 64), stops=("<end_of_turn>",)),
    Convention("R1", ("<｜Assistant｜>", "</think>"), Sampling(0.6, 0.95), always_thinks=True),
    Convention("SmolLM3", ("SmolLM", "/no_think"), Sampling(0.6, 0.95), stops=("<|im_end|>",)),
    Convention(
        "Qwen3.5", ("<|vision_start|>", "<think>"), Sampling(1.0, 0.95, 20), stops=_QWEN_STOPS
    ),
    Convention(
        "Qwen3 and QwQ", ("<|im_start|>", "<think>"), Sampling(0.6, 0.95, 20), stops=_QWEN_STOPS
    ),
    Convention("other", (), Sampling(0.6, 0.95, 20)),
)


def convention_for(template: str) -> Convention:
    return next(row for row in CONVENTIONS if all(sign in template for sign in row.template_signs))
