"""What each of vLLM's workers gains: a weight-transfer engine for buckets, and two more calls."""

from dataclasses import dataclass
from typing import Any

from safetensors.torch import load_file
from vllm.distributed.weight_transfer import WeightTransferEngine, WeightTransferEngineFactory
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.mtp_validation import disable_mtp_completeness_check
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload


@dataclass
class Bucket:
    path: str


class BucketTransfer(WeightTransferEngine):
    """Reads safetensors files. vLLM's own transports need a GPU, and the same NCCL or torch on both sides."""

    init_info_cls, update_info_cls = dict, Bucket

    def init_transfer_engine(self, init_info: object) -> None:
        """Files need no connection."""

    def shutdown(self) -> None:
        """Nor do they leave one."""

    def start_weight_update(self) -> None:
        initialize_layerwise_reload(self.model)

    def receive_weights(self, update_info: Bucket) -> None:
        with disable_mtp_completeness_check():
            self.model.load_weights(load_file(update_info.path).items())

    def finish_weight_update(self) -> None:
        finalize_layerwise_reload(self.model, self.model_config)
        # On a CPU the head multiplies by a repacked copy, which vLLM does not renew when its weight is tied.
        for part in self.model.modules():
            if self.device.type == "cpu" and isinstance(part, ParallelLMHead):
                part.quant_method.process_weights_after_loading(part)


WeightTransferEngineFactory.register_engine("k3rl", BucketTransfer)


class Extension:
    def expert_kernels(self: Any) -> list[str]:
        """The kernels that vLLM chose for MXFP4 experts."""
        methods: list[Any] = [getattr(part, "quant_method", None) for part in self.model_runner.get_model().modules()]
        return sorted({method.mxfp4_backend.name for method in methods if hasattr(method, "mxfp4_backend")})

    def divide_logits(self: Any, temperature: float) -> None:
        """vLLM applies a request's temperature only to the tokens that it samples, not to its prompt."""
        model = self.model_runner.get_model()
        vars(model).pop("compute_logits", None)
        if temperature != 1:
            plain = model.compute_logits
            model.compute_logits = lambda *args, **options: plain(*args, **options).float() / temperature
