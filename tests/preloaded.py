"""What the fork server does once, so that no child has to."""

import contextlib
import os

with contextlib.suppress(ImportError):
    if os.environ.get("TESTS_ON_GPU"):
        raise ImportError("these tests need no transformers, whose import is slow and can start CUDA")
    import transformers.models.llama.modeling_llama  # noqa: F401
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    get_checkpoint_conversion_mapping("llama")
