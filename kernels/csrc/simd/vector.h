// The vector layer that every kernel is written over.
//
// Arithmetic comes from the compiler's vector types. The header for each instruction set adds:
//   fma, load_f16, store_f16
//   widen_bytes(from)             kLanes unsigned bytes, one in each lane
//   lookup(table, index)          bytes from a table of 16, which is repeated across the vector
//   load_as_shorts(from)          2 * kLanes signed bytes, widened
//   store_narrow(to, x)           each lane as an int8 or an int16, which must be able to hold it
//   dot_int16(sums, a, b)         adds, in each lane, two products of 16-bit integers
//   dot_int8(sums, levels, x)     adds, in each lane, four products of a level and a byte in [-127, 127].
//                                 A level is from 0 to 127, or is a signed byte with kInt8Offset added
// x86 without VNNI adds two such products in 16 bits first, where they may saturate. It defines
// TOKOMETER_SHORT_SUMS, and x86_integers.h has more ways to sum there.
//
// Code here and in isa/ uses nothing from the standard library that has a body: the linker would
// keep one copy of it, perhaps the one compiled for instructions that this processor lacks.
#pragma once

#include <cstddef>
#include <cstdint>

#define TOKOMETER_UNROLL _Pragma("GCC unroll 16")
#define TOKOMETER_KEEP_LOOP _Pragma("GCC unroll 1")
#define TOKOMETER_INLINE [[gnu::always_inline]] inline

// For loops over tiles of dot_int8. Where each takes a dozen instructions, the unrolled code would outgrow
// the instruction cache, and take minutes to compile.
#if defined(__AVX2__) || defined(__ARM_FEATURE_DOTPROD)
#define TOKOMETER_UNROLL_DOTS TOKOMETER_UNROLL
#else
#define TOKOMETER_UNROLL_DOTS TOKOMETER_KEEP_LOOP
#endif

namespace tokometer::TOKOMETER_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kAccumulators = 24;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kAccumulators = 10;  // 12 would fit, but compilers then spill
#elif defined(__aarch64__)
constexpr int kLanes = 4, kAccumulators = 24;
#else
constexpr int kLanes = 4, kAccumulators = 8;
#endif

using Floats = float __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Words = uint32_t __attribute__((vector_size(kLanes * 4)));
using Bytes = uint8_t __attribute__((vector_size(kLanes * 4)));
using Shorts = int16_t __attribute__((vector_size(kLanes * 4)));
using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));
using Quarters = int8_t __attribute__((vector_size(kLanes)));

template <class T = Floats>
inline T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
inline void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

}  // namespace tokometer::TOKOMETER_ISA

#if defined(__AVX512F__)
#include "avx512.h"
#elif defined(__AVX2__)
#include "avx2.h"
#elif defined(__ARM_FEATURE_DOTPROD)
#include "neon.h"
#else
#include "portable.h"
#endif

namespace tokometer::TOKOMETER_ISA {

constexpr float kInfinity = __builtin_inff();

template <class T>
constexpr T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
constexpr T max(T a, T b) {
  return a > b ? a : b;
}

// Keeps the compiler from moving loads and stores across it, where it would run out of registers.
TOKOMETER_INLINE void compiler_fence() { asm volatile("" ::: "memory"); }

inline Floats splat(float x) { return x - Floats{}; }
inline Floats abs(Floats x) { return Floats(Words(x) & 0x7fffffff); }
inline Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
inline Floats clamp(Floats x, float limit) { return min(splat(limit), max(splat(-limit), x)); }

inline Ints lane_numbers() {
  Ints numbers;
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// The first `count` floats, which may be more than a vector holds; the other lanes get `fill`.
inline Floats load_first(const float* from, int count, float fill = 0) {
  if (count >= kLanes) return load(from);
  Floats x = splat(fill);
  for (int lane = 0; lane < count; ++lane) x[lane] = from[lane];
  return x;
}

inline void store_first(float* to, Floats x, int count) {
  if (count >= kLanes) return store(to, x);
  for (int lane = 0; lane < count; ++lane) to[lane] = x[lane];
}

// Exchanges each lane with the one whose number differs in the bit `Distance`.
template <int Distance, class Vector>
inline Vector swap_lanes(Vector x) {
  Vector swapped{};
  TOKOMETER_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) swapped[lane] = x[lane ^ Distance];
  return swapped;
}

template <int Distance = kLanes / 2, class Vector, class Combine>
inline auto reduce(Vector x, Combine combine) {
  if constexpr (Distance == 0) {
    return +x[0];
  } else {
    return reduce<Distance / 2>(combine(x, swap_lanes<Distance>(x)), combine);
  }
}

template <class Vector>
inline auto sum_lanes(Vector x) {
  return reduce(x, [](Vector a, Vector b) { return a + b; });
}

inline float max_lanes(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return max(a, b); });
}

// Adding this leaves a float no bits for a fraction, so the sum's low bits are the nearest integer.
constexpr float kRounder = 0x1.8p23f;

inline Ints round_to_ints(Floats x) { return Ints(Words(x + kRounder) - Words(splat(kRounder))); }

// Good to 3e-6 of the result. Gives exactly 0 below -87, and keeps NaN.
inline Floats exp(Floats x) {
  const Floats bounded = clamp(x, 87);
  const Ints power = round_to_ints(bounded * 1.44269504f);
  const Floats rest = fma(to_floats(power), splat(-0.693147181f), bounded);
  Floats series = fma(splat(1.f / 120), rest, splat(1.f / 24));
  series = fma(series, rest, splat(1.f / 6));
  series = fma(series, rest, splat(0.5f));
  series = fma(series, rest, splat(1));
  series = fma(series, rest, splat(1));
  return x < -87 ? Floats{} : series * Floats(Words(power + 127) << 23);
}

inline float exp(float x) { return exp(splat(x))[0]; }

// 2 to the power of x, which is at most 0. Good to 4e-6. It keeps NaN, and never comes near the subnormals.
inline Floats exp2_of_negative(Floats x) {
  constexpr float kLeastPower = -80, kExponentBias = 127;
  const Floats bounded = max(splat(kLeastPower), x);
  const Floats biased = bounded + (kRounder + kExponentBias);
  const Floats rest = bounded - (biased - (kRounder + kExponentBias));
  Floats series = fma(splat(0.00958285f), rest, splat(0.0559064f));
  series = fma(series, rest, splat(0.240241f));
  series = fma(series, rest, splat(0.693124f));
  return fma(series, rest, splat(1)) * Floats(Words(biased) << 23);
}

// 1 over the root mean square.
inline float inverse_rms(const float* x, int count, float eps) {
  Floats squares{};
  for (int i = 0; i < count; i += kLanes) {
    const Floats part = load_first(x + i, count - i);
    squares = fma(part, part, squares);
  }
  return 1 / __builtin_sqrtf(sum_lanes(squares) / count + eps);
}

// Calls body.operator()<count>(), turning a count in [1, Most] into a constant.
template <int Most, class Body>
inline void with_constant(int count, const Body& body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body.template operator()<Most>();
}

}  // namespace tokometer::TOKOMETER_ISA
