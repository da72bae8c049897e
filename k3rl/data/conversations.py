"""Files of conversations, as `k3rl collect` and a run's synthesis write them."""

import json
from pathlib import Path

from k3rl.chat import EFFORTS, Conversation
from k3rl.data.rows import read_text
from k3rl.errors import InputError


def _is_whole(conversation: Conversation) -> bool:
    messages = conversation.messages
    roles = [message.role for message in messages]
    texts = all(isinstance(text, str) for message in messages for text in (message.content, message.reasoning))
    known = set(roles) <= {"system", "user", "assistant", "tool"} and conversation.effort in EFFORTS
    return texts and known and "assistant" in roles[conversation.given :] and roles[0] != "assistant"


def read_conversations(path: Path) -> list[Conversation]:
    conversations = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            conversations.append(Conversation.from_json({"effort": "max", "tools": [], "given": 0} | json.loads(line)))
            whole = _is_whole(conversations[-1])
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            whole = False
        if not whole:
            raise InputError(
                f'{path}, line {number}: not a conversation. Each line needs "messages", with a prompt and an '
                "assistant's turn, as `k3rl collect` writes them."
            )
    if not conversations:
        raise InputError(f"{path} holds no conversation.")
    return conversations
