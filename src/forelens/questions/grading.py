"""Grade a reply: find the answer that it commits to, and then compare that with the gold.

The gold says only which form of answer to look for: an option, yes or no, a number, a formula, or
words. A reply that commits to no single answer of that form is ungraded, and never wrong.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from string import ascii_uppercase
from typing import NamedTuple

from forelens.english import STOP_WORDS, stem
from forelens.questions.commitment import (
    BARE_WORDS,
    Statement,
    asking_part,
    content_stems,
    find_statement,
    focus_of,
    words,
)
from forelens.questions.quantities import (
    NUMBER,
    as_number,
    same_formula,
    same_number,
    undecorated,
    value_of,
)
from forelens.records import Question, Trace, Vocabulary

# A sentence with this many words that are not the question's is more than an answer.
REMARK_WORDS = 6

_ARTICLES = ("a", "an", "the")
_FILLERS = {*_ARTICLES, "is", "to", "of", "in", "as", "so", "it", "answer"}
_LIKE_WORDS = ("A", "Am", "As", "At", "Be", "He", "I", "In", "It", "No", "So")
_TRUTHS = {"yes": True, "true": True, "no": False, "false": False}
_FORMULA = re.compile(
    r"[\\^_{}=<>√π]|\w ?[+*] ?\w|\d ?[-/] ?[a-z]\b|\bpi\b|^[(\[]|^[\W\d]*$|^\d+[a-z]$"
)
_LETTERED_OPTION = re.compile(r"(?:^|\s)\(?([A-Z])[.)] +(.+?)(?=\s+\(?[A-Z][.)] |$)", re.MULTILINE)
_LETTER = re.compile(
    r"^\W*([A-Z])(?=[^\w' ]|$| (?:is|or|and|because|since)\b| [-–—(])"
    r"|[(\[]([A-Z])[)\]]|(?<=\s)([A-Z])[.)] \S|\*\*([A-Z])\b(?! [a-z])"
    r"|\b(?:[Oo]ptions?|[Cc]hoices?|[Ll]etter|is|be|either|or|and):? \"?([A-Z])\b(?! [a-z]{3})"
    r"|\b(?:[Oo]ption|[Cc]hoice) ([A-Z])\b|\b([A-Z]) is (?:correct|right)\b"
)
# What follows these explains the answer, or sets something else beside it.
_DIGRESSION = re.compile(
    r",? (?:because|since|although|though|whereas|while|unlike|rather than|instead of"
    r"|as opposed to|compared (?:to|with)|followed by)\b.*|, as .*",
    re.IGNORECASE,
)
_DENIED = re.compile(
    r"(?:\b(?:not|never|neither|nor|no longer)|n['’]t) (?!only\b).*?(?=[,;:(—]| but\b|$)", re.I
)
_RELATIVE = re.compile(r"(?<=\*\*),? (?:which|who|where|located|an?|near|the \w+ of)\b[^*]*$")
_RESULT_CUE = re.compile(
    r"(?:\b(?:is|are|was|were|be|equals?|gets?|gives?|leaves?|total of))[ :]*$"
)


class Grade(NamedTuple):
    """Both are None for a reply that commits to no single answer."""

    stated: str | None = None
    correct: bool | None = None
    """Also None for a question with no gold answer."""


def grade(reply: str, question: Question, *, is_whole: bool = True) -> Grade:
    """`reply` is the text after the thought, or all of it in prompted reasoning."""
    golds = [each for each in (question.answer, *question.aliases) if each]
    form = _form_of(question)
    statement = find_statement(reply, form.asked, form.is_in, is_whole=is_whole)
    if statement is None:
        return Grade()
    found = form.grade(statement, golds)
    # An alias may be of another form, as "a dozen" is of 12.
    for alias in golds[1:] if not found.correct and not question.choices else ():
        if type(other := _form_of(replace(question, answer=alias))) is not type(form):
            again = other.grade(statement, [alias]) if other.is_in(statement) else Grade()
            found = again if again.correct else found
    return found if golds else Grade(found.stated)


def reply_of(trace: Trace, vocabulary: Vocabulary) -> str | None:
    """What the model wrote after its thought. None if it never got there."""
    if trace.answer_start is None:
        return None
    return vocabulary.text(trace.ids[trace.answer_start :], keep_special=False).strip()


def grade_trace(trace: Trace, question: Question, vocabulary: Vocabulary) -> Grade:
    reply = reply_of(trace, vocabulary)
    return Grade() if reply is None else grade(reply, question, is_whole=trace.ending == "stop")


def _form_of(question: Question) -> "_Words":
    gold, asked = question.answer or "", question.text
    if question.choices:
        options = dict(zip(ascii_uppercase, question.choices, strict=False))
        return _Option(asked.rpartition("\n\nA. ")[0] or asked, options)
    if letter := re.fullmatch(r"\(?([A-Z])[).]?", gold):
        options = dict(_LETTERED_OPTION.findall(asked))
        if letter[1] in options and len(options) > 1:
            return _Option(_LETTERED_OPTION.sub("", asked), options)
    if gold.casefold().rstrip(".") in _TRUTHS:
        return _Truth(asked)
    if NUMBER.fullmatch(undecorated(gold)):
        return _Number(asked)
    return _Formula(asked) if gold and _FORMULA.search(undecorated(gold)) else _Words(asked)


def _asserted(statement: Statement) -> str:
    """What a statement says is so, without what it denies, or goes on to explain."""
    text = _RELATIVE.sub("", statement.text)
    text = re.sub(r"^\W*(?:Since|Because|Although|Though|While|Unlike|Between) [^,]*, ", "", text)
    return _DENIED.sub("", _DIGRESSION.sub("", undecorated(text))).strip()


@dataclass
class _Words:
    """The form of an answer in words. The other forms override what differs."""

    asked: str

    def is_in(self, statement: Statement) -> bool:
        """Whether it adds something to the question, or picks from what the question offers."""
        # The answer may well stand in a passage that comes before the asking.
        said, asked = set(words(statement.plain)) - _FILLERS, set(words(asking_part(self.asked)))
        offers = re.search(r"\bor\b|odd one|which of|among", self.asked, re.IGNORECASE)
        if statement.is_announced and len(words(statement.plain)) <= BARE_WORDS:
            return bool(words(statement.plain))
        return bool(said - STOP_WORDS - (set() if offers else asked))

    def grade(self, statement: Statement, golds: Sequence[str]) -> Grade:
        text = self._main_clause(re.sub(r" than .*", "", _asserted(statement)).replace("**", ""))
        if self._rambles(statement):
            return Grade()
        news = [each for each in statement.bold if set(words(each)) - set(words(self.asked))]
        stated = (news[0] if len(news) == 1 else undecorated(statement.plain)).strip(' ."')
        is_right = any(self._names(text, gold) for gold in golds)
        if hedge := re.search(
            r"((?:\w+ ){0,2}\w+)(?<!,) or (?:maybe |perhaps )?((?:\w+ ?){1,3})", text
        ):
            sides = [any(self._names(side, gold) for gold in golds) for side in hedge.groups()]
            is_question_s = set(words(hedge[0])) <= set(words(self.asked))
            if (
                sides.count(True) == 1 or (len(words(text)) <= 6 and not any(sides))
            ) and not is_question_s:
                return Grade()
        if statement.opening and not is_right:
            opening = self.grade(Statement(statement.opening), golds)
            return opening if opening.correct else Grade(stated, False)
        return Grade(stated, is_right)

    def _main_clause(self, text: str) -> str:
        """The clause that names what is asked for, if the others only lead to it or add to it."""
        for other in (r".*, so ", r", which(?! is the)(?: [^ ,]+){4,}$"):
            if focus_of(self.asked) & content_stems(part := re.sub(other, "", text)):
                text = part
        return text

    def _rambles(self, statement: Statement) -> bool:
        """Whether the last words of some working are a remark on the topic, and not an answer."""
        said, asked = content_stems(statement.text), content_stems(self.asked)
        is_remark = len(said - asked) >= max(REMARK_WORDS, 2 * len(said & asked))
        return statement.ends_working and is_remark and not statement.bold

    def _names(self, text: str, gold: str) -> bool:
        wanted, said = words(undecorated(gold)), words(text)
        if len(wanted) > 1 and wanted[0] in _ARTICLES:
            del wanted[0]
        if not wanted or re.search(r"[+#]$", gold):
            return gold.casefold() in text.casefold()
        if len(gold) <= 2 and gold[0].isupper():  # The symbol I is no pronoun, nor He.
            opening = rf"(?<!^{re.escape(gold)}(?= [a-z]))" * (gold in _LIKE_WORDS)
            return (
                bool(re.search(rf"(?<!\w){re.escape(gold)}(?!\w){opening}", text)) or said == wanted
            )
        # CO_2 is CO2, and a bee hive a beehive.
        joined = "".join(wanted)
        runs = {
            "".join(said[n : n + size])
            for n in range(len(said))
            for size in range(1, len(wanted) + 2)
        }
        forms = (
            {f"{joined}s", f"{joined}es", re.sub("y$", "ies", joined), joined.removesuffix("s")}
            if gold.islower()
            else set()
        )
        if runs & ({joined} | (forms - set(words(self.asked)))):
            return True
        # A person may go by surname alone, or have a middle name.
        if len(wanted) > 1 and gold[0].isupper() and re.search(r"(?i)\bwho\b", self.asked):
            before = re.search(rf"(?:([A-Z]\w+) )?(?i:{re.escape(gold.split()[-1])})\b", text)
            return before is not None and (not before[1] or bool({*wanted[:-1]} & {*said}))
        return False


class _Truth(_Words):
    def is_in(self, statement: Statement) -> bool:
        return bool(self._said(statement) or self._restated(statement))

    def grade(self, statement: Statement, golds: Sequence[str]) -> Grade:
        said = self._said(statement) or self._restated(statement)
        if len({_TRUTHS[each] for each in said}) != 1:
            return Grade()
        return Grade(
            said[0], any(_TRUTHS.get(g.casefold().rstrip(".")) == _TRUTHS[said[0]] for g in golds)
        )

    def _restated(self, statement: Statement) -> list[str]:
        """What a reply says by giving the question back as a claim, or as a denial."""
        asked = asking_part(self.asked)
        clause = re.split(r"[;,] (?!so\b)| because ", statement.plain.removeprefix("So, "))[0]
        is_plain = re.match(r"(?:Is|Are|Was|Were|Do|Does|Did|Can)\b", asked) and not re.search(
            r"\b(?:not|or|if|whether)\b", asked
        )
        wanted = set(map(stem, words(asked)[1:])) - _FILLERS
        if not (is_plain and wanted <= set(map(stem, words(clause)))) or "whether" in clause:
            return []
        return ["no" if re.search(r"not\b|n['’]t|\bnever", clause) else "yes"]

    @staticmethod
    def _said(statement: Statement) -> list[str]:
        """A "no" that stands alone, unlike that of "no doubt"."""
        text = re.sub(
            r"(?:\bnot|n't) (true|false)", lambda m: str(m[1] == "false"), statement.plain.lower()
        )
        text = re.sub(r"^ye(?:p|ah)\b", "yes", re.sub(r"^nope\b", "no", text))
        return re.findall(r"\b(?:yes|true|false|no(?=[^\w ]|$| or\b| [-–—(]| because))(?!\w)", text)


class _Number(_Words):
    def is_in(self, statement: Statement) -> bool:
        is_formula = statement.is_announced and re.search(r"\d|\\", statement.plain)
        return bool(self._numbers(_asserted(statement)) or is_formula)

    def grade(self, statement: Statement, golds: Sequence[str]) -> Grade:
        if any(0 < (as_number(gold) or 0) < 1 for gold in golds):
            odds = re.sub(r"(?<=\d) (?:in|out of) (?=\d)", "/", statement.text)
            statement = replace(statement, text=odds)
        text = _asserted(statement)
        result = re.split("=|≈|\\\\approx", text)[-1].replace("**", "").strip(" .")
        if re.search(r"\\[a-z]|\d\^|[√π]", NUMBER.sub("0", result).replace("0^", "1^")) and (
            statement.is_announced
        ):
            return Grade(result, any(same_formula(result, gold) for gold in golds))
        if (number := self.chosen(statement)) is None:
            return Grade()
        wanted = filter(None, (NUMBER.fullmatch(undecorated(gold)) for gold in golds))
        return Grade(number[0], any(same_number(number, gold, self.asked) for gold in wanted))

    def chosen(self, statement: Statement) -> re.Match[str] | None:
        """The result among a statement's numbers, some of which may only repeat the question."""
        text, focus = _asserted(statement), focus_of(self.asked)
        subject = content_stems(asking_part(self.asked))
        given = {value_of(each) for each in NUMBER.finditer(undecorated(self.asked))}
        numbers = self._numbers(text)

        def merit(number: re.Match[str]) -> tuple[float, ...]:
            before, after = text[: number.start()], text[number.end() :]
            is_operand = re.match(r" ?[-+*/×x÷=] ?[\d(]| ?=", after) or re.search(
                r"[\d)] ?[-+*/×x÷] ?$", before
            )
            is_cued = _RESULT_CUE.search(before[-24:].replace("*", "")) or before.rstrip(
                " *"
            ).endswith(("=", "≈"))
            counts_focus = bool(focus & set(map(stem, words(after)[:2])))
            is_new = value_of(number) not in given
            is_subject_s = bool(is_cued and subject & content_stems(" ".join(words(before)[-2:])))
            return (
                not is_operand,
                before.count("**") % 2 and is_new,
                before.count("(") <= before.count(")"),
                "year" not in focus or len(number[0]) == 4,
                number[0].lower() != "one" or counts_focus,  # It is more often a pronoun.
                2 * is_new + bool(is_cued) + 1.5 * counts_focus + before.count("**") % 2,
                is_subject_s + bool(is_cued and ", so " in before),
                number.start() if "=" in before else -number.start(),
            )

        best = max(numbers, key=merit, default=None)
        for first, second in pairwise(numbers):
            joint = text[first.end() : second.start()].replace("*", "")
            is_range = joint in (" and ", " to ") and re.search(
                r"(between|from) $", text[: first.start()]
            )
            is_hedge = is_range or re.fullmatch(r",? or (?:maybe |perhaps )?|[-–]| to ", joint)
            differ = value_of(first) != value_of(second) and not (
                first["percent"] or second["percent"]
            )
            gap = abs(value_of(first) - value_of(second))
            is_rounding = gap < 1 and gap < abs(value_of(first)) / 100
            if best in (first, second) and is_hedge and differ and not (is_rounding or "=" in text):
                return None
        return best

    @staticmethod
    def _numbers(text: str) -> list[re.Match[str]]:
        return list(NUMBER.finditer(text))


