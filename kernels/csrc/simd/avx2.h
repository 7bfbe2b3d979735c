// AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

namespace tokometer::TOKOMETER_ISA {

inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

inline Floats load_f16(const uint16_t* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

inline void store_f16(uint16_t* to, Floats x) { store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

inline Words widen_bytes(const uint8_t* from) {
  return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}

inline Bytes lookup(Bytes table, Bytes index) {
  return Bytes(_mm256_shuffle_epi8(__m256i(table), __m256i(index)));
}

// The 16-bit partial sums saturate unless the unsigned side stays under 129.
constexpr int kInt8Offset = 0, kInt7Offset = 64;

inline Ints dot_int7(Ints sums, Bytes weights, Bytes x) {
  const __m256i pairs = _mm256_maddubs_epi16(__m256i(weights), __m256i(x));
  return sums + Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

// The sign moves from the weight to x, since a weight may be -128, which has no negative.
inline Ints dot_int8(Ints sums, Bytes weights, Bytes x) {
  return dot_int7(sums, Bytes(_mm256_abs_epi8(__m256i(weights))),
                  Bytes(_mm256_sign_epi8(__m256i(x), __m256i(weights))));
}

}  // namespace tokometer::TOKOMETER_ISA
