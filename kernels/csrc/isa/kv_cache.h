// Writes keys and values to pages, as integers (see ../ops.h for the layout).
#pragma once

#include "../ops.h"
#include "activations.h"
#include "hadamard.h"
#include "prefetch.h"

namespace tokometer::TOKOMETER_ISA {

// One KV head's part of a page. `Level` is int16_t or int8_t.
template <class Level>
struct Page {
  // At 8 bits, the few large dimensions that many models' keys have would leave the others too few levels.
  static constexpr bool kRotated = sizeof(Level) == 1;

  static Level* keys(const Attention& op, const TokenRun& run, int page) {
    const size_t bytes = 2 * kPage * (op.width * sizeof(Level) + sizeof(float));
    return reinterpret_cast<Level*>(op.cache + (size_t(run.pages[page]) * op.kv_heads + run.kv_head) * bytes);
  }
  static Level* values(Level* keys, int width) { return keys + kPage * width; }
  static float* key_steps(Level* keys, int width) {
    return reinterpret_cast<float*>(keys + 2 * kPage * width);
  }
  static float* value_steps(Level* keys, int width) { return key_steps(keys, width) + kPage; }
};

// Calls body.operator()<Level>() with the cache's type of integer.
template <class Body>
inline void with_level(const Attention& op, const Body& body) {
  if (op.cache_format == CacheFormat::int8) return body.template operator()<int8_t>();
  body.template operator()<int16_t>();
}

// Rounds a head to op.width integers, and returns their step, which is NaN if the head is not finite.
// They are no longer than kLongest as a vector, so the dot product of any two heads fits 32 bits.
// A query always has 16 bits, but is rotated if the keys are.
template <class Level>
float round_head(const Attention& op, const float* head, bool rotated, Level* levels) {
  constexpr float kLongest = 46000;
  constexpr float kLargest = sizeof(Level) == 1 ? kLargestInt8 : kLargestInt16;
  float padded[kMaxHeadWidth];
  for (int i = 0; i < op.width; i += kLanes) store(padded + i, load_first(head + i, op.head_dim - i));
  if (rotated) hadamard(padded, op.width);
  Floats largest{}, squares{};
  for (int i = 0; i < op.width; i += kLanes) {
    largest = max(largest, abs(load(padded + i)));
    squares = fma(load(padded + i), load(padded + i), squares);
  }
  const float length = __builtin_sqrtf(sum_lanes(squares));
  if (!(length < kInfinity)) {
    __builtin_memset(levels, 0, op.width * sizeof(Level));
    return __builtin_nanf("");
  }
  const float step = max(max_lanes(largest) / kLargest, length / kLongest), inverse = inverse_step(step);
  for (int i = 0; i < op.width; i += kLanes)
    store_narrow(levels + i, round_to_ints(load(padded + i) * inverse));
  return step;
}

inline float* head_at(const Attention& op, int row, int head) {
  return op.qkv +
         (size_t(row) * ((1 + op.gated) * op.heads + op.kv_parts * op.kv_heads) + head) * op.head_dim;
}

// One head of consecutive tokens lies a whole row apart each time, which no hardware prefetcher follows.
TOKOMETER_INLINE void prefetch_head(const Attention& op, const float* head) {
  for (int i = 0; i < op.head_dim; i += kCacheLine / sizeof(float)) __builtin_prefetch(head + i);
}

// A token's cosines and sines. Those that come from several rows of the table are gathered in `mixed`.
inline const float* angles_of(const Attention& op, int row, int position, float* mixed) {
  if (!op.positions) return op.rope + size_t(position) * op.rotary_dim;
  const int32_t* positions = op.positions + size_t(row) * op.axes;
  const int half = op.rotary_dim / 2;
  for (int i = 0; i < half; ++i) {
    const float* angles = op.rope + size_t(positions[op.rope_axes ? op.rope_axes[i] : 0]) * op.rotary_dim;
    mixed[i] = angles[i];
    mixed[half + i] = angles[half + i];
  }
  return mixed;
}

inline void normalise_head(const Attention& op, float* head, const float* norm) {
  if (!norm) return;
  const float normaliser = inverse_rms(head, op.head_dim, op.eps);
  for (int i = 0; i < op.head_dim; ++i) head[i] *= normaliser * norm[i];
}

inline void rotate_head(const Attention& op, float* head, const float* norm, const float* angles) {
  normalise_head(op, head, norm);
  const int half = op.rotary_dim / 2;
  float* partners = head + (op.rope_spread ? op.head_dim / 2 : half);
  for (int i = 0; i < half; i += kLanes) {
    const int left = half - i;
    const Floats cos = load_first(angles + i, left), sin = load_first(angles + half + i, left);
    const Floats a = load_first(head + i, left), b = load_first(partners + i, left);
    store_first(head + i, a * cos - b * sin, left);
    store_first(partners + i, b * cos + a * sin, left);
  }
}

template <class Level>
void cache_token(const Attention& op, const TokenRun& run, int position, const float* key,
                 const float* value) {
  using Page = Page<Level>;
  const int width = op.width, slot = position % kPage;
  Level* keys = Page::keys(op, run, position / kPage);
  Level levels[kMaxHeadWidth];
  Page::key_steps(keys, width)[slot] = round_head(op, key, Page::kRotated, levels);
  for (int i = 0; i < width; i += 2)
    __builtin_memcpy(keys + i * kPage + 2 * slot, levels + i, 2 * sizeof(Level));
  Page::value_steps(keys, width)[slot] = round_head(op, value, Page::kRotated, levels);
  Level* values = Page::values(keys, width) + slot / 2 * 2 * width + slot % 2;
  for (int i = 0; i < width; ++i) values[2 * i] = levels[i];
}

// Normalises and rotates the run's queries and keys in place, and writes keys and values to pages.
inline void rotate_and_cache(const Attention& op, const TokenRun& run) {
  const int group = op.heads / op.kv_heads;
  for (int row = run.row; row < run.row + run.tokens; ++row) {
    for (int part = 0; part < op.kv_parts; ++part) {
      prefetch_head(op, head_at(op, row, op.heads + part * op.kv_heads + run.kv_head));
    }
  }
  for (int token = 0; token < run.tokens; ++token) {
    const int row = run.row + token, position = run.position + token;
    float mixed[kMaxHeadWidth];
    const float* angles = angles_of(op, row, position, mixed);
    for (int head = run.kv_head * group; head < (run.kv_head + 1) * group; ++head) {
      rotate_head(op, head_at(op, row, head), op.query_norm, angles);
    }
    if (op.kv_parts == 0) continue;
    float* key = head_at(op, row, op.heads + run.kv_head);
    float copy_of_key[kMaxHeadWidth];
    float* value = op.kv_parts == 1 ? copy_of_key : key + op.kv_heads * op.head_dim;
    if (op.kv_parts == 1) __builtin_memcpy(value, key, op.head_dim * sizeof(float));
    normalise_head(op, value, op.value_norm);
    rotate_head(op, key, op.key_norm, angles);
    with_level(op, [&]<class Level>() { cache_token<Level>(op, run, position, key, value); });
  }
}

}  // namespace tokometer::TOKOMETER_ISA
