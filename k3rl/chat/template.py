"""A Hugging Face model's own chat template, used so that sampled tokens are never rendered again."""

import json
import re
from collections.abc import Sequence
from typing import Any

from k3rl.chat.messages import Conversation, Message, Reply, ToolCall
from k3rl.chat.vocabulary import JsonVocabulary
from k3rl.errors import InputError

_MARK = "k3rl0reply0mark"
_SHIELD = "\U0010fffd"  # a private-use character, put inside a special token's spelling to hide it
_CALL = re.compile(r"\s*<tool_call>(.*?)</tool_call>", re.DOTALL)
_TOOLS_NOTE = (
    'You can call these tools:\n{}\nTo call one, write <tool_call>{{"name": ..., "arguments": {{...}}}}</tool_call>'
)


class Template:
    """Effort is a line of the system message. Tool calls are `<tool_call>` blocks of JSON."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = JsonVocabulary(tokenizer.backend_tokenizer.to_str())
        self.decode = self._vocabulary.decode
        names = sorted((name for name in self._vocabulary.special if name.strip()), key=len, reverse=True)
        self._special = re.compile("(" + ("|".join(map(re.escape, names)) or "(?!)") + ")")
        source = tokenizer.get_chat_template()
        self._knows_tools, self._thinks = "<tool_call>" in source, "</think>" in source

        self._exchange = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARK}]
        ending = self._special.search(self._render(self._exchange, cue=False).partition(_MARK)[2])
        if ending is None:
            raise InputError(f"The chat template of {tokenizer.name_or_path} ends a turn with no special token.")
        self._before_stop, self._stop = ending.string[: ending.start()], ending[0]
        self.stop_tokens = frozenset({self._vocabulary.special[self._stop], tokenizer.eos_token_id} - {None})
        self._cue_opens_think = self._render(self._exchange[:1]).rstrip().endswith("<think>")
        try:
            with_system = self._render([{"role": "system", "content": _MARK}, self._exchange[0]])
        except Exception:  # templates refuse a role by raising whatever they like
            with_system = ""
        self._knows_system = _MARK in with_system

    def prompt(self, conversation: Conversation) -> list[int]:
        notes = [m.content for m in conversation.messages if m.role == "system"]
        if conversation.tools and not self._knows_tools:
            notes.append(_TOOLS_NOTE.format(json.dumps(conversation.tools, ensure_ascii=False, sort_keys=True)))
        system = self._shield("\n".join([*notes, f"Reasoning effort: {conversation.effort}"]))
        rows = [self._row(m) for m in conversation.messages if m.role != "system"]
        if self._knows_system:
            rows.insert(0, {"role": "system", "content": system})
        else:
            rows[0]["content"] = f"{system}\n\n{rows[0]['content']}"
        tools = json.loads(self._shield(json.dumps(conversation.tools))) if self._knows_tools else None
        return self._encode(self._render(rows, tools=tools or None))

    def follow_up(self, messages: Sequence[Message]) -> list[int]:
        # Rendered after a stand-in exchange: a template may rewrite earlier turns, and those must stay as sampled.
        text = self._render(self._exchange + [self._row(m) for m in messages])
        return self._encode(self._stop + text.partition(_MARK)[2].partition(self._stop)[2])[1:]

    def reply(self, message: Message) -> list[int]:
        text = self._row(message)["content"]
        if self._thinks:
            opening = "" if self._cue_opens_think else "<think>\n"
            text = f"{opening}{self._shield(message.reasoning)}\n</think>\n\n{text}"
        elif message.reasoning:
            text = f"{self._shield(message.reasoning)}\n{text}"
        return self._encode(text + self._before_stop + self._stop)

    def parse(self, tokens: Sequence[int]) -> Reply:
        text, thinking, reasoning = self.decode(tokens[:-1]), len(tokens), ""
        if not tokens or tokens[-1] not in self.stop_tokens:
            return Reply(None, thinking)
        if self._thinks and "</think>" in text:
            reasoning, _, text = text.partition("</think>")
            thinking = len(self._vocabulary.encode(reasoning := reasoning.replace("<think>", "").strip()))
        try:
            blocks = [json.loads(block) for block in _CALL.findall(text)]
            calls = tuple(ToolCall(str(block["name"]), dict(block.get("arguments", {}))) for block in blocks)
        except (ValueError, LookupError, TypeError, RecursionError):
            return Reply(None, thinking)
        return Reply(Message("assistant", _CALL.sub("", text).strip(), reasoning, calls), thinking)

    def _row(self, message: Message) -> dict[str, str]:
        role, text = message.role, self._shield(message.content)
        for call in message.tool_calls:
            block = self._shield(json.dumps(vars(call), ensure_ascii=False))
            text += ("\n" if text else "") + f"<tool_call>\n{block}\n</tool_call>"
        if role == "tool" and not self._knows_tools:
            role, text = "user", f"<tool_response>\n{text}\n</tool_response>"
        return {"role": role, "content": text}

    def _render(self, rows: list[dict[str, str]], cue: bool = True, tools: Any = None) -> str:
        return self._tokenizer.apply_chat_template(rows, tools=tools, add_generation_prompt=cue, tokenize=False)

    def _shield(self, text: str) -> str:
        """Hide special tokens' spellings from the tokenizer. A shield in the text itself is doubled."""
        return self._special.sub(lambda m: m[0][0] + _SHIELD + m[0][1:], text.replace(_SHIELD, 2 * _SHIELD))

    def _encode(self, text: str) -> list[int]:
        if _SHIELD not in text:
            return self._tokenizer.encode(text, add_special_tokens=False)
        tokens = []
        for n, piece in enumerate(self._special.split(text)):
            plain = re.sub(f"{_SHIELD}({_SHIELD}?)", r"\1", piece)
            tokens += [self._vocabulary.special[piece]] if n % 2 else self._vocabulary.encode(plain)
        return tokens
