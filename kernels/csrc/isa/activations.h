// Rounds activations to int8, for the products of integer_product.h.
#pragma once

#include "../simd/vector.h"

namespace tokometer::TOKOMETER_ISA {

constexpr int kLargestInt8 = 127;
constexpr int kLargestInt16 = 32767;
// The largest level of a type whose weights are any signed bytes. Its zero is kInt8Offset, which is 128 where
// the dot product takes unsigned levels, and 0 elsewhere.
constexpr int kAnyByte = 255;

// The portable build has no such sums. On x86 it rounds as AVX2 does, so that the two can be compared
// closely.
#if defined(__x86_64__) && (defined(TOKOMETER_SHORT_SUMS) || !defined(__AVX2__))
constexpr bool kGuardsShortSums = true;
#else
constexpr bool kGuardsShortSums = false;
#endif

// The values of a step too small to have an inverse all become 0.
inline float inverse_step(float step) { return step > 1e-30f ? 1 / step : 0; }

// How a weight type's integers are to be read: weight = scale * (level - zero) + offset.
struct Levels {
  int chunk = 32;     // inputs whose activations share a step
  int span;           // inputs whose weights share a scale and an offset
  int largest_level;  // at most 127, or else kAnyByte
  int zero = 0;
  bool has_offset = false;

  constexpr int spans() const { return chunk / span; }

  // Without VNNI, products are summed in 16 bits, and it takes another multiplication to widen the sums.
  // This is how many quads are summed before that.
  constexpr int short_quads() const { return largest_level == kAnyByte ? 1 : span / 4; }
};

// NaN if any is: magnitudes order as their bits do, with NaN last.
template <int Count>
inline float largest_magnitude(const float* x) {
  Ints largest{};
  TOKOMETER_UNROLL
  for (int i = 0; i < Count; i += kLanes) largest = max(largest, Ints(abs(load(x + i))));
  return __builtin_bit_cast(float, reduce(largest, max<Ints>));
}

// The sum of the lanes that belong to the same half of any quad.
template <int Distance = 4>
inline Floats sum_across_quads(Floats x) {
  if constexpr (Distance < kLanes) x = sum_across_quads<2 * Distance>(x + swap_lanes<Distance>(x));
  return x;
}

// Turns a chunk of one row's activations into the form that `L` multiplies. A value that is not finite
// makes the step NaN.
template <Levels L>
struct Int8Staging {
  static constexpr int kInputs = L.chunk;

  struct Staged {
    uint32_t quads[kInputs / 4];
    float step;
    // For each span: the sum of its activations, which an offset multiplies, or what cancels the zero.
    union {
      float sum;
      int32_t start;
    } spans[L.spans()];
  };

  // What a chunk's step must leave room for.
  struct Extent {
    float largest;
    float short_sum;  // the largest magnitude that the terms of one sign in a 16-bit sum add up to
  };

  static void rotate(float*) {}

  static Extent extent_of(const float* x) {
    const float largest = largest_magnitude<kInputs>(x);
    if constexpr (!kGuarded) return {largest, 0};
    if constexpr (L.short_quads() == 1) return {largest, max(largest, largest_pair(x))};
    return {largest, largest_short_sum(x)};
  }

  static float step_for(Extent extent) {
    return extent.largest < kInfinity ? extent.largest / level_of_largest(extent) : __builtin_nanf("");
  }

  static void round(const float* x, float step, Staged& staged) {
    if (__builtin_isnan(step)) {
      staged = {{}, step, {}};
      return;
    }
    staged.step = step;
    const float inverse = inverse_step(step);
    for (int span = 0; span < L.spans(); ++span) {
      Ints total{};
      TOKOMETER_UNROLL
      for (int i = span * L.span; i < (span + 1) * L.span; i += kLanes) {
        const Ints rounded = round_to_ints(load(x + i) * inverse);
        store_narrow(reinterpret_cast<int8_t*>(staged.quads) + i, rounded);
        total += rounded;
      }
      if constexpr (L.has_offset) {
        staged.spans[span].sum = step * sum_lanes(total);
      } else {
        staged.spans[span].start = -L.zero * sum_lanes(total);
      }
    }
  }

 private:
  // Levels are not negative, so a 16-bit sum is safe if its positive activations, times the largest level,
  // fit, and its negative ones too. A step that sees to this spares the product any guard against overflow.
  // For normal activations it is int8's own step up to 6-bit levels, a quarter coarser for whole bytes, and
  // twice as coarse for int4, whose weights are far coarser still.
  static constexpr int kTerms = 2 * L.short_quads();
  static constexpr int kRoom =
      kLargestInt16 / L.largest_level - kTerms / 2;  // rounding adds up to 1/2 a term
  static constexpr bool kGuarded = kGuardsShortSums && kRoom < kTerms * kLargestInt8;

  static int level_of_largest(Extent extent) {
    if constexpr (!kGuarded) return kLargestInt8;
    const float fitting = kRoom * (extent.largest / extent.short_sum);  // NaN if all are 0
    return max(int(min(fitting, float(kLargestInt8))), 1);
  }

  // Of two terms, those of one sign add up to their sum, or else are just one of them.
  static float largest_pair(const float* x) {
    Floats sums{};
    TOKOMETER_UNROLL
    for (int i = 0; i < kInputs; i += kLanes) sums = max(sums, abs(load(x + i) + swap_lanes<1>(load(x + i))));
    return max_lanes(sums);
  }

  static float largest_short_sum(const float* x) {
    constexpr int kStride = max(4 * L.short_quads(), kLanes);
    Floats sums{};
    TOKOMETER_UNROLL
    for (int first = 0; first < kInputs; first += kStride) {
      Floats positive{}, negative{};
      TOKOMETER_UNROLL
      for (int i = first; i < first + kStride; i += kLanes) {
        positive += max(load(x + i), Floats{});
        negative -= min(load(x + i), Floats{});
      }
      sums = max(sums, max(short_sums(positive), short_sums(negative)));
    }
    return max_lanes(sums);
  }

  static Floats short_sums(Floats x) { return sum_across_quads(x + swap_lanes<1>(x)); }
};

}  // namespace tokometer::TOKOMETER_ISA
