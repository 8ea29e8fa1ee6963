"""The columns of every table, in order. docs/columns.toml says what each means.

A name that ends in a unit holds a real number. So does one marked `:real`, and one marked `:count`
holds a whole number. The rest hold text, lists and flags. New columns go at the end.
"""

from onnxprof.results.case import AXES

# These are pandas' names for the types.
REAL, COUNT = "float64", "Int64"
Columns = dict[str, str | None]
_UNITS = ("_ms", "_s", "_mb", "error", "share")


def _columns(text: str) -> Columns:
    return {
        name: REAL if name.endswith(_UNITS) else {"real": REAL, "count": COUNT}.get(mark)
        for name, _, mark in (word.partition(":") for word in text.split())
    }


_QUALITY = (
    "metric quality:real quality_drop:real quality_drop_low:real quality_drop_high:real "
    "quality_before:real quality_samples:count"
)
CASES = _columns(
    "case model provider batch threads precision opt status reason latency_ms latency_low_ms "
    "latency_high_ms mean_ms p95_ms samples_per_s load_ms first_run_ms peak_rss_mb kernels_ms "
    "raw_kernels_ms macs:count timing output_error host variant dims remainder_ms "
    "without_copies_ms peak_device_mb integer_share inserted_share unknown_share costed_share "
    "rounds:count calls:count inference_s runtime busy_share method call_ms copy_in_ms copy_out_ms "
    "idle_ms tweaks samples:count cosine:real top1_agreement:real error_samples:count fixes "
    "generate first_token_ms tokens_per_s cache_mb prompt_tokens:count workers rate "
    "served_per_s p99_ms waiting_ms running_ms back_to_back_ms cpu_cores:real weights_mb "
    f"activations_mb runtime_mb load_spike_mb {_QUALITY} size undisturbed_ms efficiency:real "
    "gpu gpu_sm_mhz:real gpu_temperature_c:real gpu_power_w:real energy_mj:real"
) | {axis.name: REAL if axis.fractions else COUNT if axis.numeric else None for axis in AXES}
# These repeat a case's settings in other tables, so that a groupby needs no merge.
_SETTINGS = "model batch:count threads:count precision size dims"
SETTINGS = _columns(_SETTINGS)

KERNELS = _columns(
    "case kernel op_type layers layer_types module origin provider calls:real time_ms raw_time_ms "
    "share macs:count flops:count bytes:count spread_ms resolved launch_ms read_bytes:count "
    "written_bytes:count parameter_bytes:count gflops_per_s gb_per_s bound ceiling_share lost_ms "
    "arithmetic implementation within pattern device_kernels block live_mb kind shape "
    "input_shapes output_shapes attributes source source_code caused_by thread_speedup:real "
    f"implementation_inferred implementation_note {_SETTINGS}"
)
SAMPLES = _columns("case sample shapes latency_ms share")
STEPS = _columns("case step:count context:count latency_ms token:count")
TENSORS = _columns("case tensor layer bytes:count read_by held_over:count")
SESSIONS = _columns(
    "model calls:count total_ms share loads:count load_ms provider threads:count replayed_ms inputs"
)
FUNCTIONS = _columns("function file line:count self_ms total_ms")
PROGRAM = _columns(
    "before_s after_s ratio:real ratio_low:real ratio_high:real quality_drop:real checked_by"
)
FINDINGS = _columns("case cause text layers time_ms command")
FIXES = _columns(
    "fix layers status reason ratio:real ratio_low:real ratio_high:real output_error "
    "error_samples:count model added_error seconds:real quality_drop:real added_drop:real"
)
_OF_CASE = SETTINGS | _columns("provider")
_TOTALS = "count time_ms share macs:count gflops_per_s lost_ms"
OP_TYPES = _columns("case op_type count time_ms share") | _OF_CASE
PATTERNS = _columns("case pattern count time_ms share") | _OF_CASE
MODULES = _columns("case module time_ms share depth") | _OF_CASE
KINDS = _columns(f"case kind {_TOTALS}") | _OF_CASE
SHAPES = _columns(f"case kind op_type shape {_TOTALS}") | _OF_CASE
LINES = _columns(f"case source source_code {_TOTALS}") | _OF_CASE
SCALING = _columns("series axis level name fixed_ms per_unit_ms exponent:real growth")
COMPARISON = _columns(
    "batch:count ratio:real ratio_low:real ratio_high:real verdict pair a b a_ms b_ms output_error "
    "error_samples:count within_limits " + _QUALITY
)
CHANGES = _columns("pair level name a_ms b_ms change_ms a_op_types b_op_types noise_ms")
HISTORY = _columns(
    "case conditions host processor hardware created commit runtime result latency_ms "
    "latency_low_ms latency_high_ms metric quality:real quality_drop:real peak_rss_mb step layers"
)
OPS = _columns(
    "suite name pass dtype provider threads:count batch:count status time_ms flops:count "
    "gflops_per_s gb_per_s error reason layout_ms latency_ms latency_low_ms latency_high_ms "
    "bytes:count ceiling_share arithmetic kernels layout oversubscribed layers case "
    "speedup_vs_fp32:real thread_speedup:real thread_efficiency:real"
)
