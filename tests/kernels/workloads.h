// Each kernel on seeded inputs, for the checks that run without Python.
#pragma once

#include <numeric>
#include <random>

#include "runtime.h"

using namespace tokometer;
using Vector = std::vector<float>;

inline Vector random_vector(size_t size, int seed) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal;
  Vector values(size);
  for (float& value : values) value = normal(generator);
  return values;
}

// A block's scales may lie at any even place, so each odd byte is kept from making one NaN or huge.
inline std::vector<uint8_t> random_blocks(Format format, size_t size) {
  constexpr int kMxfp4Bytes = 17;
  std::mt19937 generator(1);
  std::vector<uint8_t> bytes(size);
  for (size_t i = 0; i < size; ++i) {
    bytes[i] = generator();
    if (format != Format::mxfp4 && i % 2) bytes[i] &= 0x9f;
    if (format == Format::mxfp4 && i % kMxfp4Bytes == 0) bytes[i] = 120 + bytes[i] % 4;
  }
  return bytes;
}

inline Vector products(Runtime& runtime, Format format) {
  constexpr int kOutputs = 96;
  const int inputs = format < Format::q8_0 ? 550 : 768;
  std::vector<PlainBlock> storage(runtime.packed_bytes(format, kOutputs, inputs) / sizeof(PlainBlock) + 1);
  const Matrix matrix{reinterpret_cast<uint8_t*>(storage.data()), format, kOutputs, inputs};
  Spill spill;
  if (format < Format::q8_0) {
    runtime.pack(matrix, 0, random_vector(kOutputs * inputs, 1).data(), kOutputs, spill);
  } else {
    const size_t row_bytes = runtime.packed_bytes(format, kPanel, inputs) / kPanel;
    runtime.pack_blocks(matrix, 0, random_blocks(format, kOutputs * row_bytes).data(), kOutputs, row_bytes);
  }
  const Vector norm = random_vector(inputs, 2), bias = random_vector(kOutputs, 3);
  Vector results(inputs);
  const int32_t token = 77;
  runtime.embed(matrix, &token, 1, 100, results.data());
  for (int rows = 1; rows < 20; ++rows) {
    const Gate gate = static_cast<Gate>(rows % 3);
    const int width = gate == Gate::none ? kOutputs : kOutputs / 2;
    Vector x = random_vector(rows * inputs, rows), out(rows * width, 1);
    Linear op{x.data(), nullptr, rows, norm.data(), 1e-5f, matrix, bias.data(),
              gate,     0.5f,    true, out.data(),  width, width};
    if (gate == Gate::none) op.activation = static_cast<Activation>(rows / 3 % 3);
    runtime.linear({&op, 1}, rows);
    results.insert(results.end(), out.begin(), out.end());
  }
  return results;
}

// Each expert's gates are in another format than the rest, so they are a part of their own.
inline Vector experts(Runtime& runtime, Gate gate) {
  constexpr int kExperts = 4, kActive = 2, kWidth = 550, kInner = 40, kRows = 9;
  std::deque<std::vector<PlainBlock>> storage;
  Spill spill;
  const auto random_matrix = [&](Format format, int outputs, int inputs) {
    storage.emplace_back(runtime.packed_bytes(format, outputs, inputs) / sizeof(PlainBlock) + 1);
    const Matrix matrix{reinterpret_cast<uint8_t*>(storage.back().data()), format, outputs, inputs};
    runtime.pack(matrix, 0, random_vector(outputs * inputs, storage.size()).data(), outputs, spill);
    return matrix;
  };
  std::vector<Parts> gate_up;
  std::vector<Matrix> down;
  for (int expert = 0; expert < kExperts; ++expert) {
    gate_up.push_back(
        {random_matrix(Format::f32, kInner, kWidth), random_matrix(Format::f16, kInner, kWidth)});
    down.push_back(random_matrix(Format::f16, kWidth, kInner));
  }
  const Vector x = random_vector(kRows * kWidth, 8), logits = random_vector(kRows * kExperts, 9);
  const Vector scales = random_vector(kExperts, 10), bias = random_vector(kWidth + kPanel, 11);
  const float* biases[kExperts] = {bias.data(), nullptr, bias.data() + 1, bias.data() + 2};
  Vector out(kRows * kWidth);
  int32_t read_count = 0;
  runtime.experts({.x = x.data(),
                   .rows = kRows,
                   .norm = nullptr,
                   .eps = 0,
                   .logits = logits.data(),
                   .count = kExperts,
                   .active = kActive,
                   .renormalise = true,
                   .shared = true,
                   .gate_up = gate_up.data(),
                   .down = down.data(),
                   .gate = gate,
                   .scale = 1,
                   .out = out.data(),
                   .read_count = &read_count,
                   .clamp = {7, 1.702f},
                   .scales = scales.data(),
                   .gate_up_biases = biases,
                   .down_biases = biases});
  return out;
}

