"""Conversations and chat formats."""

from k3rl.chat.messages import EFFORTS, ChatFormat, Conversation, Effort, Message, Reply, ToolCall, images_in, render
from k3rl.chat.store import load_chat

__all__ = [
    "EFFORTS",
    "ChatFormat",
    "Conversation",
    "Effort",
    "Message",
    "Reply",
    "ToolCall",
    "images_in",
    "load_chat",
    "render",
]
