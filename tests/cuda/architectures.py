"""The GPUs that kernels are compiled for, each as a well-known part of its architecture.

A program may use its processor's shared memory less 1 KiB. The sizes are those in cuda_occupancy.h of
CUDA 13.0. The number of processors only decides how far small products are split.
"""

from tokometer_kernels.cuda.gpu import Gpu

KIB = 1 << 10
# The first five differ most: in their tensor cores' instructions, or in having little shared memory.
GPUS = {
    gpu.architecture: gpu
    for gpu in [
        Gpu("meta", "sm_120", 170, 99 * KIB),  # RTX 5090
        Gpu("meta", "sm_100", 148, 227 * KIB),  # B200
        Gpu("meta", "sm_89", 128, 99 * KIB),  # RTX 4090
        Gpu("meta", "sm_90", 132, 227 * KIB),  # H100
        Gpu("meta", "sm_80", 108, 163 * KIB),  # A100
        Gpu("meta", "sm_86", 82, 99 * KIB),  # RTX 3090
        Gpu("meta", "sm_121", 48, 99 * KIB),  # DGX Spark
        Gpu("meta", "sm_103", 148, 227 * KIB),  # B300
        Gpu("meta", "sm_110", 20, 227 * KIB),  # Jetson Thor
        Gpu("meta", "sm_87", 16, 163 * KIB),  # Jetson Orin
    ]
}
TENSOR_MEMORY_COLUMNS = 512  # of the architectures that have tcgen05
# The instructions that a large tile should be multiplied with, where there are better ones than mma.
BEST_TENSOR_CORES = {"sm_90": "wgmma", "sm_100": "tcgen05", "sm_103": "tcgen05", "sm_110": "tcgen05"}
