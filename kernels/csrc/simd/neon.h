// 64-bit Arm with the dot-product extension.
#pragma once

#include <arm_neon.h>

namespace tokometer::TOKOMETER_ISA {

inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

inline Floats load_f16(const uint16_t* from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }

inline void store_f16(uint16_t* to, Floats x) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(x))); }

inline Words widen_bytes(const uint8_t* from) { return Words{from[0], from[1], from[2], from[3]}; }

inline Shorts load_as_shorts(const int8_t* from) { return vmovl_s8(vld1_s8(from)); }

inline void store_narrow(int16_t* to, Ints x) { vst1_s16(to, vmovn_s32(x)); }

inline void store_narrow(int8_t* to, Ints x) { store(to, __builtin_convertvector(x, Quarters)); }

inline Bytes lookup(Bytes table, Bytes index) { return vqtbl1q_u8(table, index); }

constexpr int kInt8Offset = 0;

inline Ints dot_int8(Ints sums, Bytes levels, Bytes x) {
  return vdotq_s32(sums, int8x16_t(levels), int8x16_t(x));
}

// A tile uses each operand several times, and the compiler takes its halves apart only once.
inline Ints dot_int16(Ints sums, Shorts a, Shorts b) {
  const Ints of_firsts = vmlal_s16(sums, vmovn_s32(Ints(a)), vmovn_s32(Ints(b)));
  return vmlal_s16(of_firsts, vshrn_n_s32(Ints(a), 16), vshrn_n_s32(Ints(b), 16));
}

}  // namespace tokometer::TOKOMETER_ISA
