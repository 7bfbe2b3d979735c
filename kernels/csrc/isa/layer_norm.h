// The norm of encoders, which centres a row before it scales it.
#pragma once

#include "../ops.h"
#include "../simd/vector.h"

namespace tokometer::TOKOMETER_ISA {

// The variance takes a pass of its own: the mean of squares would lose it beside a large mean.
inline void layer_norm(const LayerNorm& norm, const float* x, float* out) {
  const auto [weight, bias, width, eps] = norm;
  Floats sums{};
  for (int i = 0; i < width; i += kLanes) sums += load_first(x + i, width - i);
  const float mean = sum_lanes(sums) / width;
  Floats squares{};
  for (int i = 0; i < width; i += kLanes) {
    const Floats centred = load_first(x + i, width - i, mean) - mean;
    squares = fma(centred, centred, squares);
  }
  const float normaliser = 1 / __builtin_sqrtf(sum_lanes(squares) / width + eps);
  for (int i = 0; i < width; i += kLanes) {
    const int left = width - i;
    const Floats normed = (load_first(x + i, left) - mean) * normaliser;
    store_first(out + i, fma(normed, load_first(weight + i, left), load_first(bias + i, left)), left);
  }
}

}  // namespace tokometer::TOKOMETER_ISA
