// AVX2 with FMA and F16C, and with AVX-VNNI where the build enables it.
#pragma once

#include <immintrin.h>

#include "x86_integers.h"

namespace tokometer::TOKOMETER_ISA {

inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

inline Floats load_f16(const uint16_t* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

inline void store_f16(uint16_t* to, Floats x) { store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

inline Words widen_bytes(const uint8_t* from) {
  return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}

inline Shorts load_as_shorts(const int8_t* from) { return Shorts(_mm256_cvtepi8_epi16(load<__m128i>(from))); }

inline __m128i narrowed(Ints x) {
  return _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
}

inline void store_narrow(int16_t* to, Ints x) { store(to, narrowed(x)); }

inline void store_narrow(int8_t* to, Ints x) {
  store(to, _mm_cvtsi128_si64(_mm_packs_epi16(narrowed(x), narrowed(x))));
}

inline Bytes lookup(Bytes table, Bytes index) {
  return Bytes(_mm256_shuffle_epi8(__m256i(table), __m256i(index)));
}

}  // namespace tokometer::TOKOMETER_ISA
