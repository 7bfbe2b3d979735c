// The Walsh-Hadamard transform. It keeps dot products and is its own inverse, and it spreads an outlier over
// its group, where it would otherwise set the step of rounding for all of it.
#pragma once

#include "../simd/vector.h"

namespace tokometer::TOKOMETER_ISA {

template <int Distance = 1>
inline Floats butterflies(Floats x) {
  if constexpr (Distance < kLanes) {
    const Floats sign = (lane_numbers() & Distance) != 0 ? splat(-1) : splat(1);
    x = butterflies<2 * Distance>(fma(x, sign, swap_lanes<Distance>(x)));
  }
  return x;
}

// Works in place, on groups of the largest power of two that divides `count`, a multiple of kLanes.
TOKOMETER_INLINE void hadamard(float* x, int count) {
  const int group = count & -count;
  const float normaliser = 1 / __builtin_sqrtf(group);
  for (int i = 0; i < count; i += kLanes) store(x + i, butterflies(load(x + i) * normaliser));
  for (int distance = kLanes; distance < group; distance *= 2) {
    for (int first = 0; first < count; first += 2 * distance) {
      for (int i = first; i < first + distance; i += kLanes) {
        const Floats a = load(x + i), b = load(x + i + distance);
        store(x + i, a + b);
        store(x + i + distance, a - b);
      }
    }
  }
}

// The same for a constant power of two, in registers.
template <int Count>
TOKOMETER_INLINE void hadamard(float* x) {
  constexpr int kVectors = Count / kLanes;
  const float normaliser = 1 / __builtin_sqrtf(Count);
  Floats parts[kVectors];
  TOKOMETER_UNROLL
  for (int v = 0; v < kVectors; ++v) parts[v] = butterflies(load(x + v * kLanes) * normaliser);
  TOKOMETER_UNROLL
  for (int bit = 0; bit < __builtin_ctz(kVectors); ++bit) {
    TOKOMETER_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int partner = v ^ (1 << bit);
      if (partner < v) continue;
      const Floats a = parts[v], b = parts[partner];
      parts[v] = a + b;
      parts[partner] = a - b;
    }
  }
  TOKOMETER_UNROLL
  for (int v = 0; v < kVectors; ++v) store(x + v * kLanes, parts[v]);
}

}  // namespace tokometer::TOKOMETER_ISA
