// Compiled once for each instruction set, with TOKOMETER_ISA as its name.
#include "attention.h"
#include "compact_format.h"
#include "delta.h"
#include "ggml_formats.h"
#include "integer_formats.h"
#include "layer_norm.h"
#include "linear.h"
#include "pointwise.h"
#include "residual.h"
#include "sample.h"

#define TOKOMETER_QUOTE(name) #name
#define TOKOMETER_NAME(name) TOKOMETER_QUOTE(name)

namespace tokometer::TOKOMETER_ISA {

// Reads whole cache lines the way decode reads weights, to measure the memory's bandwidth.
static uint32_t read_memory(const uint8_t* from, size_t bytes) {
  constexpr size_t kLead = kSlice * kPanel;  // a slice of 8-bit weights
  const bool across_pages = gains_across_pages();
  Words seen{};
  for (size_t line = 0; line + 64 <= bytes; line += 64) {
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(from) + line + kLead;
    across_pages ? fetch_across_pages(ahead) : fetch_in_order(ahead);
    for (size_t i = 0; i < 64; i += sizeof seen) seen |= load<Words>(from + line + i);
  }
  return sum_lanes(seen);
}

extern const Kernels kKernels = {
    .name = TOKOMETER_NAME(TOKOMETER_ISA),
    .tile_rows = kTileRows,
    .formats = {kFormatKernels<F32>, kFormatKernels<F16>, kFormatKernels<BF16>, kCompactKernels,
                kQuantisedKernels<Int8>, kQuantisedKernels<Int4>, ggml::kKernelsOf<ggml::Q8_0>,
                ggml::kKernelsOf<ggml::Q4_0>, ggml::kKernelsOf<ggml::Q4_1>, ggml::kKernelsOf<ggml::Q5_0>,
                ggml::kKernelsOf<ggml::Q5_1>, ggml::kKernelsOf<ggml::Q2_K>, ggml::kKernelsOf<ggml::Q3_K>,
                ggml::kKernelsOf<ggml::Q4_K>, ggml::kKernelsOf<ggml::Q5_K>, ggml::kKernelsOf<ggml::Q6_K>,
                ggml::kKernelsOf<ggml::IQ4_NL>, ggml::kKernelsOf<ggml::IQ4_XS>,
                ggml::kKernelsOf<ggml::MXFP4>},
    .finish_panel = finish_panel,
    .rotate_and_cache = rotate_and_cache,
    .attend = attend,
    .merge = merge,
    .convolve = convolve,
    .delta_rule = delta_rule,
    .finish_delta = finish_delta,
    .add_scaled = add_scaled,
    .add_normed = add_normed,
    .layer_norm = layer_norm,
    .pointwise = pointwise,
    .sample = sample,
    .read_memory = read_memory,
};

}  // namespace tokometer::TOKOMETER_ISA
