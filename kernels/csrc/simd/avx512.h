// AVX-512, with VNNI and BF16 where the build enables them.
#pragma once

#include <immintrin.h>

namespace tokometer::TOKOMETER_ISA {

inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

inline Floats load_f16(const uint16_t* from) { return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from)); }

inline void store_f16(uint16_t* to, Floats x) {
  store(to, _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
}

inline Words widen_bytes(const uint8_t* from) {
  return Words(_mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(from)));
}

inline Bytes lookup(Bytes table, Bytes index) {
  return Bytes(_mm512_shuffle_epi8(__m512i(table), __m512i(index)));
}

#ifdef __AVX512VNNI__
constexpr int kInt8Offset = 128, kInt7Offset = 64;

inline Ints dot_int8(Ints sums, Bytes weights, Bytes x) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(x)));
}

inline Ints dot_int7(Ints sums, Bytes weights, Bytes x) { return dot_int8(sums, weights, x); }
#else
// The 16-bit partial sums saturate unless the unsigned side stays under 129.
constexpr int kInt8Offset = 0, kInt7Offset = 64;

inline Ints dot_int7(Ints sums, Bytes weights, Bytes x) {
  const __m512i pairs = _mm512_maddubs_epi16(__m512i(weights), __m512i(x));
  return sums + Ints(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
}

// The sign moves from the weight to x, since a weight may be -128, which has no negative.
inline Ints dot_int8(Ints sums, Bytes weights, Bytes x) {
  const auto negative = SignedBytes(weights) < 0;
  return dot_int7(sums, negative ? -weights : weights, negative ? -x : x);
}
#endif

#ifdef __AVX512BF16__
#define TOKOMETER_HAS_BF16_DOT
// Adds, in each lane, the two products of a pair of bf16 values.
inline Floats dot_bf16(Floats sums, Words a, Words b) {
  return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b));
}
#endif

}  // namespace tokometer::TOKOMETER_ISA
