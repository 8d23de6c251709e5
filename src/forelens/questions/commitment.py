"""Find the words in which a reply commits to its answer, as a reader would. No gold is used.

A reader looks for three things, in this order:

1. An **announcement**: a box, an <answer> tag, or words such as "the answer is". The last counts.
2. In a reply that opens by working, such as "To find ...", its **conclusion**, near the end.
3. In any other, the sentence that best **responds** to the question, by taking up its words or by
   being in bold. The earliest counts, as what follows explains it, unless a later one corrects it.

Only a sentence that holds the right form of answer, such as a number, is considered.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import takewhile

from forelens.english import STOP_WORDS, stem
from forelens.questions.quantities import NUMBER

LONGEST_REPLY, LONGEST_SENTENCE = 20_000, 1_000
# A worked reply's conclusion is among this many of its last sentences.
CLOSING_SENTENCES = 3
# So few words by themselves are an answer, even if the question has them.
BARE_WORDS = 3

# Chinese and Japanese have no spaces, so each of their characters is a word.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]+")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
_BOLD = re.compile(r"\*\*(.+?)\*\*")
_TAGGED = re.compile(r"<answer>(.{0,2000}?)</answer>", re.DOTALL | re.IGNORECASE)
_LAYOUT = re.compile(r"`|\\[\[\]()]|\$\$|^[ \t>]*(?:[-*•+] +|#{1,3} +)?|✓|✅", re.MULTILINE)
_SENTENCE_BREAK = re.compile(
    r"\n|(?<=[。！？])|(?:(?<=[.!?])|(?<=[.!?][\"”)])|(?<=[.!?]\*\*))"
    r"(?<!\b[A-Z]\.)(?<!\b(?:Mr|Dr|St|Mt|vs)\.)(?<!\b[a-z]\.[a-z]\.)(?<!^\d\.)(?<!^\d\d\.) +",
    re.MULTILINE,
)
_ANNOUNCING = re.compile(
    r"(?:\banswer|\b(?:correct|right|best) (?:option|choice|one)|\bfinal result)"
    r"(?: (?:to|for) [^.?!\n]{1,200}?)?\** (?:here )?(?:is|would be|should be|must be|will be)\b:?"
    r"(?! (?:correct|incorrect|wrong|not|based|because|consistent|derived|supported)\b)"
    r"|(?:^\**(?:\w+ )?(?:answer|conclusion)|\b(?:final|correct) (?:answer|option|choice))\** ?[:=]"
    r"|(?<=[.,;] )\**answer\** ?[:=]|^[#* ]*(?:final )?answer[* ]*$"
    r"|\bI(?: would| will|'d|'ll)? (?:choose|pick|select|go with)\b|答案[是为：:]"
    # Models also write "####" before headings.
    r"|^####(?= *[-$]*\d[\d,.]* *$| (?!Step)[^#]{1,40}$)",
    re.IGNORECASE,
)
_ANNOUNCED_BEFORE = re.compile(r"(.+) is the (?:correct|right|best|final) (?:answer|option|choice)")
_STEP = re.compile(r"\W*(?:Step \d+\W*|\d\d?[.)] )", re.IGNORECASE)
_NOT_ANNOUNCING = re.compile(r"If you mean|\W*(?:Step \d+|\d\d?[.)] ).*the answer\**$", re.I)
_LISTED = re.compile(r"\W*([A-E])[.):]\** ")
_MARKED = re.compile(r"(?<!not )\bcorrect\b", re.IGNORECASE)
_LABEL = re.compile(r"[^:]{1,40}:\** \S")
_NAME = re.compile(r"[\w\s*\"'.-]+")
_FIGURE = re.compile(r"\d+(?:[.,]\d+)*")
_WORKING = re.compile(
    r"\W*(?:To |In order to|Let[ '’]|First\b|We (?:need|can|must|have|know|are|start|will)|Given\b"
    r"|Step|\d\d?[.)] |Here|Sure|Okay|I am here|Start\b|Solution)|.*:\**$",
)
_CONCLUDING = re.compile(
    r"\W*(?:So|Therefore|Thus|Hence|Consequently|In (?:conclusion|summary|short|total)"
    r"|This means)\b"
)
_CORRECTING = re.compile(r"\W*(?:Actually|Wait|No, |Correction|On second thought|I mean)")
_CONTRASTING = re.compile(r"\W*(?:But|However|Instead)\b")
_ELABORATING = re.compile(r"(?:It|They|This(?! means)|These|He|She|Other|Also|In addition)\b")
_HEADING = re.compile(
    r"(?:Step \d+\W*)?(?:Identify|Determine|Understand|Analy[sz]e|Formulate|Provide|Combine|Choose"
    r"|Calculate|Find|Compare|Give) (?:the|if|whether)\b[^:=]*"
)
_ASIDE = re.compile(
    r"\W*(?:Note|Check|Verif|Double-check|To (?:verify|check|confirm)|Let's (?:verify|check)|If )"
    r"|(?:Sure|Okay|Certainly|Of course|\w+ question)\W*$"
    r"|.*\b(?:hope (?:this|that)|let me know|feel free)\b",
    re.IGNORECASE,
)
_GIVING_UP = re.compile(
    r"\b(?:do(?:n['’]t| not) know|not sure|(?:can(?:not|['’]t)|unable to|impossible to|not possible"
    r" to) (?:be )?(?:determin|answer|tell|say|know|provide)|not enough information)",
    re.IGNORECASE,
)
_FOCUS = re.compile(
    r"\b(?:how (?:many|much)|wh(?:ich|at)(?: (?:is|was|are|were) the| kind of)?|name the) (\w+)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Statement:
    """The words in which a reply gives its answer. Bold keeps its marks."""

    text: str
    is_announced: bool = False
    ends_working: bool = False
    opening: str = ""
    """The reply's first sentence, where that may be the answer and `text` only add to it."""

    @property
    def plain(self) -> str:
        return self.text.replace("**", "").strip()

    @property
    def bold(self) -> list[str]:
        return _BOLD.findall(self.text)


