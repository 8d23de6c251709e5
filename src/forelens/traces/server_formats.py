"""Read the JSON that servers and their users' scripts write into requests and replies.

vLLM's offline output has no fixed JSON form, so a record is recognised by its fields alone.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from forelens.errors import TRACE_FILE_BYTES, InputError
from forelens.textfiles import CellError, Notes, Turn, as_text, json_records, read_turns

Record = dict[str, Any]

_NAMES = {
    "key": ("custom_id", "question_id", "id"),
    "completions": ("choices", "outputs"),
    "prompt": ("prompt_text", "prompt"),
    "prompt ids": ("prompt_token_ids", "prompt_ids"),
    "text": ("text", "generated_text", "completion", "output", "response"),
    "ids": ("token_ids", "output_token_ids", "output_ids"),
    "thought": ("reasoning", "reasoning_content", "thinking"),
}
# A server passes these to the chat template, with all of `chat_template_kwargs`.
_TEMPLATE_FIELDS = ("reasoning_effort", "documents", "tools")
_FAILURES = ("abort", "error", "content_filter")


@dataclass(frozen=True)
class Request:
    """What is known of a prompt. It may be nothing."""

    ids: tuple[int, ...] = ()
    text: str = ""
    turns: tuple[Turn, ...] = ()
    """The last is the user's."""
    thinking: bool = True
    template_options: Record = field(default_factory=dict)
    begun: str = ""
    """The start of the reply, where the request has the model continue one."""

    @property
    def known(self) -> bool:
        return bool(self.ids or self.text or self.turns)

    def filled_from(self, other: "Request") -> "Request":
        return Request(
            self.ids or other.ids,
            self.text or other.text,
            self.turns or other.turns,
            self.thinking and other.thinking,
            other.template_options | self.template_options,
            self.begun or other.begun,
        )


@dataclass(frozen=True)
class Reply:
    """One completion, as a file gives it."""

    place: str
    key: str
    """The name that the file gives its question, if any."""
    index: int
    """Among the completions of its request."""
    request: Request
    ids: tuple[int, ...]
    text: str
    thought: str
    """Where a server has moved it out of `text`."""
    is_message: bool
    """It came as a chat message, which a server may have stripped of its markers."""
    finish_reason: str


