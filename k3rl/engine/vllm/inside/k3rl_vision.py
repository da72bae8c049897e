"""K3's images reach vLLM as the trainer's own patches. Importing this replaces vLLM's processor for K3.

That processor would cut them again, and needs the tokenizer and the checkpoint's own code even to start.
"""

import math
from typing import Any

import torch
from k3rl_worker import Extension  # noqa: F401 - so that each worker imports this module too
from vllm.inputs.engine import mm_input
from vllm.models.kimi_k3 import KimiK3ForConditionalGeneration
from vllm.models.kimi_k3.common.mm_preprocess import KimiK3DummyInputsBuilder, KimiK3MultiModalProcessor
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange
from vllm.multimodal.processing import BaseProcessingInfo


def engine_input(tokens: list[int], images: list[tuple[int, str, Any, tuple[int, int, int]]]) -> Any:
    """Each image is its offset in `tokens`, its digest, its patches as FP32 bytes, and their grid."""
    items, places = [], []
    for offset, _, data, (_, rows, columns) in images:
        pixels = torch.frombuffer(data, dtype=torch.float32).view(rows * columns, 3, -1)
        side = round(pixels.shape[-1] ** 0.5)
        inputs = {"pixel_values": pixels.unflatten(-1, (side, side)), "grid_thws": torch.tensor([[1, rows, columns]])}
        fields = KimiK3MultiModalProcessor._get_mm_fields_config(None, inputs, {})
        items += MultiModalKwargsItems.from_hf_inputs(inputs, fields)["image"]
        places.append(PlaceholderRange(offset, rows * columns // 4))
    hashes = [digest for _, digest, *_ in images]  # which key vLLM's prefix cache
    return mm_input(tokens, MultiModalKwargsItems({"image": items}), {"image": hashes}, {"image": places})


class Info(BaseProcessingInfo):
    def get_supported_mm_limits(self) -> dict[str, None]:
        return {"image": None}


class Processor(KimiK3MultiModalProcessor):
    requires_tokenizer = False

    def get_dummy_mm_inputs(self, mm_counts: dict[str, int], **_: Any) -> Any:
        """vLLM sets memory aside for this image, the largest that can come."""
        config = self.info.ctx.model_config
        patch, tokens = config.hf_config.vision_config.patch_size, config.max_model_len
        widest = config.multimodal_config.mm_processor_kwargs["max_side"]
        side = 2 * math.ceil(min(widest / (2 * patch), tokens**0.5))  # patches
        image = 0, "largest", bytearray(4 * 3 * (side * patch) ** 2), (1, side, side)
        return engine_input([0] * (side**2 // 4), [image])


MULTIMODAL_REGISTRY.register_processor(Processor, info=Info, dummy_inputs=KimiK3DummyInputsBuilder)(
    KimiK3ForConditionalGeneration
)
