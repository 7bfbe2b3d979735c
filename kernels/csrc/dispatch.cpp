#include "dispatch.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#define TOKOMETER_DECLARE(isa)   \
  namespace tokometer::isa {     \
  extern const Kernels kKernels; \
  }

TOKOMETER_DECLARE(avx512_bf16)
TOKOMETER_DECLARE(avx512_vnni)
TOKOMETER_DECLARE(avx512)
TOKOMETER_DECLARE(avx_vnni)
TOKOMETER_DECLARE(avx2)
TOKOMETER_DECLARE(neon)
TOKOMETER_DECLARE(portable)

namespace tokometer {
namespace {

struct Processor {
  bool avx2 = false, avx_vnni = false, avx512 = false, avx512_vnni = false, avx512_bf16 = false, neon = false;

  Processor() {
#if defined(__x86_64__)
    // Every processor with AVX2 and FMA has F16C. Not every compiler can ask about that, or about AVX-VNNI.
    constexpr unsigned kFeaturesLeaf = 7, kSecondSubleaf = 1, kAvxVnniBit = 1 << 4;
    unsigned eax = 0, ebx, ecx, edx;
    __get_cpuid_count(kFeaturesLeaf, kSecondSubleaf, &eax, &ebx, &ecx, &edx);
    avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    avx_vnni = avx2 && eax & kAvxVnniBit;
    avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
             __builtin_cpu_supports("avx512vl");
    avx512_vnni = avx512 && __builtin_cpu_supports("avx512vnni");
    avx512_bf16 = avx512_vnni && __builtin_cpu_supports("avx512bf16");
#elif defined(__aarch64__) && defined(__linux__)
    neon = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__aarch64__) && defined(__APPLE__)
    neon = true;
#endif
  }
};

}  // namespace

std::vector<const Kernels*> supported_kernels() {
  [[maybe_unused]] const Processor has;
  std::vector<const Kernels*> found;
#ifdef TOKOMETER_BUILT_avx512_bf16
  if (has.avx512_bf16) found.push_back(&avx512_bf16::kKernels);
#endif
#ifdef TOKOMETER_BUILT_avx512_vnni
  if (has.avx512_vnni) found.push_back(&avx512_vnni::kKernels);
#endif
#ifdef TOKOMETER_BUILT_avx512
  if (has.avx512) found.push_back(&avx512::kKernels);
#endif
#ifdef TOKOMETER_BUILT_avx_vnni
  if (has.avx_vnni) found.push_back(&avx_vnni::kKernels);
#endif
#ifdef TOKOMETER_BUILT_avx2
  if (has.avx2) found.push_back(&avx2::kKernels);
#endif
#ifdef TOKOMETER_BUILT_neon
  if (has.neon) found.push_back(&neon::kKernels);
#endif
  found.push_back(&portable::kKernels);
  return found;
}

}  // namespace tokometer
