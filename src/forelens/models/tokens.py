"""The bytes that each token of a tokenizer stands for."""

import re
from typing import Any

from forelens.runs.vocabulary import Vocabulary

# Byte-level BPE spells each byte as a character: printable ones as themselves, the rest from 256.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def vocabulary_of(tokenizer: Any) -> Vocabulary:
    # Decoding after another token keeps the leading space that some decoders strip.
    anchor = tokenizer.encode("a", add_special_tokens=False)[-1:]
    pairs = [anchor, *([*anchor, token] for token in range(len(tokenizer)))]
    decode = (
        tokenizer.backend_tokenizer.decode_batch if tokenizer.is_fast else tokenizer.batch_decode
    )
    before, *texts = decode(pairs, skip_special_tokens=False)
    pieces = tuple(
        _fragment(tokenizer.convert_ids_to_tokens(token))
        if "\ufffd" in text
        else text.removeprefix(before).encode()
        for token, text in enumerate(texts)
    )
    markers = {
        token
        for token, added in tokenizer.added_tokens_decoder.items()
        if added.special or re.fullmatch(r"<.+>", added.content)
    }
    return Vocabulary(pieces, frozenset(markers))


def _fragment(spelling: str) -> bytes:
    """The bytes of a token that is not whole characters."""
    if match := _BYTE_TOKEN.fullmatch(spelling):
        return bytes.fromhex(match[1])
    if all(character in _BYTE_OF for character in spelling):
        return bytes(_BYTE_OF[character] for character in spelling)
    return spelling.encode()
