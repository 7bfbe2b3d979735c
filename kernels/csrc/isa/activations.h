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

  static void stage(const float* x, Staged& staged) {
    const float largest = largest_magnitude<kInputs>(x);
    if (!(largest < kInfinity)) {
      staged = {{}, __builtin_nanf(""), {}};
      return;
    }
    const float step = staged.step = largest / level_of_largest(x, largest);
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
  static int level_of_largest(const float* x, float largest) {
    constexpr int kTerms = 2 * L.short_quads();
    constexpr int kRoom = kLargestInt16 / L.largest_level - kTerms / 2;  // rounding adds up to 1/2 a term
    constexpr int kStride = max(4 * L.short_quads(), kLanes);
    if constexpr (!kGuardsShortSums || kRoom >= kTerms * kLargestInt8) return kLargestInt8;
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
    const float fitting = kRoom * (largest / max_lanes(sums));  // NaN if all are 0
    return fitting < kLargestInt8 ? max(int(fitting), 1) : kLargestInt8;
  }

  static Floats short_sums(Floats x) {
    const Floats pairs = x + swap_lanes<1>(x);
    return L.short_quads() == 1 ? pairs : sum_across_quads(pairs);
  }
};

}  // namespace tokometer::TOKOMETER_ISA
