// The gated delta rule and the causal convolution before it.
//
// A head's state is a [key_dim][value_dim] matrix, kept in strips of kStrip columns. Each token decays
// it, corrects what it holds for the token's key, and reads it with the token's query.
//
// Strips do not depend on each other, so a prompt is taken in chunks: one strip stays in the nearest cache
// while all of a chunk's tokens pass over it, once each. The arithmetic is that of decode, bit for bit.
#pragma once

#include "linear.h"

namespace tokometer::TOKOMETER_ISA {

constexpr int kChunkTokens = 32;

inline float* slot_at(const Delta& op, int slot) { return op.states + size_t(slot) * op.slot_floats; }

// Writes silu(convolution) of up to kConvChannels channels to op.mixed.
inline void convolve(const Delta& op, const StateRun& run, int first_channel) {
  const int count = min(kConvChannels, op.channels - first_channel), kept = op.taps - 1;
  float window[kMaxTaps][kConvChannels] = {};  // the last inputs, oldest first
  const auto history = [&](int slot, int tap) {
    return slot_at(op, slot) + tap * op.channels + first_channel;
  };
  for (int tap = 0; tap < kept && run.load_slot >= 0; ++tap) {
    __builtin_memcpy(window[tap], history(run.load_slot, tap), count * sizeof(float));
  }
  for (int row = run.row; row < run.row + run.tokens; ++row) {
    __builtin_memcpy(window[kept], op.projected + size_t(row) * op.width + first_channel,
                     count * sizeof(float));
    for (int i = 0; i < count; i += kLanes) {
      Floats sum{};
      for (int tap = 0; tap <= kept; ++tap) {
        const Floats x = load(window[tap] + i);
        sum = fma(x, load_first(op.conv + tap * op.channels + first_channel + i, count - i), sum);
        if (tap) store(window[tap - 1] + i, x);
      }
      store_first(op.mixed + size_t(row) * op.channels + first_channel + i, activate(Gate::silu, sum),
                  count - i);
    }
    for (int tap = 0; tap < kept && op.save_slots[row] >= 0; ++tap) {
      __builtin_memcpy(history(op.save_slots[row], tap), window[tap], count * sizeof(float));
    }
  }
}

// Scales a query or key to length `length`.
inline void normalise(const float* x, int count, float length, float* out) {
  const float scale = length * inverse_rms(x, count, 1e-6f / count) / __builtin_sqrtf(count);
  for (int i = 0; i < count; ++i) out[i] = x[i] * scale;
}

inline const float* gates_of(const Delta& op, int row) {
  return op.projected + size_t(row) * op.width + op.channels;
}

// What one token does to one head.
struct DeltaToken {
  float query[kMaxDeltaWidth];
  float key[kMaxDeltaWidth];
  const float* value;
  float* read;  // what the query finds in the state
  float beta;
  float decay;

  void prepare(const Delta& op, int row, int head) {
    const int keys = op.key_heads * op.key_dim;
    const float* mixed = op.mixed + size_t(row) * op.channels;
    const int key_head = op.tiled ? head % op.key_heads : head / (op.value_heads / op.key_heads);
    normalise(mixed + key_head * op.key_dim, op.key_dim, 1 / __builtin_sqrtf(op.key_dim), query);
    normalise(mixed + keys + key_head * op.key_dim, op.key_dim, 1, key);
    value = mixed + 2 * keys + head * op.value_dim;
    read = op.out + (size_t(row) * op.value_heads + head) * op.value_dim;
    const float* rates =
        gates_of(op, row) + op.value_heads * op.value_dim + head;  // beta, and later the step
    beta = 1 / (1 + __builtin_expf(-rates[0]));
    const float step = rates[op.value_heads] + op.step_bias[head];
    decay = __builtin_expf(op.decay[head] * (step > 20 ? step : __builtin_log1pf(__builtin_expf(step))));
  }
};

// A sum of a strip's rows. It has several chains, to hide the latency of an addition.
struct StripSum {
  static constexpr int kVectors = kStrip / kLanes;
  static constexpr int kChains = 4 / kVectors;
  Floats chains[kChains][kVectors] = {};

