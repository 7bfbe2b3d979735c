// 64-bit Arm with the dot-product extension.
#pragma once

#include <arm_neon.h>

namespace tokometer::TOKOMETER_ISA {

inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

inline Floats load_f16(const uint16_t* from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }

inline void store_f16(uint16_t* to, Floats x) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(x))); }

inline Words widen_bytes(const uint8_t* from) { return Words{from[0], from[1], from[2], from[3]}; }

inline Bytes lookup(Bytes table, Bytes index) { return vqtbl1q_u8(table, index); }

constexpr int kInt8Offset = 0, kInt7Offset = 0;

inline Ints dot_int8(Ints sums, Bytes weights, Bytes x) {
  return vdotq_s32(sums, int8x16_t(weights), int8x16_t(x));
}

inline Ints dot_int7(Ints sums, Bytes weights, Bytes x) { return dot_int8(sums, weights, x); }

}  // namespace tokometer::TOKOMETER_ISA
