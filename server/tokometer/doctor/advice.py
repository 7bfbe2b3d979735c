"""What to do about the causes that a start on a GPU is known to fail with."""

# The first entry whose words are in the cause gives the advice.
ADVICE = (
    ("built without it", "Install PyTorch's CUDA build, with: make install TORCH_BACKEND=cuda"),
    (
        "too old",
        "Update the driver, or take a PyTorch for its CUDA, as with: make install TORCH_BACKEND=cu126",
    ),
    ("has compute capability", "The kernels need sm_80 or later. With this GPU, use --device cpu."),
    (
        "libcuda.so cannot",
        "Run ldconfig, or set TRITON_LIBCUDA_PATH to the folder that holds the driver's libcuda.so.1.",
    ),
    ("find C compiler", "Install gcc, or name a compiler in CC."),
    ("cuda_utils", "Triton compiles a module as it starts. Install gcc and Python's headers (python3-dev)."),
    ("no NVIDIA GPU is visible", "Check CUDA_VISIBLE_DEVICES, and in a container, that it was given a GPU."),
    ("CUDA error: out of memory", "End other programs on the GPU; nvidia-smi lists them."),
    ("busy or unavailable", "The GPU admits one program at a time. End the other; nvidia-smi lists it."),
    ("logits are not finite", "The model may overflow fp16. Try its bf16 files, or --device cpu."),
    ("CUDA cannot be used", "See what nvidia-smi says. To do without the GPU, use --device cpu."),
    ("GPU memory", "End other programs on the GPU, or make the model smaller as the message says."),
    (
        "GPU ran out of memory",
        "End other programs on the GPU, or make the model smaller as the message says.",
    ),
    ("--kv-cache", "Change that option, or use --device cpu."),
    ("without CUDA graphs", "Please report this, with these findings. --no-cuda-graphs skips the attempt."),
    ("runs on the CPU", "Please report this, with these findings. --device cpu skips the attempt."),
    (
        "differs from",
        "Please report this, with these findings. --device or --instruction-set picks other kernels.",
    ),
)


def advice_for(cause: str) -> str:
    """Empty for the others, which say by themselves what to do."""
    return next((advice for words, advice in ADVICE if words in cause), "")
