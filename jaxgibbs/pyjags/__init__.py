"""pyjags's interface on jaxgibbs: write `from jaxgibbs import pyjags` in place of `import pyjags`.

Samples are dictionaries of arrays with the axes (*variable's, iteration, chain). A scalar has a first axis of 1.
"""

from jaxgibbs import __version__
from jaxgibbs.pyjags.arviz import compare, from_pyjags, loo, summary
from jaxgibbs.pyjags.chain_utilities import (
    discard_burn_in_samples,
    extract_final_iteration_from_samples_for_initialization,
    merge_consecutive_chains,
    merge_parallel_chains,
)
from jaxgibbs.pyjags.console import JagsError
from jaxgibbs.pyjags.dic import dic_samples
from jaxgibbs.pyjags.incremental_sampling import (
    EffectiveSampleSizeAndRHatCriterion,
    EffectiveSampleSizeCriterion,
    RHatDeviationCriterion,
    sample_until,
)
from jaxgibbs.pyjags.io import load_samples_dictionary_from_file, save_samples_dictionary_to_file
from jaxgibbs.pyjags.model import Model, SamplingState, check_model
from jaxgibbs.pyjags.modules import (
    get_modules_dir,
    list_modules,
    load_module,
    set_modules_dir,
    unload_module,
    version,
    version_info,
)

__all__ = [
    "EffectiveSampleSizeAndRHatCriterion",
    "EffectiveSampleSizeCriterion",
    "JagsError",
    "Model",
    "RHatDeviationCriterion",
    "SamplingState",
    "__version__",
    "check_model",
    "compare",
    "dic_samples",
    "discard_burn_in_samples",
    "extract_final_iteration_from_samples_for_initialization",
    "from_pyjags",
    "get_modules_dir",
    "list_modules",
    "load_module",
    "load_samples_dictionary_from_file",
    "loo",
    "merge_consecutive_chains",
    "merge_parallel_chains",
    "sample_until",
    "save_samples_dictionary_to_file",
    "set_modules_dir",
    "summary",
    "unload_module",
    "version",
    "version_info",
]
