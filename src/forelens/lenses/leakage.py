"""Keep a trained lens away from the questions that a run reports."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from forelens.errors import LensError
from forelens.lenses.lens import FittedLens, Lens
from forelens.model.chat import STEP_BY_STEP
from forelens.records import REPORT, Question
from forelens.seeds import seed_for
from forelens.store.manifest import LensRecord
from forelens.wording import counted, listed, shortened


@dataclass(frozen=True)
class PromptDigests:
    """Stands for some prompts, whatever their case and spacing, without holding their text."""

    digests: frozenset[int]

    @staticmethod
    def of(text: str) -> int:
        return seed_for(" ".join(text.strip().removesuffix(STEP_BY_STEP).casefold().split()))

    def __contains__(self, text: str) -> bool:
        return self.of(text) in self.digests


def trained_on(lens: Lens, questions: Sequence[Question]) -> list[Question] | None:
    """Those of the questions that the lens was trained on; None if it keeps no record."""
    prompts = getattr(lens, "trained_on", None)
    if prompts is None:
        return None
    if not isinstance(prompts, PromptDigests):
        if isinstance(prompts, str) or not isinstance(prompts, Collection):
            raise LensError(f"trained_on of the lens {lens.name} must be a list of questions.")
        texts = (each.text if isinstance(each, Question) else str(each) for each in prompts)
        prompts = PromptDigests(frozenset(map(PromptDigests.of, texts)))
    return [question for question in questions if question.text in prompts]


def refuse_leakage(lens: Lens, questions: Sequence[Question], split: Mapping[str, str]) -> None:
    if leaked := [q.id for q in trained_on(lens, questions) or () if split[q.id] == REPORT]:
        raise LensError(
            f"The lens {lens.name} was trained on {counted(len(leaked), 'question')} that this run "
            f"reports ({listed(list(map(shortened, leaked)))}), so its scores would mean nothing. "
            "Train it on other questions, or on this run's select half: forelens fit future "
            "--traces RUN."
        )


def with_training(record: LensRecord, lens: Lens, questions: Sequence[Question]) -> LensRecord:
    """The record of a lens that `refuse_leakage` has passed, with what its training implies."""
    shared = trained_on(lens, questions)
    own_choice = lens.provenance.get("best_layer") if isinstance(lens, FittedLens) else None
    return replace(
        record, records_training=shared is not None, held_out_layer=own_choice if shared else None
    )
