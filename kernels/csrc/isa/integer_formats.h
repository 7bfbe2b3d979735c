// Quantised weight formats. Each group of kGroup weights shares an f16 scale, and multiplies
// activations that are quantised to int8 in the same groups. See float_formats.h for the interface.
#pragma once

#include "float_formats.h"

namespace tokometer::TOKOMETER_ISA {

constexpr int kQuads = kGroup / 4;  // a dot product takes four consecutive inputs per lane

template <int Count>
struct Values {
  static constexpr int kVectors = Count / kLanes;
  Floats parts[kVectors];

  float largest_magnitude() const {
    Floats largest{};
    for (const Floats part : parts) largest = max(largest, abs(part));
    return max_lanes(largest);
  }

  // The step of their int8 levels. It is NaN if one is not finite, which rounding would otherwise hide.
  float activation_scale() const {
    Floats poison{};
    for (const Floats part : parts) poison += part * 0;
    return largest_magnitude() / 127 + sum_lanes(poison);
  }

  // Writes the nearest multiples of `scale` and returns their sum.
  int quantise(float scale, void* bytes) const {
    const float inverse = scale > 1e-30f ? 1 / scale : 0;
    Ints total{};
    for (int i = 0; i < kVectors; ++i) {
      const Floats scaled = parts[i] * inverse;  // NaN would round to an integer that overflows the sum
      const Ints rounded = round_to_ints(scaled == scaled ? clamp(scaled, 127) : Floats{});
      store(static_cast<int8_t*>(bytes) + i * kLanes, __builtin_convertvector(rounded, Quarters));
      total += rounded;
    }
    return sum_lanes(total);
  }
};

struct Group : Values<kGroup> {
  template <int Distance = 1>
  void butterflies() {
    if constexpr (Distance < kLanes) {
      const Floats sign = (lane_numbers() & Distance) != 0 ? splat(-1) : splat(1);
      for (Floats& part : parts) part = fma(part, sign, swap_lanes<Distance>(part));
    } else {
      constexpr int apart = Distance / kLanes;
      TOKOMETER_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        if (i & apart) continue;
        const Floats a = parts[i], b = parts[i + apart];
        parts[i] = a + b;
        parts[i + apart] = a - b;
      }
    }
    if constexpr (Distance * 2 < kGroup) butterflies<Distance * 2>();
  }

  // The Walsh-Hadamard transform: it keeps dot products, and is its own inverse.
  Group rotated() const {
    Group result = *this;
    result.butterflies();
    for (Floats& part : result.parts) part *= 1 / __builtin_sqrtf(kGroup);
    return result;
  }
};

// Self::weights(block, quad, column) gives the bytes for Self::dot, with Self::kOffset added.
template <class Self>
struct Quantised {
  static constexpr int kInputs = kGroup;

  struct Staged {
    uint32_t quads[kQuads];
    float scale;
    int32_t start;  // cancels what the weights' offset adds to the dot product
  };

  static void stage_group(const Group& x, Staged& staged) {
    staged.scale = x.activation_scale();
    staged.start = -Self::kOffset * x.quantise(staged.scale, staged.quads);
  }

  template <class Block>
  static Group dequantise(const Block& block, int column) {
    const float scale = from_f16(block.scales[column]);
    float weights[kGroup];
    for (int input = 0; input < kGroup; ++input) {
      const Bytes bytes = Self::weights(block, input / 4, column / kLanes * kLanes);
      weights[input] = scale * int8_t(bytes[column % kLanes * 4 + input % 4] - Self::kOffset);
    }
    return load<Group>(weights);
  }

  template <int Rows, int Vectors, class Block>
  static void multiply(const Block* blocks, int groups, int column, const Staged* staged,
                       Prefetcher& prefetcher, float (*out)[kPanel]) {
    const auto total = [&](int row, int v) { return out[row] + column + v * kLanes; };
    for_tile<Rows, Vectors>([&](int row, int v) { store(total(row, v), Floats{}); });
    Prefetcher ahead = prefetcher;
    for (int group = 0; group < groups; ++group, staged += Rows) {
      const Block& block = blocks[group];
      Ints sums[Rows][Vectors];
      for_tile<Rows, Vectors>([&](int row, int v) { sums[row][v] = Ints{} + staged[row].start; });
      ahead.consumed<sizeof block.scales * Vectors * kLanes / kPanel>();
      for (int pair = 0; pair < kQuads; pair += 2) {
        ahead.consumed<sizeof block.quads * 2 / kQuads * Vectors * kLanes / kPanel>();
        TOKOMETER_UNROLL
        for (int odd = 0; odd < 2; ++odd) {
          outer_product(
              sums, [&](int v) { return Self::weights(block, (pair & ~1) + odd, column + v * kLanes); },
              [&](int row) { return Bytes(Words{} + staged[row].quads[pair + odd]); }, Self::dot);
        }
      }
      // The f32 totals stay in memory, which leaves every register to the integer sums.
      Floats scales[Vectors];
      for (int v = 0; v < Vectors; ++v) scales[v] = load_f16(block.scales + column + v * kLanes);
      for_tile<Rows, Vectors>([&](int row, int v) {
        const Floats scale = scales[v] * staged[row].scale;
        store(total(row, v), fma(to_floats(sums[row][v]), scale, load(total(row, v))));
      });
    }
    prefetcher = ahead;
  }
};

