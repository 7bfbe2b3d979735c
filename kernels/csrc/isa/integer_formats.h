// The formats that --quantize makes of floats. Each is a type as integer_product.h describes them, with:
//   pack, unpack   move one output's kGroup weights into and out of a block
#pragma once

#include "hadamard.h"
#include "integer_product.h"

namespace tokometer::TOKOMETER_ISA {

// Weights and activations are both rotated first, which spreads their outliers.
struct Int8
    : IntegerType<kGroup,
                  Levels{.chunk = kGroup, .span = kGroup, .largest_level = kAnyByte, .zero = kInt8Offset}> {
  static constexpr bool kPlain = true;

  uint16_t scales[kPanel];
  uint32_t quads[kGroup / 4][kPanel];

  TOKOMETER_INLINE Words levels(int, int quad, int column) const { return load<Words>(quads[quad] + column); }
  TOKOMETER_INLINE Floats scale(int, int column) const { return load_f16(scales + column); }

  struct Staging : Int8Staging<kLevels> {
    TOKOMETER_INLINE static void rotate(float* x) { hadamard<kGroup>(x); }
  };

  using Block = Int8;

  static void pack(const float* weights, Block& block, int column) {
    float rotated[kGroup];
    __builtin_memcpy(rotated, weights, sizeof rotated);
    hadamard(rotated, kGroup);
    block.scales[column] = to_f16(largest_magnitude<kGroup>(rotated) / kLargestInt8);
    const float inverse = inverse_step(from_f16(block.scales[column]));
    int8_t levels[kGroup];
    for (int i = 0; i < kGroup; i += kLanes) {
      const Floats scaled = load(rotated + i) * inverse;
      store_narrow(levels + i, round_to_ints(scaled == scaled ? clamp(scaled, kLargestInt8) : Floats{}));
    }
    for (int quad = 0; quad < kGroup / 4; ++quad) {
      block.quads[quad][column] = load<uint32_t>(levels + 4 * quad) ^ kZero * 0x01010101u;
    }
  }

  static void unpack(const Block& block, int column, float* weights) {
    decode_column(block, column, weights);
    hadamard(weights, kGroup);
  }
};

// Four bits pick one of 16 levels, which lie closer together near zero, where most weights are.
// There is no rotation: it would spread the error of large weights onto the small ones that meet
// outlying activations.
struct Int4 : IntegerType<kGroup, Levels{.span = 32, .largest_level = 117, .zero = 64}> {
  static constexpr int kSpan = kLevels.span;
  // Lloyd's algorithm on real models' spans, each scaled so that its extreme weight is near -64.
  static constexpr int8_t kValues[16] = {-64, -49, -38, -30, -23, -16, -10, -5, 0, 5, 11, 17, 24, 31, 40, 53};
  static constexpr LevelTable kTable{kValues, kZero};
  static_assert(kValues[15] + kZero == kLevels.largest_level);

  uint16_t scales[kGroup / kSpan][kPanel];
  uint32_t quads[kGroup / kSpan][kSpan / 8][kPanel];  // even quads in the low nibbles, odd ones in the high

  TOKOMETER_INLINE Words levels(int chunk, int quad, int column) const {
    const Words both = load<Words>(quads[chunk][quad / 2] + column);
    return kTable[(quad % 2 ? both >> 4 : both) & 0x0f0f0f0f];
  }
  TOKOMETER_INLINE Floats scale(int span, int column) const { return load_f16(scales[span] + column); }

  using Block = Int4;

  struct Fit {
    int8_t indices[kSpan];  // into kValues
    float scale;
    float explained;  // of the weights' sum of squares
  };

  // Rounds weights * stretch to the levels, then takes the least-squares scale.
  static Fit fit(const float* weights, float stretch) {
    Fit result;
    Floats products{}, squares{};
    for (int i = 0; i < kSpan; i += kLanes) {
      const Floats weight = load(weights + i), x = weight * stretch;
      Floats level = splat(kValues[0]);
      Ints index{};
      TOKOMETER_UNROLL
      for (int next = 1; next < 16; ++next) {
        const auto above = x > (kValues[next - 1] + kValues[next]) / 2.f;
        level = above ? splat(kValues[next]) : level;
        index -= above;
      }
      store_narrow(result.indices + i, index);
      products = fma(level, weight, products);
      squares = fma(level, level, squares);
    }
    result.scale = sum_lanes(products) / max(sum_lanes(squares), 1.f);
    result.explained = result.scale * sum_lanes(products);
    return result;
  }

  static Fit best_fit(const float* weights) {
    const float stretch = -kValues[0] * inverse_step(largest_magnitude<kSpan>(weights));
    Fit best = fit(weights, stretch);
    for (float factor = 0.8f; factor < 1.22f; factor += 0.04f) {
      for (float sign = -1; sign <= 1; sign += 2) {
        const Fit other = fit(weights, stretch * factor * sign);
        if (other.explained > best.explained) best = other;
      }
    }
    return best;
  }

  static void pack(const float* weights, Block& block, int column) {
    for (int span = 0; span < kGroup / kSpan; ++span) {
      const Fit best = best_fit(weights + span * kSpan);
      block.scales[span][column] = to_f16(best.scale);
      for (int pair = 0; pair < kSpan / 8; ++pair) {
        const int8_t* indices = best.indices + 8 * pair;
        block.quads[span][pair][column] = load<uint32_t>(indices) | load<uint32_t>(indices + 4) << 4;
      }
    }
  }

  static void unpack(const Block& block, int column, float* weights) {
    decode_column(block, column, weights);
  }
};

template <class T>
constexpr FormatKernels kQuantisedKernels = {
    .block_inputs = kGroup,
    .block_bytes = sizeof(T),
    .staged_bytes = T::kStagedBytes,
    .pack_panel = pack_panel<T>,
    .pack_blocks = nullptr,
    .unpack_row = unpack_row<T>,
    .stage_row = stage_integer_row<typename T::Staging>,
    .multiply_slice = multiply_integer_slice<T>,
};

}  // namespace tokometer::TOKOMETER_ISA
