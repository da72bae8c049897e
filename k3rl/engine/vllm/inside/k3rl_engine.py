"""Runs vLLM for the parent process. Pickled calls come on stdin, and their results go to stdout."""

import importlib
import os
import pickle
import queue
import signal
import threading
import traceback
from itertools import count
from typing import Any, BinaryIO

Ended = tuple[int, list[int], list[float], str, list[bytes], int]  # a completion's fields, less its versions
Prompt = tuple[list[int], list[Any]]  # tokens, and images as `k3rl_vision.engine_input` takes them


class Engine:
    def start(self, arguments: dict[str, Any], routed_layers: list[int]) -> list[str]:
        """Returns the kernels of MXFP4 experts, if there are any."""
        import vllm

        self._extension = importlib.import_module(arguments["worker_extension_cls"].partition(".")[0])
        self._engine = vllm.LLMEngine.from_engine_args(vllm.EngineArgs(**arguments))
        self._routed_layers, self._adapter_ids = routed_layers, count(1)
        self._adapter: Any = None
        self._teachers: dict[str, Any] = {}
        self._dormant: set[str] = set()
        return self._engine.collective_rpc("expert_kernels")[0]

    def _add(self, name: int, prompt: Prompt, adapter: Any, **options: Any) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        params = SamplingParams(ignore_eos=True, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY, **options)
        given = self._extension.engine_input(*prompt) if prompt[1] else {"prompt_token_ids": prompt[0]}
        self._engine.add_request(str(name), given, params, lora_request=adapter)

    def _ended(self, output: Any) -> Ended:
        one = output.outputs[0]
        if one.finish_reason not in ("stop", "length", "abort"):
            raise RuntimeError(f"A request ended with {one.finish_reason}.")
        logprobs = [top[token].logprob for token, top in zip(one.token_ids, one.logprobs, strict=True)]
        routes = [] if one.routed_experts is None else one.routed_experts[:, self._routed_layers].astype("int16")
        rest = one.finish_reason, [route.tobytes() for route in routes], output.num_cached_tokens or 0
        return int(output.request_id), list(one.token_ids), logprobs, *rest

    def step(self, requests: list[tuple[int, Prompt, dict[str, Any]]]) -> list[Ended]:
        for key, prompt, options in requests:
            if not self._engine.vllm_config.use_v2_model_runner:
                # This runner counts draws from the request's start, so a next turn would repeat the last one's.
                options["seed"] = hash((options["seed"], len(prompt[0])))
            self._add(key, prompt, self._adapter, logprobs=0, **options)
        return [self._ended(output) for output in self._engine.step()]

    def abort(self) -> list[Ended]:
        from vllm.v1.engine import FinishReason

        # The synchronous engine drops an aborted request's output, so ask for it as the asynchronous one does.
        states = self._engine.output_processor.request_states
        outputs = [state.make_request_output([], None, FinishReason.ABORT, None) for state in states.values()]
        self._engine.abort_request(list(states), internal=True)
        return [self._ended(output) for output in outputs]

    def score(self, prompts: list[Prompt], temperature: float, adapter: str | None) -> list[list[float]]:
        if adapter and adapter not in self._teachers:
            self._teachers[adapter] = self._request_for(adapter)
        self._engine.collective_rpc("divide_logits", args=(temperature,))
        for number, prompt in enumerate(prompts):
            self._add(number, prompt, self._teachers[adapter] if adapter else None, max_tokens=1, prompt_logprobs=0)
        tops: dict[int, Any] = {}
        while self._engine.has_unfinished_requests():
            tops |= {int(output.request_id): output.prompt_logprobs for output in self._engine.step()}
        self._engine.collective_rpc("divide_logits", args=(1,))
        return [[tops[n][at][ids[at]].logprob for at in range(1, len(ids))] for n, (ids, _) in enumerate(prompts)]

    def _request_for(self, adapter: str) -> Any:
        from vllm.lora.request import LoRARequest

        number = next(self._adapter_ids)
        return LoRARequest(str(number), number, adapter)

    def _wake(self, part: str) -> None:
        if part in self._dormant:
            self._dormant.remove(part)
            self._engine.wake_up([part])

    def sleep(self, level: int) -> None:
        self._engine.sleep(level)
        self._dormant |= {"weights", "kv_cache"} if level else set()

    def begin(self) -> None:
        self._engine.sleep(0)  # pauses the scheduler
        self._wake("weights")  # the cache stays asleep, which leaves room to repack them
        self._engine.collective_rpc("start_weight_update")

    def load(self, path: str) -> None:
        self._engine.collective_rpc("update_weights", args=({"path": path},))

    def finish(self) -> None:
        self._engine.collective_rpc("finish_weight_update")

    def load_adapter(self, folder: str) -> None:
        self._wake("weights")
        if self._adapter:
            self._engine.remove_lora(self._adapter.lora_int_id)
        self._adapter = self._request_for(folder)
        self._engine.add_lora(self._adapter)

    def resume(self) -> None:
        self._wake("weights")
        self._wake("kv_cache")
        self._engine.wake_up(["scheduling"])
        self._engine.reset_encoder_cache()  # what the last tower made of images
        if not self._engine.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache.")


def _listen(pipe: BinaryIO, calls: queue.Queue[Any]) -> None:
    """The pipe closes however the parent ends. Then this process and its workers end too, whatever they are doing."""
    try:
        while True:
            calls.put(pickle.load(pipe))
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)


def main() -> None:
    calls: queue.Queue[Any] = queue.Queue()
    threading.Thread(target=_listen, args=(os.fdopen(os.dup(0), "rb"), calls), daemon=True).start()
    results, engine = os.fdopen(os.dup(1), "wb"), Engine()
    os.dup2(2, 1)  # vLLM logs to stdout
    while True:
        method, arguments = calls.get()
        try:
            reply: tuple[str | None, Any] = None, getattr(engine, method)(*arguments)
        except Exception as error:
            traceback.print_exc()
            reply = type(error).__name__, str(error)
        pickle.dump(reply, results)
        results.flush()


if __name__ == "__main__":
    main()
