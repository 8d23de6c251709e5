"""Gather traces from files and run folders, each under its question."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from forelens.errors import InputError
from forelens.hub import local_path
from forelens.inputs.notes import Notes
from forelens.models.chat import Chat
from forelens.records import Question, Trace
from forelens.runs.folder import RunFolder
from forelens.traces.imported.formats import Reply, Request, TraceFiles
from forelens.traces.imported.matching import QuestionIndex
from forelens.traces.imported.tokenising import check_ids, prompt_ids, trace_of


@dataclass(frozen=True)
class Imported:
    questions: list[Question]
    traces: list[Trace]
    notes: list[str]
    """Every assumption, and a count of everything left out."""


def import_traces(
    sources: Sequence[str], chat: Chat, questions: list[Question] | None = None
) -> Imported:
    """Read files, hf:// paths and run folders. `questions` supply kinds and answers."""
    notes = Notes()
    files, gathered = TraceFiles(notes), _Gathering(chat, questions or [], notes)
    for path in dict.fromkeys(local_path(source, InputError).absolute() for source in sources):
        if path.is_dir():
            gathered.add_run(path)
        else:
            files.read(path)
    for reply in files.joined_replies():
        gathered.add_reply(reply)
    if not gathered.traces:
        raise InputError(
            " ".join([f"Found no usable trace in {', '.join(sources)}.", *notes.sentences()])
            + " A batch needs its output file, and its prompts from `return_token_ids`, from its "
            "input file as another --traces, or from a question file whose ids are the custom_ids."
        )
    return Imported(gathered.ordered_questions(), gathered.traces, notes.sentences())


class _Gathering:
    def __init__(self, chat: Chat, given: Sequence[Question], notes: Notes) -> None:
        self.traces: list[Trace] = []
        self._chat, self._notes, self._given = chat, notes, QuestionIndex(given)
        self._of_runs: dict[str, Question] = {}
        self._used: dict[str, Question] = {}
        self._by_prompt: dict[tuple, Question] = {}
        self._samples: Counter[str] = Counter()
        self._repeats: Counter[str] = Counter()

    def ordered_questions(self) -> list[Question]:
        """The order decides the halves, so a run's comes first, then the question file's."""
        for name in self._given.by_id:
            if name not in self._used:
                self._notes.count("Questions with no trace left out", name)
        given = {name: each for name, each in self._given.by_id.items() if name in self._used}
        return list((self._of_runs | given | self._used).values())

    def add_run(self, path: Path) -> None:
        folder = RunFolder(path)
        manifest = folder.read_manifest()
        if folder.read_vocabulary().pieces != self._chat.vocabulary.pieces:
            raise InputError(
                f"The run {path} was made with another tokenizer. Pass the model that wrote it: "
                f"--model {manifest.model.name}."
            )
        self._notes.add(
            f"Traces were written by the model {manifest.model.name} in the run {path.name}, whose "
            f"halves and positions are those of --seed {manifest.study.seed}."
        )
        asked = {}
        for stored in folder.read_questions():
            question = self._given.asked_in(stored.text, stored.id) or self._named(stored)
            asked[stored.id] = self._of_runs[question.id] = self._used[question.id] = question
        for trace in folder.read_traces():
            self._add(trace, asked[trace.question_id], f"Question {trace.question_id} of {path}")

    def add_reply(self, reply: Reply) -> None:
        request, named = reply.request, self._given.by_id.get(reply.key)
        check_ids(reply, self._chat, self._notes)
        if not request.known:
            if named is None and reply.key == "0" and "1" in self._given.by_id:
                raise InputError(
                    f"{reply.place} counts questions from 0, and the question file from 1. Give "
                    "the file an id column, or add the batch's input file as another --traces."
                )
            if named is None:
                self._notes.count("Replies left out as their prompt is unknown", reply.place)
                return
            self._notes.count("Prompts rebuilt from the question file", reply.place)
            request = Request(turns=(*named.history, ("user", named.text)))
        prompt = tuple(prompt_ids(request, self._chat, reply.place))
        question = self._question(reply, request, prompt)
        self._add(trace_of(reply, prompt, question, self._chat, self._notes), question, reply.place)

    def _question(self, reply: Reply, request: Request, prompt: tuple[int, ...]) -> Question:
        *history, (_, text) = request.turns or [("user", self._chat.user_turn(prompt))]
        if question := self._given.asked_in(text, reply.key):
            return question
        if question := self._given.by_id.get(reply.key):
            self._notes.count("Traces matched by id to a question of other wording", reply.place)
            return question
        if self._given.by_id:
            self._notes.count("Traces of no question in the question file, ungraded", reply.place)
        identity = request.turns or prompt
        if identity not in self._by_prompt:
            name = reply.key or str(len(self._used) + 1)
            self._by_prompt[identity] = self._named(Question(name, text, history=tuple(history)))
        return self._by_prompt[identity]

    def _named(self, question: Question) -> Question:
        """`question`, with a suffix if its id is another's."""
        name, taken = question.id, (self._used, self._given.by_id)
        while any(ids.get(question.id, question) != question for ids in taken):
            self._repeats[name] += 1
            question = replace(question, id=f"{name}#{self._repeats[name] + 1}")
        if question.id != name:
            self._notes.count("Repeated ids given a suffix such as #2", name)
        return question

    def _add(self, trace: Trace, question: Question, place: str) -> None:
        context = self._chat.context
        if context is not None and len(trace.ids) > context:
            raise InputError(
                f"{place} takes {len(trace.ids):,} tokens, and the model's context holds "
                f"{context:,}. Remove it, or use the model and context length that wrote it."
            )
        self._used[question.id] = question
        sample = max(trace.sample, self._samples[question.id])
        self._samples[question.id] = sample + 1
        self.traces.append(
            replace(trace, question_id=question.id, sample=sample, kind=question.kind)
        )
