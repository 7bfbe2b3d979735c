// Any processor: the compiler's generic vectors, with no intrinsics.
#pragma once

namespace tokometer::TOKOMETER_ISA {

inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

// A half's bits, moved into a float's fields, are its value over 2^112, subnormals included.
inline Floats load_f16(const uint16_t* from) {
  const Words half = __builtin_convertvector(load<Halves>(from), Words);
  const Words magnitude = (half & 0x7fff) << 13;
  const Words finite = Words(Floats(magnitude) * 0x1p112f);
  return Floats((magnitude >= 0x7c00 << 13 ? magnitude | 0x7f800000 : finite) | (half & 0x8000) << 16);
}

inline void store_f16(uint16_t* to, Floats x) {
  const Words magnitude = Words(x) & 0x7fffffff;
  const Words moved = Words(Floats(magnitude) * 0x1p-112f);
  Words half = (moved + 0xfff + (moved >> 13 & 1)) >> 13;
  half = half > 0x7c00 ? Words{} + 0x7c00 : half;
  half = magnitude > 0x7f800000 ? Words{} + 0x7e00 : half;
  store(to, __builtin_convertvector(half | (Words(x) >> 16 & 0x8000), Halves));
}

inline Words widen_bytes(const uint8_t* from) { return Words{from[0], from[1], from[2], from[3]}; }

inline Shorts load_as_shorts(const int8_t* from) {
  using Narrow = int8_t __attribute__((vector_size(kLanes * 2)));
  return __builtin_convertvector(load<Narrow>(from), Shorts);
}

inline void store_narrow(int16_t* to, Ints x) { store(to, __builtin_convertvector(x, Halves)); }

inline void store_narrow(int8_t* to, Ints x) { store(to, __builtin_convertvector(x, Quarters)); }

// Unrolled at every call, it would take minutes to compile.
[[gnu::noinline]] inline Bytes lookup(Bytes table, Bytes index) {
  Bytes found;
  for (int i = 0; i < kLanes * 4; ++i) found[i] = table[index[i]];
  return found;
}

constexpr int kInt8Offset = 0;

inline Ints dot_int8(Ints sums, Bytes levels, Bytes x) {
  const auto low = [](Bytes pairs) { return Shorts(Words(pairs) << 8 & 0xff00ff00) >> 8; };
  const Shorts pairs = low(levels) * low(x) + (Shorts(levels) >> 8) * (Shorts(x) >> 8);
  return sums + (Ints(Words(pairs) << 16) >> 16) + (Ints(pairs) >> 16);
}

// It wraps, as the instructions do: attention also scores the leftovers in a page, and then masks them.
inline Ints dot_int16(Ints sums, Shorts a, Shorts b) {
  const auto low = [](Shorts pairs) { return Ints(Words(pairs) << 16) >> 16; };
  return Ints(Words(sums) + Words(low(a) * low(b)) + Words((Ints(a) >> 16) * (Ints(b) >> 16)));
}

}  // namespace tokometer::TOKOMETER_ISA
