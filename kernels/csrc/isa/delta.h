// The gated delta rule and the causal convolution before it.
//
// A head's state is a [key_dim][value_dim] matrix, kept in strips one vector wide. Each token decays
// it, corrects what it holds for the token's key, and reads it with the token's query.
#pragma once

#include "linear.h"

namespace tokometer::TOKOMETER_ISA {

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

// The sum of term(i) for i in [0, count), in several chains to hide the latency of an addition.
template <class Term>
[[gnu::always_inline]] inline Floats sum_over(int count, const Term& term) {
  Floats sums[4] = {};
  int i = 0;
  for (; i + 4 <= count; i += 4) {
    TOKOMETER_UNROLL
    for (int chain = 0; chain < 4; ++chain) sums[chain] += term(i + chain);
  }
  for (; i < count; ++i) sums[0] += term(i);
  return sums[0] + sums[1] + sums[2] + sums[3];
}

// One token of one head. The state is read at `before` and written at `after`, which may be the same.
inline void delta_step(const Delta& op, int row, int head, const float* before, float* after) {
  const int key_dim = op.key_dim, value_dim = op.value_dim, keys = op.key_heads * key_dim;
  const float* mixed = op.mixed + size_t(row) * op.channels;
  const float* gates = op.projected + size_t(row) * op.width + op.channels;
  const float* rates = gates + op.value_heads * value_dim + head;  // beta, and later the step
  const int key_head = op.tiled ? head % op.key_heads : head / (op.value_heads / op.key_heads);
  const float* own_query = mixed + key_head * key_dim;
  float query[kMaxHeadWidth], key[kMaxHeadWidth], read[kMaxHeadWidth];
  normalise(own_query, key_dim, 1 / __builtin_sqrtf(key_dim), query);
  normalise(own_query + keys, key_dim, 1, key);
  const float beta = 1 / (1 + __builtin_expf(-rates[0]));
  const float step = rates[op.value_heads] + op.step_bias[head];
  const float decay =
      __builtin_expf(op.decay[head] * (step > 20 ? step : __builtin_log1pf(__builtin_expf(step))));

  for (int column = 0; column < value_dim; column += kLanes) {
    const float* old_strip = before + column * key_dim;
    float* new_strip = after + column * key_dim;
    const Floats held = sum_over(key_dim, [&](int i) {
      __builtin_prefetch(old_strip + (key_dim + i) * kLanes, 0, 2);
      return load(old_strip + i * kLanes) * key[i];
    });
    const Floats value = load_first(mixed + 2 * keys + head * value_dim + column, value_dim - column);
    const Floats correction = (value - held * decay) * beta;
    store(read + column, sum_over(key_dim, [&](int i) {
            const Floats state = fma(correction, splat(key[i]), load(old_strip + i * kLanes) * decay);
            store(new_strip + i * kLanes, state);
            return state * query[i];
          }));
  }

  const float normaliser = inverse_rms(read, value_dim, op.eps);
  float* out = op.out + (size_t(row) * op.value_heads + head) * value_dim;
  for (int i = 0; i < value_dim; i += kLanes) {
    const int left = value_dim - i;
    const Floats gate = activate(Gate::silu, load_first(gates + head * value_dim + i, left));
    store_first(out + i, load(read + i) * normaliser * load_first(op.norm + i, left) * gate, left);
  }
}

// The state is updated in the slot where it is next to be saved, so saving copies nothing.
inline void delta_rule(const Delta& op, const StateRun& run, int head) {
  const auto state = [&](int slot) { return slot_at(op, slot) + op.history_floats + head * op.head_floats; };
  const float* before = run.load_slot >= 0 ? state(run.load_slot) : nullptr;
  for (int row = run.row, saved_at = row; row < run.row + run.tokens; ++row) {
    while (saved_at < row || op.save_slots[saved_at] < 0) ++saved_at;
    float* after = state(op.save_slots[saved_at]);
    if (!before) before = static_cast<float*>(__builtin_memset(after, 0, op.head_floats * sizeof(float)));
    delta_step(op, row, head, before, after);
    before = after;
  }
}

}  // namespace tokometer::TOKOMETER_ISA
