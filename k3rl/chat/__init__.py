"""Conversations and chat formats."""

from k3rl.chat.messages import EFFORTS, ChatFormat, Conversation, Effort, Message, Reply, ToolCall, render
from k3rl.chat.store import load_chat

__all__ = ["EFFORTS", "ChatFormat", "Conversation", "Effort", "Message", "Reply", "ToolCall", "load_chat", "render"]
