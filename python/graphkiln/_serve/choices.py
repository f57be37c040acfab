"""Generated tokens, as the choices of OpenAI's completions and chat completions."""

from collections.abc import Callable, Sequence
from typing import Any

from graphkiln._stream import Candidate, Token

Message = dict[str, Any]
# JSON has no minus infinity. OpenAI's answers have this in its place.
LEAST_LOGPROB = -9999.0


def text_of(tokens: Sequence[Token]) -> str:
    return "".join([token.text or "" for token in tokens])


def finish_reason(tokens: Sequence[Token]) -> str | None:
    ending = tokens[-1].ending
    return "length" if ending == "capacity" else ending


class CompletionForm:
    """One for each request. `spell` gives a token's own text, if log-probabilities are wanted."""

    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, spell: Callable[[int], str] | None) -> None:
        self._spell = spell
        self._characters: dict[int, int] = {}  # That each row has been sent.

    def whole(self, tokens: Sequence[Token]) -> Message:
        """The choice for these tokens of one row."""
        return self._choice(tokens, text=text_of(tokens))

    def chunks(self, tokens: Sequence[Token]) -> list[Message]:
        """What a stream says of the next tokens of one row."""
        choice = self.whole(tokens)
        return [choice] if choice["text"] or choice["finish_reason"] or self._spell else []

    def _choice(self, tokens: Sequence[Token], **content: Any) -> Message:
        logprobs = self._logprobs(tokens, self._spell) if self._spell else None
        ending = finish_reason(tokens)
        return {"index": tokens[0].row, **content, "logprobs": logprobs, "finish_reason": ending}

    def _logprobs(self, tokens: Sequence[Token], spell: Callable[[int], str]) -> Message:
        offsets = []
        for token in tokens:
            offsets.append(self._characters.get(token.row, 0))
            self._characters[token.row] = offsets[-1] + len(token.text or "")
        return {
            "tokens": [spell(token.id) for token in tokens],
            "token_logprobs": [logprob_of(token) for token in tokens],
            "top_logprobs": [
                # Where tokens are spelled alike, the likeliest comes last, and stays.
                {spell(token.id): logprob_of(token)}
                | {spell(x.id): logprob_of(x) for x in reversed(token.top_logprobs)}
                for token in tokens
            ],
            "text_offset": offsets,
        }


class ChatForm(CompletionForm):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, spell: Callable[[int], str] | None) -> None:
        super().__init__(spell)
        self._begun: set[int] = set()

    def whole(self, tokens: Sequence[Token]) -> Message:
        return self._choice(tokens, message={"role": "assistant", "content": text_of(tokens)})

    def chunks(self, tokens: Sequence[Token]) -> list[Message]:
        row, text = tokens[0].row, text_of(tokens)
        delta = {"content": text} if row in self._begun else {"role": "assistant", "content": text}
        if row in self._begun and not (text or tokens[-1].ending or self._spell):
            return []
        self._begun.add(row)
        return [self._choice(tokens, delta=delta)]

    def _logprobs(self, tokens: Sequence[Token], spell: Callable[[int], str]) -> Message:
        def entry(token: Token | Candidate) -> Message:
            text = spell(token.id)
            # The tokenizer does not tell the bytes of a part of a character.
            own_bytes = None if "\ufffd" in text else list(text.encode())
            return {"token": text, "logprob": logprob_of(token), "bytes": own_bytes}

        content = [entry(x) | {"top_logprobs": [*map(entry, x.top_logprobs)]} for x in tokens]
        return {"content": content}


def logprob_of(token: Token | Candidate) -> float:
    return max(token.logprob or 0.0, LEAST_LOGPROB)