inline Vector attention(Runtime& runtime, CacheFormat format) {
  constexpr int kHeads = 3, kDim = 24, kWidth = 32, kPages = 36;
  Vector cache(kPages * page_bytes(format, kWidth) / sizeof(float));
  std::vector<int32_t> pages(kPages);
  std::iota(pages.rbegin(), pages.rend(), 0);
  const Vector rope = random_vector(kPages * kPage * kDim, 4);
  Vector results;
  int32_t length = 0;
  for (const int32_t rows : {5, 540, 1, 2}) {
    Vector qkv = random_vector(rows * (kHeads + 2) * kDim, rows), out(rows * kHeads * kDim);
    const int32_t starts[] = {0, rows};
    length += rows;
    runtime.attention({qkv.data(), false, kHeads, 1, kDim, kWidth, rope.data(), kDim, nullptr, nullptr, 0,
                       0.1f, 530, format, reinterpret_cast<uint8_t*>(cache.data()), out.data()},
                      {1, starts, &length, pages.data(), kPages}, {rows, kPages, kPages * kPage});
    results.insert(results.end(), out.begin(), out.end());
  }
  return results;
}

// The widest heads, with sinks and with keys that are also the values. A second layer has only queries.
inline Vector shared_cache(Runtime& runtime, CacheFormat format) {
  constexpr int kHeads = 2, kDim = kMaxHeadWidth, kRotaryDim = 12, kPages = 17, kPositions = kPages * kPage;
  Vector cache(kPages * page_bytes(format, kDim) / sizeof(float)), query_scales(kPositions);
  std::vector<int32_t> pages(kPages);
  std::iota(pages.begin(), pages.end(), 0);
  for (int position = 0; position < kPositions; ++position) query_scales[position] = 1 + position / 1e3f;
  const Vector rope = random_vector(kPositions * kRotaryDim, 4), weights = random_vector(kDim, 5);
  Vector results;
  int32_t length = 0;
  for (const int32_t rows : {260, 1}) {
    const int32_t starts[] = {0, rows};
    length += rows;
    for (const int kv_parts : {1, 0}) {
      Vector qkv = random_vector(rows * (kHeads + kv_parts) * kDim, rows), out(rows * kHeads * kDim);
      const Attention op{
          .qkv = qkv.data(),
          .gated = false,
          .heads = kHeads,
          .kv_heads = 1,
          .head_dim = kDim,
          .width = kDim,
          .rope = rope.data(),
          .rotary_dim = kRotaryDim,
          .query_norm = nullptr,
          .key_norm = weights.data(),
          .eps = 1e-6f,
          .scale = 0.04f,
          .window = 40,
          .cache_format = format,
          .cache = reinterpret_cast<uint8_t*>(cache.data()),
          .out = out.data(),
          .rope_spread = true,
          .kv_parts = kv_parts,
          .value_norm = weights.data(),
          .query_scales = query_scales.data(),
          .sinks = weights.data(),
      };
      runtime.attention(op, {1, starts, &length, pages.data(), kPages}, {rows, kPages, kPositions});
      results.insert(results.end(), out.begin(), out.end());
    }
  }
  return results;
}

