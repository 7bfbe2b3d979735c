// Integer dot products on x86, for vectors of either width.
//
// They are assembly because integer sums may be reordered. Given intrinsics, GCC computes all of an unrolled
// tile's products first and spills them, or copies each sum from register to register.
#pragma once

namespace tokometer::TOKOMETER_ISA {

constexpr int kInt8Offset = 128;

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)

#ifdef __AVX512VNNI__
#define TOKOMETER_ENCODING ""
#else
#define TOKOMETER_ENCODING "%{vex%} "  // the assembler would choose AVX-512's
#endif

TOKOMETER_INLINE Ints dot_int8(Ints sums, Bytes levels, Bytes x) {
  asm volatile(TOKOMETER_ENCODING "vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(levels), "v"(x));
  return sums;
}

TOKOMETER_INLINE Ints dot_int16(Ints sums, Shorts a, Shorts b) {
  asm volatile(TOKOMETER_ENCODING "vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

#else
#define TOKOMETER_SHORT_SUMS

// Two products in each 16-bit half of a lane.
TOKOMETER_INLINE Shorts multiply_pairs(Bytes levels, Bytes x) {
  Shorts pairs;
  asm volatile("vpmaddubsw %2, %1, %0" : "=v"(pairs) : "v"(levels), "v"(x));
  return pairs;
}

TOKOMETER_INLINE Shorts add_pairs(Shorts sums, Bytes levels, Bytes x) {
  asm volatile("vpaddw %1, %0, %0" : "+v"(sums) : "v"(multiply_pairs(levels, x)));
  return sums;
}

TOKOMETER_INLINE Ints multiply_int16(Shorts a, Shorts b) {
  Ints products;
  asm volatile("vpmaddwd %2, %1, %0" : "=v"(products) : "v"(a), "v"(b));
  return products;
}

TOKOMETER_INLINE Ints dot_int16(Ints sums, Shorts a, Shorts b) {
  asm volatile("vpaddd %1, %0, %0" : "+v"(sums) : "v"(multiply_int16(a, b)));
  return sums;
}

TOKOMETER_INLINE Ints add_halves(Shorts sums) { return multiply_int16(sums, Shorts{} + 1); }

TOKOMETER_INLINE Ints dot_int8(Ints sums, Bytes levels, Bytes x) {
  return dot_int16(sums, multiply_pairs(levels, x), Shorts{} + 1);
}
#endif

}  // namespace tokometer::TOKOMETER_ISA