class _Formula(_Words):
    def is_in(self, statement: Statement) -> bool:
        return statement.is_announced or bool(re.search(r"[\d\\=^√π$]", statement.text))

    def grade(self, statement: Statement, golds: Sequence[str]) -> Grade:
        text = _DIGRESSION.sub("", statement.bold[-1] if statement.bold else statement.plain)
        inline = re.findall(r"\$([^$]+)\$", text)
        stated = inline[-1] if inline else re.split(r"\b(?:is|are|equals|get|at)\b:?", text)[-1]
        stated = stated.strip(" .")
        readings = (stated, stated.rpartition("=")[2])
        return Grade(
            stated, any(same_formula(r, gold) for gold in golds for r in dict.fromkeys(readings))
        )


@dataclass
class _Option(_Words):
    options: dict[str, str]

    def is_in(self, statement: Statement) -> bool:
        if self._by_letter(statement) or self._by_text(statement):
            return True
        # It may still commit to something that is no option.
        if all(NUMBER.fullmatch(undecorated(text)) for text in self.options.values()):
            return _Number(self.asked).is_in(statement)
        return statement.is_announced and super().is_in(statement)

    def grade(self, statement: Statement, golds: Sequence[str]) -> Grade:
        letters, texts = self._by_letter(statement), self._by_text(statement)
        is_bare = len(words(statement.plain)) <= 1 + max(
            len(words(t)) for t in self.options.values()
        )
        if len(letters or texts) > 1 or (is_bare and letters and texts and letters != texts):
            return Grade()
        stated = next(iter(letters or texts), undecorated(statement.plain).strip(" ."))
        return Grade(stated, any(gold.strip("().") == stated for gold in golds[:1]))

    def _by_letter(self, statement: Statement) -> set[str]:
        text = _asserted(statement)
        if len(text.strip("*()[]. ")) == 1:
            text = text.upper()
        # A letter that is said to be wrong is not chosen.
        if re.search(r"\b(?:is|are) (?:incorrect|wrong|not\b)|: Incorrect", statement.plain) and (
            not statement.is_announced
        ):
            return set()
        # The full stop of "B. Option A is ..." ends no sentence, as that of an initial wouldn't.
        text = re.sub(r"(?<=\b[A-Z])\. (?=(?:Option|Choice|The|This|It)\b).*", "", text)
        return {"".join(groups) for groups in _LETTER.findall(text)} & self.options.keys()

    def _by_text(self, statement: Statement) -> set[str]:
        number, text = _Number(self.asked).chosen(statement), _asserted(statement)

        def names(option: str) -> bool:
            if wanted := NUMBER.fullmatch(undecorated(option)):
                return number is not None and same_number(number, wanted, self.asked)
            return self._names(re.sub(r" than .*", "", text).replace("**", ""), option)

        said = {letter: option for letter, option in self.options.items() if names(option)}
        # "New York City" also mentions the option "New York".
        return {
            letter
            for letter, option in said.items()
            if not any(option != other and option in other for other in said.values())
        }