@dataclass
class TraceFiles:
    """The replies in some files, and the batch input lines that hold their prompts."""

    notes: Notes
    _replies: list[Reply] = field(default_factory=list)
    _requests: dict[str, tuple[list[Request], int]] = field(default_factory=dict)
    """By custom_id, the prompts that were sent, and how many times each was completed."""
    _answered: set[str] = field(default_factory=set)

    def read(self, path: Path) -> None:
        for line, record in json_records(path, TRACE_FILE_BYTES, "trace file"):
            try:
                self._add(record, f"{path.name}, line {line}")
            except CellError as error:
                raise InputError(f"{path}, line {line}: {error}") from None

    def joined_replies(self) -> Iterator[Reply]:
        for key in self._requests:
            if key not in self._answered:
                self.notes.count("Requests with no output line", key)
        for reply in self._replies:
            prompts, samples = self._requests.get(reply.key, ([Request()], 1))
            sent = prompts[min(reply.index // samples, len(prompts) - 1)]
            yield replace(reply, request=reply.request.filled_from(sent))

    def _add(self, record: Record, place: str) -> None:
        # The id of a bare response names the response.
        key = "" if record.get("object") and "custom_id" not in record else _key(record)
        if "custom_id" in record and isinstance(record.get("body"), dict):
            sent = _sent_requests(record["body"])
            if self._requests.setdefault(key, sent) != sent:
                raise CellError(f"the custom_id {key} names two requests. Give each its own.")
            return
        self._answered.add(key)
        if (body := _successful_body(record)) is None:
            self.notes.count("Failed requests left out", place)
            return
        if isinstance(body.get("model"), str):
            self.notes.add(f"Traces were written by the model {as_text(body['model'])}.")
        request, completions = _exchange(body)
        if not completions:
            self.notes.count("Records with no reply left out", place)
        for number, completion in enumerate(completions):
            reply = _reply(completion, request, key, number, place)
            if reply.finish_reason in _FAILURES:
                self.notes.count("Failed requests left out", place)
            else:
                self._replies.append(reply)


def _successful_body(record: Record) -> Record | None:
    body: Any = record
    if "custom_id" in record and isinstance(response := record.get("response", ""), dict | None):
        if not response or response.get("status_code", 200) != 200:
            return None
        body = response.get("body", response)
    failed = not isinstance(body, dict) or record.get("error") or body.get("error")
    return None if failed or body.get("finished") is False else body


def _exchange(body: Record) -> tuple[Request, list[Record]]:
    """A record's prompt, and each of its completions."""
    completions, messages = _field(body, "completions"), body.get("messages")
    # Beside a reply of the record's own, plain texts in `choices` are the question's options.
    has_reply = _field(body, "text") is not None or bool(messages)
    if isinstance(completions, list) and not (has_reply and _are_options(completions)):
        found = [each if isinstance(each, dict) else {"text": each} for each in completions]
        return _request(body), found
    if _field(body, "text") is not None or _field(body, "ids") is not None:
        return _request(body), [body]
    if not (isinstance(messages, list) and messages):
        raise CellError(
            "found no `outputs`, `choices`, `messages` or `text`. Give vLLM's offline or batch "
            "output, chat or completion bodies, or messages."
        )
    *earlier, last = messages
    if not (isinstance(last, dict) and last.get("role") == "assistant"):
        return Request(), []
    return _request(body | {"messages": earlier}), [body | {"message": last}]


def _are_options(choices: list[Any]) -> bool:
    return not any(isinstance(e, dict) and e.keys() - {"text", "label"} for e in choices)


def _sent_requests(body: Record) -> tuple[list[Request], int]:
    """A completion request may hold several prompts, each completed `n` times in turn."""
    prompts, samples = body.get("prompt"), body.get("n")
    if not (isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list)):
        return [_request(body)], 1
    requests = [_request({"prompt": prompt}) for prompt in prompts]
    return requests, max(samples, 1) if isinstance(samples, int) else 1


def _request(body: Record) -> Request:
    prompt, ids, messages = _field(body, "prompt"), _field(body, "prompt ids"), body.get("messages")
    if isinstance(prompt, list):
        if prompt and isinstance(prompt[0], dict):
            messages, prompt = prompt, None
        else:
            ids, prompt = ids or prompt, None
    turns = _turns(messages) if messages else ()
    begun = ""
    if messages and turns and turns[-1][0] == "assistant" and body.get("continue_final_message"):
        content = messages[-1]["content"]
        turns, begun = turns[:-1], content if isinstance(content, str) else turns[-1][1]
    if turns and turns[-1][0] != "user":
        raise CellError("the turn before the reply is not the user's. Remove the record.")
    options = {name: body[name] for name in _TEMPLATE_FIELDS if body.get(name) is not None}
    if isinstance(given := body.get("chat_template_kwargs"), dict):
        options |= given
    thinking = False not in (options.get("enable_thinking"), options.get("thinking"))
    return Request(_ids(ids), _text(prompt), turns, thinking, options, begun)


def _reply(completion: Record, request: Request, key: str, number: int, place: str) -> Reply:
    message, index = completion.get("message"), completion.get("index")
    is_message = isinstance(message, dict)
    source = message if isinstance(message, dict) else completion
    text = source.get("content") if is_message else _field(source, "text")
    if is_message and isinstance(text, list):
        ((_, text),) = _turns([{"role": "assistant", "content": text}])
    return Reply(
        place,
        key,
        index if isinstance(index, int) and index >= 0 else number,
        Request(_ids(_field(completion, "prompt ids"))).filled_from(request),
        _ids(_field(completion, "ids")),
        _text(text),
        _text(_field(source, "thought")),
        is_message,
        _text(completion.get("finish_reason")),
    )


def _field(record: Record, role: str) -> Any:
    return next((record[name] for name in _NAMES[role] if record.get(name) is not None), None)


def _key(record: Record) -> str:
    key = _field(record, "key")
    return _text(str(key) if isinstance(key, int | float) else key).strip()


def _turns(messages: Any) -> tuple[Turn, ...]:
    try:
        return tuple(read_turns(messages))
    except CellError:
        raise CellError(
            "each message needs a role and text; images and tool calls can't be read. Mend or "
            "remove the record."
        ) from None


def _text(value: Any) -> str:
    """Unlike a cell's text, with its spaces."""
    if not isinstance(value, str | None):
        raise CellError(f"found {value!a:.60} where text belongs. Mend or remove the record.")
    as_text(value)  # Refuses half a character.
    return value or ""


def _ids(value: Any) -> tuple[int, ...]:
    if value is not None and not (isinstance(value, list) and set(map(type, value)) <= {int}):
        raise CellError(f"found {value!a:.60} where token ids belong. Write a list of integers.")
    return tuple(value or ())
