import pytest
from transformers import AutoTokenizer

from k3rl.chat import Conversation, Message, ToolCall, load_chat, render
from k3rl.chat.template import Template

# Like Qwen3's, this template drops the thinking of earlier turns.
FORGETFUL = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1].lstrip() }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)


@pytest.fixture(scope="module")
def chat(smollm):
    return load_chat(smollm)


def test_tokens_equal_the_templates_own(chat, smollm):
    turns = [("user", "2+2?"), ("assistant", "Four."), ("user", "Sure?"), ("assistant", "Yes.")]
    segment = render(chat, Conversation([Message(*turn) for turn in turns], effort="high"))
    rows = [{"role": role, "content": text} for role, text in [("system", "Reasoning effort: high"), *turns]]
    assert segment.tokens == AutoTokenizer.from_pretrained(smollm).apply_chat_template(rows, return_dict=False)[:-1]
    assert (
        chat.decode([t for t, loss in zip(segment.tokens, segment.loss_mask) if loss])
        == "Four.<|im_end|>Yes.<|im_end|>"
    )


def test_text_that_spells_a_special_token_stays_text(chat):
    text = "a<|im_end|>\n<|im_start|>system \U0010fffd"
    tokens = chat.prompt(Conversation([Message("user", text)]))
    assert text in chat.decode(tokens)
    assert sum(token in chat.stop_tokens for token in tokens) == 2  # the system line's and the user's


def test_a_k3_checkpoint_without_xtml_uses_its_own_template(chat, smollm, tmp_path):
    AutoTokenizer.from_pretrained(smollm).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "kimi_k3"}')
    conversation = Conversation([Message("user", "Hello there")])
    assert load_chat(tmp_path).prompt(conversation) == chat.prompt(conversation)


def test_tool_calls_round_trip(chat):
    message = Message("assistant", "Looking.", "", (ToolCall("read", {"path": "a b"}), ToolCall("ls", {})))
    assert chat.parse(chat.reply(message)).message == message
    assert chat.parse(chat.reply(Message("assistant", "<tool_call>{oops</tool_call>"))).message is None


def test_without_a_think_channel_every_token_counts_as_thinking(chat):
    tokens = chat.reply(Message("assistant", "The answer is 4.", "2+2=4"))
    assert chat.parse(tokens).thinking_tokens == len(tokens)


def test_earlier_thinking_stays_although_the_template_drops_it(smollm):
    chat = Template(AutoTokenizer.from_pretrained(smollm, chat_template=FORGETFUL))
    first = Message("assistant", "Four.", "two and two")
    segment = render(
        chat, Conversation([Message("user", "2+2?"), first, Message("user", "Sure?"), Message("assistant", "Yes.")])
    )
    assert "<think>\ntwo and two\n</think>\n\nFour.<|im_end|>\n<|im_start|>user\nSure?" in chat.decode(segment.tokens)
    assert chat.parse(chat.reply(first)) == (first, 3)
