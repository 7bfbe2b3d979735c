// Weight formats that keep a checkpoint's own precision.
//
// A format has a Block of weights and a Staged group of one row's activations, each for kInputs inputs,
// and four functions:
//   pack, unpack   move one output's kGroup weights into and out of a block
//   stage          converts kGroup activations
//   multiply       sums[Rows][Vectors] = staged rows times the panel's outputs from `column` on
#pragma once

#include "../ops.h"
#include "prefetch.h"

namespace tokometer::TOKOMETER_ISA {

template <int Rows, int Vectors, class Body>
[[gnu::always_inline]] inline void for_tile(const Body& body) {
  TOKOMETER_UNROLL
  for (int row = 0; row < Rows; ++row) {
    TOKOMETER_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) body(row, vector);
  }
}

// sums[row][vector] += scalar(row) * weights(vector), with each operand loaded once.
template <int Rows, int Vectors, class Sum, class Weights, class Scalar, class Dot>
[[gnu::always_inline]] inline void outer_product(Sum (&sums)[Rows][Vectors], const Weights& weights,
                                                 const Scalar& scalar, const Dot& dot) {
  decltype(weights(0)) loaded[Vectors];
  TOKOMETER_UNROLL
  for (int vector = 0; vector < Vectors; ++vector) loaded[vector] = weights(vector);
  TOKOMETER_UNROLL
  for (int row = 0; row < Rows; ++row) {
    const auto x = scalar(row);
    TOKOMETER_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[row][v] = dot(sums[row][v], loaded[v], x);
  }
}

constexpr auto multiply_add = [](Floats sum, Floats weights, float x) { return fma(weights, splat(x), sum); };

inline uint16_t to_f16(float x) {
  uint16_t halves[kLanes];
  store_f16(halves, splat(x));
  return halves[0];
}

inline float from_f16(uint16_t half) {
  const uint16_t halves[kLanes] = {half};
  return load_f16(halves)[0];
}

inline Halves to_bf16(Floats x) {
  const Words bits = Words(x), nearest_even = bits + 0x7fff + (bits >> 16 & 1);
  return __builtin_convertvector((x == x ? nearest_even : bits | 0x400000) >> 16, Halves);
}

// Formats whose weights widen to f32 in registers. Self::weights(block, input, column) does that.
template <class Self>
struct Widening {
  static constexpr int kInputs = kGroup;

  struct Staged {
    float x[kGroup];
  };

  static void stage(const float* x, Staged& staged) { __builtin_memcpy(staged.x, x, sizeof staged); }

  template <class Block>
  static void unpack(const Block& block, int column, float* weights) {
    for (int input = 0; input < kGroup; ++input) {
      weights[input] = Self::weights(block, input, column / kLanes * kLanes)[column % kLanes];
    }
  }

  template <int Rows, int Vectors, class Blocks>
  static void multiply(Blocks blocks, int groups, int column, const Staged* staged, Prefetcher& prefetcher,
                       float (*out)[kPanel]) {
    Floats sums[Rows][Vectors] = {};
    Prefetcher ahead = prefetcher;
    for (int group = 0; group < groups; ++group, staged += Rows) {
      const auto& block = blocks[group];
      for (int pair = 0; pair < kGroup; pair += 2) {
        ahead.consumed<sizeof block / kGroup / kPanel * 2 * Vectors * kLanes>();
        TOKOMETER_UNROLL
        for (int odd = 0; odd < 2; ++odd) {
          const auto weights = [&](int v) {
            return Self::weights(block, (pair & ~1) + odd, column + v * kLanes);
          };
          const auto x = [&](int row) { return staged[row].x[pair + odd]; };
          if constexpr (kLanes == 8 && Rows == 2) {
            // Holding all four vectors of weights would spill one of AVX2's sums, and cost a third more.
            TOKOMETER_UNROLL
            for (int v = 0; v < Vectors; ++v) {
              const Floats loaded = weights(v);
              for (int row = 0; row < Rows; ++row) sums[row][v] = multiply_add(sums[row][v], loaded, x(row));
            }
          } else {
            outer_product(sums, weights, x, multiply_add);
          }
        }
      }
    }
    prefetcher = ahead;
    for_tile<Rows, Vectors>([&](int row, int v) { store(out[row] + column + v * kLanes, sums[row][v]); });
  }
};

struct F32 : Widening<F32> {
  struct Block {
    float weights[kGroup][kPanel];
  };

  static Floats weights(const Block& block, int input, int column) {
    return load(block.weights[input] + column);
  }

  static void pack(const float* weights, Block& block, int column) {
    for (int input = 0; input < kGroup; ++input) block.weights[input][column] = weights[input];
  }
};

struct F16 : Widening<F16> {
  struct Block {
    uint16_t weights[kGroup][kPanel];
  };

  static Floats weights(const Block& block, int input, int column) {
    return load_f16(block.weights[input] + column);
  }

  static void pack(const float* weights, Block& block, int column) {
    uint16_t halves[kGroup];
    for (int i = 0; i < kGroup; i += kLanes) store_f16(halves + i, load(weights + i));
    for (int input = 0; input < kGroup; ++input) block.weights[input][column] = halves[input];
  }
};

// Two consecutive inputs share a lane, as the bf16 dot product wants; a shift or a mask widens one.
struct WideningBF16 : Widening<WideningBF16> {
  struct Block {
    uint32_t pairs[kGroup / 2][kPanel];
  };

  static Floats weights(const Block& block, int input, int column) {
    const Words pairs = load<Words>(block.pairs[input >> 1] + column);
    return Floats(input & 1 ? pairs & 0xffff0000 : pairs << 16);
  }

  static void to_pairs(const float* x, uint32_t* pairs) {
    for (int i = 0; i < kGroup; i += kLanes) store(pairs + i / 2, to_bf16(load(x + i)));
  }

  static void pack(const float* weights, Block& block, int column) {
    uint32_t pairs[kGroup / 2];
    to_pairs(weights, pairs);
    for (int pair = 0; pair < kGroup / 2; ++pair) block.pairs[pair][column] = pairs[pair];
  }
};

#ifdef TOKOMETER_HAS_BF16_DOT
// Rounds the activations to bf16 too, for twice the rate. Sums stay in f32.
struct BF16 : WideningBF16 {
  struct Staged {
    uint32_t pairs[kGroup / 2];
  };

  static void stage(const float* x, Staged& staged) { to_pairs(x, staged.pairs); }

  template <int Rows, int Vectors, class Blocks>
  static void multiply(Blocks blocks, int groups, int column, const Staged* staged, Prefetcher& prefetcher,
                       float (*out)[kPanel]) {
    Floats sums[Rows][Vectors] = {};
    Prefetcher ahead = prefetcher;
    for (int group = 0; group < groups; ++group, staged += Rows) {
      const auto& block = blocks[group];
      for (int pair = 0; pair < kGroup / 2; ++pair) {
        ahead.consumed<Vectors * sizeof(Words)>();
        outer_product(
            sums, [&](int v) { return load<Words>(block.pairs[pair] + column + v * kLanes); },
            [&](int row) { return Words{} + staged[row].pairs[pair]; }, dot_bf16);
      }
    }
    prefetcher = ahead;
    for_tile<Rows, Vectors>([&](int row, int v) { store(out[row] + column + v * kLanes, sums[row][v]); });
  }
};
#else
using BF16 = WideningBF16;
#endif

}  // namespace tokometer::TOKOMETER_ISA
