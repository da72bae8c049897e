"""An engine that says what a test tells it to, and a chat format for it."""

from k3rl.chat.store import train_chat
from k3rl.chat.vocabulary import JsonVocabulary
from k3rl.chat.xtml import SHORT, Xtml
from k3rl.engine import Completion, Finish
from k3rl.rollout import RolloutConfig, Runner
from k3rl_sandbox import Sandboxes

CHAT = Xtml(JsonVocabulary(train_chat([], 260)[0]["tokenizer.json"].decode()), SHORT)


class ScriptedEngine:
    """`script(request)` gives the tokens of a reply."""

    def __init__(self, script):
        self.script, self.waiting, self.version = script, [], 0

    @property
    def busy(self):
        return bool(self.waiting)

    def submit(self, request):
        self.waiting.append(request)

    def step(self):
        requests, self.waiting = self.waiting, []
        replies = [(request, self.script(request)[: request.max_tokens]) for request in requests]
        return [
            Completion(
                r.key,
                t,
                [-1.0] * len(t),
                [self.version] * len(t),
                Finish.STOP if t[-1] in r.stop_tokens else Finish.LENGTH,
            )
            for r, t in replies
        ]

    def abort(self):
        requests, self.waiting = self.waiting, []
        return [Completion(request.key, finish=Finish.ABORTED) for request in requests]

    def release(self, key):
        pass

    def sleep(self):
        pass

    def weights_changed(self, version):
        self.version = version


def scripted_runner(script, environments, **settings):
    config = RolloutConfig(**{"max_tokens": 2000} | settings)
    return Runner(ScriptedEngine(script), CHAT, environments, config, Sandboxes())