// Each operation in turn. The last row is then cleared.
inline Vector pointwise(Runtime& runtime) {
  constexpr int kRows = 3, kWidth = 9001, kStride = kWidth + 5;
  const Vector x = random_vector(kRows * kStride, 1);
  Vector out = random_vector(kRows * kWidth, 2);
  runtime.pointwise(Pointwise::rescale, nullptr, 0, 20, kRows, kWidth, out.data());
  runtime.pointwise(Pointwise::multiply, x.data(), kStride, 0, kRows, kWidth, out.data());
  runtime.pointwise(Pointwise::soft_cap, nullptr, 0, 30, kRows, kWidth, out.data());
  runtime.pointwise(Pointwise::clear, nullptr, 0, 0, 1, kWidth, out.data() + (kRows - 1) * kWidth);
  return out;
}

// One sequence that sees all of itself, with rotary positions on two axes, and then a layer norm.
inline Vector encoder(Runtime& runtime) {
  constexpr int kHeads = 2, kDim = 32, kPages = 19, kRows = 300, kAxes = 2, kHidden = kHeads * kDim;
  Vector cache(kPages * kHeads * page_bytes(CacheFormat::int16, kDim) / sizeof(float));
  std::vector<int32_t> pages(kPages), horizons(kRows, kRows - 1), positions(kRows * kAxes), axes(kDim / 2);
  std::iota(pages.begin(), pages.end(), 0);
  std::iota(positions.begin(), positions.end(), 0);
  std::fill(axes.begin(), axes.begin() + kDim / 4, 1);
  const Vector rope = random_vector(positions.size() * kDim, 4), weights = random_vector(2 * kHidden, 5);
  Vector qkv = random_vector(kRows * 3 * kHidden, 6), out(kRows * kHidden);
  const int32_t starts[] = {0, kRows};
  runtime.attention({qkv.data(),
                     false,
                     kHeads,
                     kHeads,
                     kDim,
                     kDim,
                     rope.data(),
                     kDim,
                     nullptr,
                     nullptr,
                     0,
                     0.1f,
                     kRows,
                     CacheFormat::int16,
                     reinterpret_cast<uint8_t*>(cache.data()),
                     out.data(),
                     horizons.data(),
                     positions.data(),
                     axes.data(),
                     kAxes},
                    {1, starts, &kRows, pages.data(), kPages}, {kRows, kPages, kRows * kAxes});
  runtime.layer_norm({weights.data(), weights.data() + kHidden, kHidden, 1e-5f}, out.data(), kRows,
                     out.data());
  return out;
}

inline Vector delta(Runtime& runtime) {
  constexpr int kRows = 40, kDim = 20, kChannels = 4 * kDim, kWidth = kChannels + 2 * kDim + 4;
  constexpr size_t kHistory = 3 * kChannels, kHead = kDim * 32;
  const Vector projected = random_vector(kRows * kWidth, 6), weights = random_vector(4 * kChannels, 7),
               decay(2, -0.2f);
  Vector states(kHistory + 2 * kHead), out(kRows * 2 * kDim);
  const int32_t starts[] = {0, kRows}, load_slot = -1, save_slots[kRows] = {};
  runtime.delta({projected.data(),
                 kWidth,
                 kChannels,
                 1,
                 2,
                 false,
                 kDim,
                 kDim,
                 4,
                 weights.data(),
                 decay.data(),
                 weights.data(),
                 weights.data(),
                 1e-5f,
                 states.data(),
                 states.size(),
                 kHistory,
                 kHead,
                 save_slots,
                 nullptr,
                 out.data()},
                1, starts, &load_slot, kRows, 1);
  return out;
}

inline Vector samples(Runtime& runtime) {
  const std::vector<Sampling> rows = {{0, 0, 1, 0, 0}, {1, 9, 1, 0, 0.3}, {0.7f, 0, 0.8f, 0.01f, 0.6}};
  const std::vector<int> tokens = runtime.sample(random_vector(3 * 1001, 5).data(), 1001, rows);
  return Vector(tokens.begin(), tokens.end());
}