def words(text: str) -> list[str]:
    """Without case or accents."""
    letters = unicodedata.normalize("NFKD", text).casefold()
    return _WORD.findall(re.sub("[\u0300-\u036f]", "", letters))


def content_stems(text: str) -> set[str]:
    return {stem(word) for word in words(text) if word not in STOP_WORDS and len(word) > 2}


def focus_of(question: str) -> set[str]:
    """The stem of what is asked for: "river" in "Which river runs through London?"."""
    return content_stems(" ".join(_FOCUS.findall(question)[-1:]))


def find_statement(
    reply: str, question: str, has_answer: Callable[[Statement], bool], *, is_whole: bool = True
) -> Statement | None:
    """None if the reply commits to nothing. A reply that is not whole was cut off."""
    reply = _both_ends(reply, LONGEST_REPLY, "\n")
    sentences = _sentences(_TAGGED.sub(lambda m: f"\nAnswer: {' '.join(m[1].split())}\n", reply))
    sentences = _without_listed_options([_both_ends(s, LONGEST_SENTENCE, " ") for s in sentences])
    if not is_whole and sentences and not re.search(r"(?:[!?}。\n]|\D\.|\*\*)\s*$", reply):
        sentences.pop()
    announcements = list(_announcements(sentences, question))
    announced = [
        (n, each) for n, each in announcements if not _asks(each.text) and has_answer(each)
    ]
    if announcements and not announced and announcements[-1][0] == len(sentences) - 1:
        return None  # It ends by announcing something that is no answer.
    if announced:
        number, statement = announced[-1]
        later = [each for each in sentences[number + 1 :] if _is_claim(each)]
        # What is announced in one of several steps may be the answer to that step alone.
        superseding = _CONCLUDING if any(map(_STEP.match, later)) else _CORRECTING
        others = (Statement(each) for each in reversed(later) if superseding.match(each))
        return next(filter(has_answer, others), statement)
    claims = [
        Statement(_STEP.sub("", each, 1) if _STEP.match(each) else each) for each in sentences
    ]
    claims = [each for each in claims if _is_claim(each.text)]
    if not claims or _GIVING_UP.search(claims[-1].text):
        return None
    claims = [each for each in claims if not _GIVING_UP.search(each.text)]
    answers = list(filter(has_answer, claims))
    if not answers and is_whole and len(words(reply)) <= BARE_WORDS and _NAME.fullmatch(reply):
        answers = list(filter(has_answer, [replace(claims[0], is_announced=True)]))
    if _WORKING.match(sentences[0]) or (len(answers) > 1 and _is_a_step(answers, question)):
        return _conclusion(claims, question, has_answer) if is_whole else None
    if not is_whole and NUMBER.search(question):
        # The start of a calculation is full of figures, and its result may be yet to come.
        first = claims[0]
        stands_out = _stresses_news(first, question) or _is_short(first)
        return first if first in answers and stands_out and "=" not in first.text else None
    if not is_whole and (focus := focus_of(question)):
        # A sentence that leaves out what is asked for may be only the first of two hops.
        answers = [each for each in answers if focus & content_stems(each.text) or _is_short(each)]
    # A reply that asks itself questions gives bare answers to those.
    return _response(answers, question, may_be_bare=not _asks(sentences[0]))


