"""Between standard tensors and the packed form, and the call that vLLM imports from here."""

from humming._facade import lazy_names
from humming._functional.packing import Arrangement as Arrangement
from humming._functional.packing import can_fold as can_fold
from humming._functional.packing import can_run as can_run
from humming._functional.packing import check_device as check_device
from humming._functional.packing import choose_arrangement as choose_arrangement
from humming._functional.packing import has_folded_form as has_folded_form
from humming._functional.packing import repack as repack
from humming._functional.packing import select_activation as select_activation
from humming._functional.packing import unpack as unpack
from humming._functional.packing import wait_for_writes as wait_for_writes

__getattr__ = lazy_names(__name__, {"humming.vllm.prepare": ["prepare_and_transform_humming_tensors"]})
