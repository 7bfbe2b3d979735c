// AVX-512, with VNNI and BF16 where the build enables them.
#pragma once

#include <immintrin.h>

#include "x86_integers.h"

namespace tokometer::TOKOMETER_ISA {

inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

inline Floats load_f16(const uint16_t* from) { return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from)); }

inline void store_f16(uint16_t* to, Floats x) {
  store(to, _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
}

inline Words widen_bytes(const uint8_t* from) {
  return Words(_mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(from)));
}

inline Shorts load_as_shorts(const int8_t* from) { return Shorts(_mm512_cvtepi8_epi16(load<__m256i>(from))); }

inline void store_narrow(int16_t* to, Ints x) { store(to, _mm512_maskz_cvtepi32_epi16(0xffff, __m512i(x))); }

inline void store_narrow(int8_t* to, Ints x) { store(to, _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(x))); }

inline Bytes lookup(Bytes table, Bytes index) {
  return Bytes(_mm512_shuffle_epi8(__m512i(table), __m512i(index)));
}

#ifdef __AVX512BF16__
#define TOKOMETER_HAS_BF16_DOT
// Adds, in each lane, the two products of a pair of bf16 values.
inline Floats dot_bf16(Floats sums, Words a, Words b) {
  return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b));
}
#endif

}  // namespace tokometer::TOKOMETER_ISA