def _both_ends(text: str, longest: int, joint: str) -> str:
    return text if len(text) <= longest else text[: longest // 2] + joint + text[-longest // 2 :]


def _without_listed_options(sentences: list[str]) -> list[str]:
    """Going through the options in order chooses none, but for one that is marked as right."""
    letters = "".join(m[1] if (m := _LISTED.match(each)) else " " for each in sentences)
    if not (run := re.search("ABC(?:DE?)?", letters)):
        return sentences
    listed = sentences[run.start() : run.end()]
    marked = [f"Answer: {run[0][n]}" for n, each in enumerate(listed) if _MARKED.search(each)]
    before, after = sentences[: run.start()], sentences[run.end() :]
    if len(marked) != 1:  # If they are all announced as the answer, that is a hedge.
        marked = [" or ".join(run[0])] if before and before[-1].endswith("is:") else []
    return [*before, *marked, *after]


def _is_a_step(answers: list[Statement], question: str) -> bool:
    """Whether the first figure comes from a part of the question's, or is only worked on later."""
    first, *later = (each.plain for each in answers)
    given, said = set(_FIGURE.findall(question)), _FIGURE.findall(first)
    if "=" in first:
        return not given <= set(said) and any("=" in each or "$" in each for each in later)
    new, rest = [re.escape(each) for each in said if each not in given], " ".join(later)
    is_operand = len(new) == 1 and re.search(rf"(?<![\d.,]){new[0]}\b[^=.]*[-+*/×÷][^=.]*=", rest)
    return (
        bool(is_operand)
        and not re.search(rf"(?:=|is) \W?{new[0]}\b", rest)
        and (len(words(first)) > 4 and not given & set(re.findall(r"= \W?(\d+)", rest)))
    )


def _sentences(reply: str) -> list[str]:
    parts = (part.strip() for part in _SENTENCE_BREAK.split(_LAYOUT.sub("", reply)))
    return [part for part in parts if re.search(r"\w", part)]


def _is_claim(sentence: str) -> bool:
    is_aside = _HEADING.fullmatch(sentence) or _ASIDE.match(sentence)
    return not (is_aside or _asks(sentence) or sentence.rstrip("*").endswith(":"))


def _asks(sentence: str) -> bool:
    return sentence.rstrip('*"').endswith(("?", "？"))


def _announcements(sentences: list[str], question: str) -> Iterator[tuple[int, Statement]]:
    for number, sentence in enumerate(sentences):
        if box := last_box(sentence):
            yield number, Statement(box[1], is_announced=True)
        elif _NOT_ANNOUNCING.match(sentence):
            continue
        elif markers := list(_ANNOUNCING.finditer(sentence)):
            rest = sentence[markers[-1].end() :]
            # The marker's own bold may close after it.
            rest = rest.replace("**", "", rest.count("**") % 2).strip()
            following = iter(sentences[number + 1 : number + 3])
            while not re.search(r"\w", rest) or rest.rstrip("*").endswith(":"):
                if not (rest := next(following, "")):
                    break
            if rest in (labelled := list(takewhile(_LABEL.match, sentences[number + 1 :]))):
                rest = max(labelled, key=lambda each: _responsiveness(Statement(each), question))
            if rest and not _GIVING_UP.search(rest):
                yield number, Statement(rest, is_announced=True)
        elif before := _ANNOUNCED_BEFORE.match(sentence):
            yield number, Statement(before[1], is_announced=True)


def _conclusion(
    claims: list[Statement], question: str, has_answer: Callable[[Statement], bool]
) -> Statement | None:
    closing = list(filter(has_answer, claims[-CLOSING_SENTENCES:]))
    concluding = [each for each in claims if _CONCLUDING.match(each.text) and has_answer(each)]
    # A conclusion may be followed by a check, or by a list of why the other options are wrong.
    candidates = [*(each for each in concluding[-1:] if each not in closing), *closing]
    # A plan takes up the question's words, but what is worked out after it is the answer.
    is_result = [bool(_CONCLUDING.match(each.text)) or "=" in each.text for each in candidates]
    candidates = [
        each
        for number, each in enumerate(candidates)
        if not (_WORKING.match(each.text) and any(is_result[number + 1 :]))
    ]

    def merit(numbered: tuple[int, Statement]) -> float:
        number, statement = numbered
        is_cued = bool(_CONCLUDING.match(statement.text) or _CORRECTING.match(statement.text))
        elaborates = bool(_ELABORATING.match(statement.text))
        return _responsiveness(statement, question) + 0.4 * (is_cued - elaborates) + 0.3 * number

    _, best = max(enumerate(candidates), key=merit, default=(0, None))
    return best and replace(best, ends_working=True)


def _response(claims: list[Statement], question: str, *, may_be_bare: bool) -> Statement | None:
    if corrections := [n for n, each in enumerate(claims) if n and _CORRECTING.match(each.text)]:
        return max(claims[corrections[-1] :], key=lambda each: _responsiveness(each, question))

    def merit(numbered: tuple[int, Statement]) -> float:
        number, statement = numbered
        is_first, is_last = number == 0, number == len(claims) - 1
        repeats = len(words(statement.text)) > 2 and statement.plain in _sentences(question)
        is_bare = _is_short(statement) and is_first and may_be_bare and not repeats
        concludes = bool(_CONCLUDING.match(statement.text))
        place = 0.3 * is_first + 0.05 * is_last + (0.2 + 0.15 * is_last) * concludes + 2 * is_bare
        elaborates = not is_first and bool(_ELABORATING.match(statement.text))
        return _responsiveness(statement, question) + place - 0.2 * elaborates

    number, best = max(enumerate(claims), key=merit, default=(0, None))
    if best and number and not (_CONCLUDING.match(best.text) or _CONTRASTING.match(best.text)):
        if best.bold and claims[0].bold:
            return best
        return replace(best, opening=claims[0].text)
    return best


def _responsiveness(statement: Statement, question: str) -> float:
    """How much a sentence looks like the question with its answer filled in."""
    asked, said = content_stems(asking_part(question)), content_stems(statement.text)
    shared = len(asked & said) / max(len(asked), 1)
    has_focus = bool(focus_of(question) & said)
    return shared + 0.9 * has_focus + 0.4 * _stresses_news(statement, question)


def _stresses_news(statement: Statement, question: str) -> bool:
    is_label = re.match(r"\*\*[^*]+(?::\*\*|\*\*:)", statement.text)
    return not is_label and any(set(words(b)) - set(words(question)) for b in statement.bold)


def _is_short(statement: Statement) -> bool:
    return len(words(statement.text)) <= 4 and not _LABEL.match(statement.text)


def asking_part(question: str) -> str:
    """The part that asks, of a question that first tells a story."""
    sentences = _sentences(question)
    asking = [each for each in sentences if each.endswith("?")] or sentences
    return asking[-1] if asking else ""


def last_box(text: str) -> tuple[int, str] | None:
    r"""Where the last `\boxed{}` starts, and what it holds. None if it is absent or unclosed."""
    boxes = list(_BOX.finditer(text))
    if not boxes:
        return None
    box, depth = boxes[-1], 1
    for brace in _BRACE.finditer(text, box.end()):
        depth += {"{": 1, "}": -1}.get(brace.group(), 0)
        if depth == 0:
            return box.start(), text[box.end() : brace.start()].strip()
    return None