  // Calls body(row, chain, v) for each vector of a strip.
  template <class Body>
  TOKOMETER_INLINE static void walk(int rows, const Body& body) {
    int row = 0;
    for (; row + kChains <= rows; row += kChains) {
      for_tile<kChains, kVectors>([&](int chain, int v) { body(row + chain, chain, v); });
    }
    for (; row < rows; ++row) for_tile<1, kVectors>([&](int, int v) { body(row, 0, v); });
  }

  TOKOMETER_INLINE void add(int chain, int v, Floats x, float weight) {
    chains[chain][v] = fma(x, splat(weight), chains[chain][v]);
  }

  TOKOMETER_INLINE Floats total(int v) const {
    Floats sum = chains[0][v];
    for (int chain = 1; chain < kChains; ++chain) sum += chains[chain][v];
    return sum;
  }
};

// Takes the strip at `column` through some tokens. It is read at `before` and left at `after`.
[[gnu::flatten]] inline void update_strip(const Delta& op, DeltaToken* tokens, int count, int column,
                                          const float* before, float* after) {
  const int rows = op.key_dim;
  StripSum held;  // for the next token's key
  StripSum::walk(rows, [&](int row, int chain, int v) {
    if (v == 0) __builtin_prefetch(before + (rows + row) * kStrip, 0, 2);  // the next strip
    held.add(chain, v, load(before + row * kStrip + v * kLanes), tokens->key[row]);
  });
  for (DeltaToken* token = tokens; token < tokens + count; ++token, before = after) {
    const float decay = token->decay;
    Floats corrections[StripSum::kVectors];
    for (int v = 0; v < StripSum::kVectors; ++v) {
      const int first = column + v * kLanes;
      const Floats value = load_first(token->value + first, op.value_dim - first);
      corrections[v] = fma(held.total(v), splat(-decay), value) * token->beta;
    }
    const float* next_key = token + 1 < tokens + count ? token[1].key : token->key;  // the last sum is unused
    StripSum read;
    held = {};
    StripSum::walk(rows, [&](int row, int chain, int v) {
      const int at = row * kStrip + v * kLanes;
      const Floats state = fma(corrections[v], splat(token->key[row]), load(before + at) * decay);
      read.add(chain, v, state, token->query[row]);
      held.add(chain, v, state, next_key[row]);
      store(after + at, state);
    });
    for (int v = 0; v < StripSum::kVectors; ++v) {
      const int first = column + v * kLanes;
      store_first(token->read + first, read.total(v), op.value_dim - first);
    }
  }
}

// The state is updated in the slot where it is next to be saved, so saving copies nothing.
inline void delta_rule(const Delta& op, const StateRun& run, int head, int first_column, int end_column) {
  const auto state = [&](int slot) { return slot_at(op, slot) + op.history_floats + head * op.head_floats; };
  const float* before = run.load_slot >= 0 ? state(run.load_slot) : nullptr;
  DeltaToken tokens[kChunkTokens];
  for (int row = run.row, saved_at = row; row < run.row + run.tokens;) {
    while (saved_at < row || op.save_slots[saved_at] < 0) ++saved_at;
    float* after = state(op.save_slots[saved_at]);
    if (!before) {
      __builtin_memset(after + first_column * op.key_dim, 0,
                       (end_column - first_column) * op.key_dim * sizeof(float));
      before = after;
    }
    const int count = min(kChunkTokens, saved_at + 1 - row);
    for (int i = 0; i < count; ++i) tokens[i].prepare(op, row + i, head);
    for (int column = first_column; column < end_column; column += kStrip) {
      update_strip(op, tokens, count, column, before + column * op.key_dim, after + column * op.key_dim);
    }
    before = after;
    row += count;
  }
}

// Normalises and gates what each head has read.
inline void finish_delta(const Delta& op, int row) {
  for (int head = 0; head < op.value_heads; ++head) {
    float* out = op.out + (size_t(row) * op.value_heads + head) * op.value_dim;
    const float normaliser = inverse_rms(out, op.value_dim, op.eps);
    for (int i = 0; i < op.value_dim; i += kLanes) {
      const int left = op.value_dim - i;
      const Floats gate = activate(Gate::silu, load_first(gates_of(op, row) + head * op.value_dim + i, left));
      store_first(out + i, load_first(out + i, left) * normaliser * load_first(op.norm + i, left) * gate,
                  left);
    }
  }
}

}  // namespace tokometer::TOKOMETER_ISA