// Weights and activations are both rotated first. That spreads an outlier over its group, where it
// would otherwise set the step for all of it.
struct Int8 : Quantised<Int8> {
  static constexpr int kOffset = kInt8Offset;

  struct Block {
    uint16_t scales[kPanel];
    uint32_t quads[kQuads][kPanel];
  };

  static Ints dot(Ints sums, Bytes weights, Bytes x) { return dot_int8(sums, weights, x); }

  static Bytes weights(const Block& block, int quad, int column) {
    return load<Bytes>(block.quads[quad] + column);
  }

  static void stage(const float* x, Staged& staged) { stage_group(load<Group>(x).rotated(), staged); }

  static void pack(const float* weights, Block& block, int column) {
    const Group group = load<Group>(weights).rotated();
    block.scales[column] = to_f16(group.largest_magnitude() / 127);
    uint32_t quads[kQuads];
    group.quantise(from_f16(block.scales[column]), quads);
    for (int q = 0; q < kQuads; ++q) block.quads[q][column] = quads[q] ^ kOffset * 0x01010101u;
  }

  static void unpack(const Block& block, int column, float* weights) {
    store(weights, dequantise(block, column).rotated());
  }
};

// Four bits pick one of 16 levels, which lie closer together near zero, where most weights are.
// There is no rotation: it would spread the error of large weights onto the small ones that meet
// outlying activations.
struct Int4 : Quantised<Int4> {
  static constexpr int kOffset = kInt7Offset;
  // Lloyd's algorithm on heavy-tailed groups, each scaled so that its extreme weight is -64.
  static constexpr int8_t kLevels[16] = {-64, -48, -37, -28, -21, -15, -10, -5, 0, 5, 10, 16, 23, 31, 40, 54};

  struct Block {
    uint16_t scales[kPanel];
    uint32_t quads[kQuads / 2][kPanel];  // even quads in the low nibbles, odd ones in the high
  };

  static Ints dot(Ints sums, Bytes weights, Bytes x) { return dot_int7(sums, weights, x); }

  struct Table {
    uint8_t bytes[sizeof(Bytes)];
  };
  static constexpr Table kTable = [] {
    Table table{};
    for (size_t i = 0; i < sizeof table; ++i) table.bytes[i] = kLevels[i % 16] + kOffset;
    return table;
  }();

  static Bytes weights(const Block& block, int quad, int column) {
    const Words both = load<Words>(block.quads[quad >> 1] + column);
    return lookup(load<Bytes>(&kTable), Bytes((quad & 1 ? both >> 4 : both) & 0x0f0f0f0f));
  }

  static void stage(const float* x, Staged& staged) { stage_group(load<Group>(x), staged); }

  struct Fit {
    uint32_t quads[kQuads];  // an index into kLevels in each byte
    float scale;
    float explained;  // of the weights' sum of squares
  };

  // Rounds weights * stretch to the levels, then takes the least-squares scale.
  static Fit fit(const Group& group, float stretch) {
    Fit result;
    Floats products{}, squares{};
    for (int i = 0; i < Group::kVectors; ++i) {
      const Floats x = group.parts[i] * stretch;
      Floats level = splat(kLevels[0]);
      Ints index{};
      TOKOMETER_UNROLL
      for (int next = 1; next < 16; ++next) {
        const auto above = x > (kLevels[next - 1] + kLevels[next]) / 2.f;
        level = above ? splat(kLevels[next]) : level;
        index = above ? Ints{} + next : index;
      }
      store(result.quads + i * kLanes / 4, __builtin_convertvector(index, Quarters));
      products = fma(level, group.parts[i], products);
      squares = fma(level, level, squares);
    }
    result.scale = sum_lanes(products) / max(sum_lanes(squares), 1.f);
    result.explained = result.scale * sum_lanes(products);
    return result;
  }

  static void pack(const float* weights, Block& block, int column) {
    const Group group = load<Group>(weights);
    const float magnitude = group.largest_magnitude();
    const float stretch = magnitude > 1e-30f ? 64 / magnitude : 0;
    Fit best = fit(group, stretch);
    for (float factor = 0.8f; factor < 1.22f; factor += 0.04f) {
      for (float sign = -1; sign <= 1; sign += 2) {
        const Fit other = fit(group, stretch * factor * sign);
        if (other.explained > best.explained) best = other;
      }
    }
    block.scales[column] = to_f16(best.scale);
    for (int q = 0; q < kQuads; q += 2) block.quads[q / 2][column] = best.quads[q] | best.quads[q + 1] << 4;
  }

  static void unpack(const Block& block, int column, float* weights) {
    store(weights, dequantise(block, column));
  }
};

}  // namespace tokometer::TOKOMETER_ISA
