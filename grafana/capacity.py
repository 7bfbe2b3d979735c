"""The dashboard of caches, batches and the hardware's limits."""

from .panels import COUNT, MODEL, SHARE, SPEED, Panel, Rows, bars, distribution, lines, stacked
from .promql import SERVER, engine_busy, mean, over, per_second, rate, ratio, ratio_of_told, series, total

PER_SECOND = "suffix:/s"
ENGINE = "{{instance}} {{model}}"
NO_RAPL = "RAPL is not readable"
NO_GPU = "No GPU"
CORES = "suffix: cores"
CEILING = "The ceiling is the peak measured at start-up, or the fastest step if one has beaten it."


def rows() -> Rows:
    return {
        "Distance to the hardware's limit": limits(),
        "CPU starvation": starvation(),
        "KV and prefix cache": caches(),
        "Batching and speculation": batching(),
        "Images": images(),
        "Processes and energy": host(),
        "GPU": gpus(),
    }


def share_of_ceiling(counter: str, ceiling: str) -> str:
    """Only steps with tokens count their bytes and operations. An older server has no image seconds."""
    on_tokens = f"({engine_busy()} - {per_second('engine_image_seconds_total')} or {engine_busy()})"
    return over(
        rate(counter, "instance, model"), total(f"{on_tokens} * {series(ceiling)}", "instance, model")
    )


def limits() -> list[Panel]:
    return [
        stacked(
            "Engine busy",
            "The share of wall time spent in steps, averaged over the engines.",
            SHARE,
            {phase: f"avg({per_second(f'engine_{phase}_seconds_total')})" for phase in ("prefill", "decode")},
            8,
        ).axis_soft_max(1),
        lines(
            "Memory bandwidth used",
            "Bytes that steps needed, over what the ceiling allows in their time. This limits decode. "
            f"{CEILING} The CPU's caches can make a small model's steps that fast.",
            SHARE,
            {ENGINE: share_of_ceiling("engine_read_bytes_total", "ceiling_bytes_per_second")},
            8,
        ).axis_soft_max(1),
        lines(
            "Compute used",
            "Operations of steps, over what the ceiling allows in their time. "
            f"This limits prefill and large batches. {CEILING}",
            SHARE,
            {ENGINE: share_of_ceiling("engine_operations_total", "ceiling_operations_per_second")},
            8,
        ).axis_soft_max(1),
    ]


def starvation() -> list[Panel]:
    used = rate("engine_cpu_seconds_total", "instance, model")
    waited = rate("engine_cpu_wait_seconds_total", "instance, model")
    return [
        lines("Engine CPU by model", "Cores that each model's engine keeps busy.", CORES, {ENGINE: used}, 6),
        lines(
            "Waiting for a core",
            "Of the time that the engine's threads were ready to run, the share in which they had no core: "
            "other programs had it, or a quota held them back.",
            SHARE,
            {ENGINE: over(waited, f"{waited} + {used}")},
            6,
        )
        .max(1)
        .no_value("Idle, or not Linux"),
        lines(
            "Held back by a CPU quota",
            "Depends on hardware: it needs a control group with the CPU controller, as a container has.",
            CORES,
            {"{{instance}}": rate("cpu_throttled_seconds_total", "instance")},
            6,
        ).no_value("No quota"),
        lines(
            "Stolen by the hypervisor",
            "The share of this virtual machine's CPU time that went to others. It is not part of the wait.",
            SHARE,
            {"{{instance}}": rate("cpu_steal_seconds_total", "instance")},
            6,
        ).axis_soft_max(1),
    ]


def caches() -> list[Panel]:
    return [
        lines(
            "KV cache usage",
            "Pages that requests hold, and those that only the prefix cache holds until they are needed. "
            "A hybrid model's requests also hold slots of recurrent state, and layers with a sliding "
            "window have pages of their own.",
            SHARE,
            {
                f"requests {ENGINE}": series("kv_cache_usage_ratio"),
                f"prefix cache {ENGINE}": series("prefix_cache_usage_ratio"),
                f"state slots {ENGINE}": series("state_slots_usage_ratio"),
                f"windows {ENGINE}": series("window_cache_usage_ratio"),
            },
            8,
        ).max(1),
        lines(
            "Prefix cache hits",
            "The share of prompt tokens that did not have to be computed.",
            SHARE,
            {MODEL: ratio_of_told("cached_prompt_tokens_total", "prompt_tokens_total")},
            8,
        ).axis_soft_max(1),
        bars(
            "KV cache capacity",
            "Tokens that fit, as set by --kv-cache-tokens or the available memory.",
            COUNT,
            ENGINE,
            series("kv_cache_capacity_tokens"),
        ),
        lines(
            "Preemptions",
            "Sequences that gave up their pages because the KV cache was full.",
            PER_SECOND,
            {MODEL: rate("preemptions_total")},
            8,
        ),
        lines(
            "Tokens computed again",
            "Work that was repeated after a preemption, or for a further choice.",
            SPEED,
            {MODEL: rate("recomputed_tokens_total")},
            8,
        ),
        lines(
            "Prefix cache evictions",
            "Cached pages that were overwritten. They matter only if hits fall as well.",
            PER_SECOND,
            {MODEL: rate("prefix_cache_evictions_total")},
            8,
        ),
    ]


