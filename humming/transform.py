"""Between standard tensors and the packed form, and the call that vLLM imports from here."""

from humming._facade import lazy_names
from humming._functional.packing import (
    Arrangement,
    can_fold,
    can_run,
    check_device,
    choose_arrangement,
    has_folded_form,
    repack,
    select_activation,
    unpack,
    wait_for_writes,
)

__all__ = [
    "Arrangement",
    "can_fold",
    "can_run",
    "check_device",
    "choose_arrangement",
    "has_folded_form",
    "repack",
    "select_activation",
    "unpack",
    "wait_for_writes",
]

__getattr__ = lazy_names(__name__, {"humming.vllm.prepare": ["prepare_and_transform_humming_tensors"]})
