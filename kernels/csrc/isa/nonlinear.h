// The functions that gate or follow a product.
#pragma once

#include "../ops.h"
#include "../simd/vector.h"

namespace tokometer::TOKOMETER_ISA {

// The two plain gates are x times a sigmoid.
inline Floats activate(Gate gate, Floats x) {
  const Floats argument = gate == Gate::silu ? x : x * fma(x * x, splat(0.0713548163f), splat(1.59576912f));
  return x / (1 + exp(-argument));
}

inline Floats apply_gate(const Linear& op, Floats gate, Floats up) {
  if (op.gate != Gate::clamped) return activate(op.gate, gate) * up;
  const Floats bounded = min(splat(op.clamp.limit), gate);
  return bounded / (1 + exp(-op.clamp.alpha * bounded)) * (clamp(up, op.clamp.limit) + 1);
}

// Good to 2e-6 of the cap.
inline Floats soft_cap(Floats x, float cap) {
  const Floats decayed = exp(abs(x) * (-2 / cap));
  const Floats size = cap * (1 - decayed) / (1 + decayed);
  return x < 0 ? -size : size;
}

// GELU is max(x, 0) - |x| * Q(|x|), where Q is the tail of the normal distribution. The series is a minimax
// fit to log2(Q), which makes the result good to 2e-6 with no division.
inline Floats gelu(Floats x) {
  constexpr float kEndOfTail = 8;
  const Floats size = min(abs(x), splat(kEndOfTail));
  Floats series = fma(splat(-0.00049162999f), size, splat(0.00722398982f));
  series = fma(series, size, splat(-0.0522096631f));
  series = fma(series, size, splat(-0.459531636f));
  series = fma(series, size, splat(-1.15102278f));
  series = fma(series, size, splat(-1));
  return fma(-size, exp2_of_negative(series), max(Floats{}, x));
}

template <Activation A>
inline Floats activate(Floats x) {
  if constexpr (A == Activation::gelu) return gelu(x);
  if constexpr (A == Activation::gelu_tanh) return activate(Gate::gelu_tanh, x);
  return x;
}

}  // namespace tokometer::TOKOMETER_ISA