def batching() -> list[Panel]:
    return [
        lines(
            "Mean batch size",
            "Sequences in a step. At --max-batch, further requests wait.",
            COUNT,
            {MODEL: mean("batch_sequences")},
        ),
        distribution("Batch size", "Steps by their sequences.", COUNT, "batch_sequences", exemplars=False),
        lines(
            "Speculation acceptance",
            "The share of drafted tokens that the model confirmed. A gap means that nothing was drafted.",
            SHARE,
            {MODEL: ratio("accepted_tokens_total", "drafted_tokens_total")},
        ).axis_soft_max(1),
        lines(
            "Tokens from speculation",
            "The share of decode tokens that needed no step of their own, and the share of the decode time "
            "that a draft model or an MTP head took for them.",
            SHARE,
            {
                MODEL: ratio_of_told("accepted_tokens_total", "decode_tokens_total"),
                f"drafter's time {MODEL}": ratio("engine_draft_seconds_total", "engine_decode_seconds_total"),
            },
        ).axis_soft_max(1),
    ]


def images() -> list[Panel]:
    return [
        lines(
            "Engine time on images",
            "The share of wall time spent encoding images, which is a part of prefill. "
            "Smaller pictures, or a lower --max-image-tokens, take less.",
            SHARE,
            {ENGINE: rate("engine_image_seconds_total", "instance, model")},
        ).axis_soft_max(1),
        lines(
            "Images encoded",
            "Images that were encoded to their end.",
            PER_SECOND,
            {MODEL: rate("encoded_images_total")},
        ),
    ]


def generated_tokens() -> str:
    """Energy has no model label, so the tokens under it are those of every model."""
    return total(f"rate(tokometer_completion_tokens_total{{{SERVER}}}[$__rate_interval])", "instance")


def host() -> list[Panel]:
    process = "{{instance}} {{process}}"
    watts = rate("cpu_energy_joules_total", "instance")
    return [
        lines(
            "CPU",
            "Cores that the front and the engine keep busy.",
            CORES,
            {process: rate("process_cpu_seconds_total", "instance, process")},
        ),
        lines(
            "Memory",
            "Resident memory of the front and the engine.",
            "bytes",
            {process: series("process_resident_memory_bytes")},
        ),
        lines(
            "CPU power",
            "Depends on hardware: it needs RAPL. It covers the whole CPU packages, other programs included.",
            "watt",
            {"{{instance}}": watts},
        ).no_value(NO_RAPL),
        lines(
            "CPU energy per generated token",
            "Depends on hardware: it needs RAPL. Prefill, idle time and other programs are included.",
            "joule",
            {"{{instance}}": over(watts, generated_tokens())},
        ).no_value(f"Idle, or {NO_RAPL}"),
    ]


def gpus() -> list[Panel]:
    server, watts = "{{instance}}", rate("gpu_energy_joules_total", "instance")
    needs = "Depends on hardware: it needs an NVIDIA GPU."
    return [
        lines(
            "GPU utilisation",
            f"{needs} The share of time with any kernel running, however little of the GPU it uses.",
            SHARE,
            {server: series("gpu_utilization_ratio")},
        )
        .max(1)
        .no_value(NO_GPU),
        lines(
            "GPU memory",
            f"{needs} The KV cache is set aside at start-up, so this does not follow the load.",
            SHARE,
            {server: over(series("gpu_memory_used_bytes"), series("gpu_memory_capacity_bytes"))},
        )
        .max(1)
        .no_value(NO_GPU),
        lines("GPU power", f"{needs} Other programs are included.", "watt", {server: watts}).no_value(NO_GPU),
        lines(
            "GPU energy per generated token",
            f"{needs} Prefill, idle time and other programs are included.",
            "joule",
            {server: over(watts, generated_tokens())},
        ).no_value("Idle, or no GPU"),
    ]
