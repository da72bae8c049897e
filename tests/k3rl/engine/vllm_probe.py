"""Runs in vLLM's environment: its K3 loader on checkpoints, and its K3 parsers on replies. JSON in, JSON out.

Only what picks a GPU kernel is replaced. The configuration, the modules and the loading are vLLM's own.
"""

import json
import sys
import tempfile
from pathlib import Path
from unittest.mock import MagicMock, patch

import vllm.v1.worker.cpu.shm  # noqa: F401 - gives torch.cuda stand-ins for streams
from safetensors.torch import load_file
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast
from vllm import EngineArgs, distributed
from vllm.config import set_current_vllm_config
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.model_executor.layers.fused_moe.oracle import mxfp4 as oracle
from vllm.model_executor.layers.quantization import mxfp4
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.models.kimi_k3.nvidia import mla
from vllm.models.kimi_k3.nvidia import model as k3
from vllm.parser import ParserManager
from vllm.utils.torch_utils import set_default_torch_dtype


def load(arguments):
    config = EngineArgs(**arguments).create_engine_config()
    marlin = oracle.Mxfp4MoeBackend.MARLIN
    with (
        set_current_vllm_config(config),
        set_default_torch_dtype(config.model_config.dtype),
        patch.object(mla, "get_attn_backend", MagicMock()) as attention,
        patch.object(mla, "get_mla_prefill_backend", MagicMock()),
        patch.object(k3, "maybe_init_gemm_rs_ar", return_value=False),
        patch.object(mxfp4, "select_deepseek_v4_mxfp4_moe_backend", return_value=(marlin, None)),
    ):
        attention().get_impl_cls()().dcp_world_size = 1
        if not distributed.model_parallel_is_initialized():
            distributed.init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp(dir=sys.argv[1])}/s", 0, "gloo")
            distributed.initialize_model_parallel()
        model = initialize_model(config)
        weights = dict(model.language_model.named_parameters())
        for weight in weights.values():
            weight.data.zero_()
        loaded = set()
        for path in sorted(Path(arguments["model"]).glob("*.safetensors")):
            loaded |= model.load_weights(load_file(path).items())
    return {
        "quantization": config.model_config.quantization,
        "unloaded": sorted(name for name in weights if f"language_model.{name}" not in loaded),
        "magnitude": sum(weight.double().abs().sum().item() for weight in weights.values()),
    }


def parse(tokenizer, tools, tokens):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(tokenizer))
    request = ChatCompletionRequest(model="k3", messages=[], tools=tools, tool_choice="auto")
    parser = ParserManager.get_parser("kimi_k3", "kimi_k3", enable_auto_tools=True)(tokenizer, request.tools)
    reasoning, content, calls = parser.parse(tokenizer.decode(tokens), request, enable_auto_tools=True)
    return [reasoning or "", content or "", [[call.name, json.loads(call.arguments)] for call in calls or []]]


if __name__ == "__main__":
    work = json.loads(Path(sys.argv[1], "work.json").read_text())
    results = {
        "loaded": [load(arguments) for arguments in work["load"]],
        "parsed": [parse(work["tokenizer"], work["tools"], tokens) for tokens in work["replies"]],
        "inputs": {backend.name: str(oracle._backend_activation_key(backend)) for backend in oracle.Mxfp4MoeBackend},
        "mxfp8": str(oracle.kMxfp8Dynamic),
    }
    Path(sys.argv[1], "results.json").write_text(json.dumps(results))
