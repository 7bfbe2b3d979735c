// GGML's block types, as GGUF files hold them.
//
// Each struct here is kPanel of GGML's blocks, one for each output of a panel, interleaved field by field and
// word by word. So it takes the file's bytes and no more, and a vector holds the same word of kLanes outputs,
// on which GGML's own bit layout applies. Every type is read as
//   weight = scale * (level - kZero) + offset
// where kSpan consecutive weights share a scale and an offset. A type gives:
//   pack     moves one of GGML's blocks into a column
//   levels   the four levels of one quad of one chunk, for the outputs from `column` on
//   scale    of one span of the block, for the same outputs; and `offset`, if kHasOffset
#pragma once

#include "../ops.h"
#include "../simd/vector.h"

#define TOKOMETER_INLINE [[gnu::always_inline]] inline

namespace tokometer::TOKOMETER_ISA::ggml {

constexpr int kChunk = 32;  // inputs that are multiplied as one, and whose activations share a scale
constexpr int kChunkQuads = kChunk / 4;
constexpr int kSuperBlock = 256;  // the weights in a block of a K type

template <class T>
struct Field {
  T columns[kPanel];

  void take(const uint8_t*& from, int column) {
    columns[column] = load<T>(from);
    from += sizeof(T);
  }

  TOKOMETER_INLINE Words at(int column) const {
    if constexpr (sizeof(T) == 4) return load<Words>(columns + column);
    if constexpr (sizeof(T) == 2) return __builtin_convertvector(load<Halves>(columns + column), Words);
    if constexpr (sizeof(T) == 1) return widen_bytes(columns + column);
  }
};

using Word = Field<uint32_t>;

struct Half : Field<uint16_t> {
  TOKOMETER_INLINE Floats value(int column) const { return load_f16(columns + column); }
};

// An array of bytes in GGML's block.
template <int Size>
struct ByteArray {
  Word words[Size / 4];

  void take(const uint8_t*& from, int column) {
    for (Word& word : words) word.take(from, column);
  }

  // `width` bits from bit `first` on, of each of the four bytes from `index` on, moved to bit `to`.
  TOKOMETER_INLINE Words quad(int index, int column, int first, int width, int to = 0) const {
    const Words word = words[index / 4].at(column);
    return (first >= to ? word >> (first - to) : word << (to - first)) &
           (((1 << width) - 1) << to) * 0x01010101u;
  }

  // The same of the one byte at `index`.
  TOKOMETER_INLINE Ints byte(int index, int column, int first, int width, int to = 0) const {
    return Ints((words[index / 4].at(column) >> (index % 4 * 8 + first) & ((1 << width) - 1)) << to);
  }

  // A chunk's 16 bytes hold its first 16 weights in their low nibbles, and the others in the high ones.
  TOKOMETER_INLINE Words nibbles(int chunk, int quad_index, int column) const {
    return quad(chunk * 16 + quad_index % 4 * 4, column, quad_index / 4 * 4, 4);
  }
};

// Reads the fields in the order of GGML's block.
template <class... Fields>
void take_fields(const uint8_t* from, int column, Fields&... fields) {
  (fields.take(from, column), ...);
}

// How levels are multiplied. Types that agree in it share the kernel for unpacked panels.
template <int Span, bool HasOffset, bool WholeBytes = false>
struct Arithmetic {
  static constexpr int kSpan = Span;
  static constexpr bool kHasOffset = HasOffset;
  static constexpr bool kWholeBytes = WholeBytes;  // levels are as dot_int8 takes them, not from 0 to 63
  using Shared = Arithmetic;
};

template <int Weights, int Zero, class Arithmetic>
struct Type : Arithmetic {
  static constexpr int kWeights = Weights;
  static constexpr int kZero = Zero;
};

// The types whose nibbles pick one of 16 levels.
struct Table {
  uint8_t bytes[sizeof(Bytes)];

  constexpr Table(const int8_t (&levels)[16], int zero) : bytes{} {
    for (size_t i = 0; i < sizeof bytes; ++i) bytes[i] = levels[i % 16] + zero;
  }

  TOKOMETER_INLINE Words operator[](Words indices) const {
    return Words(lookup(load<Bytes>(bytes), Bytes(indices)));
  }
};

// A chunk's fifth bits. GGML has weight i's at bit i. Here each byte has its own weight's, from each quad.
struct FifthBits : ByteArray<4> {
  void take(const uint8_t*& from, int column) {
    const uint32_t stored = load<uint32_t>(from);
    from += sizeof stored;
    uint32_t moved = 0;
    TOKOMETER_UNROLL
    for (int quad = 0; quad < kChunkQuads; ++quad) {
      constexpr uint32_t kToBytes = 1 | 1 << 7 | 1 << 14 | 1 << 21;  // takes bit i of four to bit 8 * i
      moved |= ((stored >> 4 * quad & 15) * kToBytes & 0x01010101) << quad;
    }
    words[0].columns[column] = moved;
  }

  TOKOMETER_INLINE Words of(int quad_index, int column) const { return quad(0, column, quad_index, 1, 4); }
};

// The 6-bit scales and minimums of Q4_K and Q5_K. The last four have their top bits with the first four.
struct SixBitPairs : ByteArray<12> {
  TOKOMETER_INLINE Floats scale(int span, int column) const {
    if (span < 4) return to_floats(byte(span, column, 0, 6));
    return to_floats(byte(span + 4, column, 0, 4) | byte(span - 4, column, 6, 2, 4));
  }

  TOKOMETER_INLINE Floats minimum(int span, int column) const {
    if (span < 4) return to_floats(byte(span + 4, column, 0, 6));
    return to_floats(byte(span + 4, column, 4, 4) | byte(span, column, 6, 2, 4));
  }
};

struct Q8_0 : Type<kChunk, kInt8Offset, Arithmetic<32, false, true>> {
  Half d;
  ByteArray<32> qs;

  void pack(const uint8_t* from, int column) {
    take_fields(from, column, d, qs);
    for (Word& word : qs.words) word.columns[column] ^= kInt8Offset * 0x01010101u;
  }
  TOKOMETER_INLINE Words levels(int, int quad, int column) const { return qs.words[quad].at(column); }
  TOKOMETER_INLINE Floats scale(int, int column) const { return d.value(column); }
};

struct Q4_0 : Type<kChunk, 8, Arithmetic<32, false>> {
  Half d;
  ByteArray<16> qs;

  void pack(const uint8_t* from, int column) { take_fields(from, column, d, qs); }
  TOKOMETER_INLINE Words levels(int, int quad, int column) const { return qs.nibbles(0, quad, column); }
  TOKOMETER_INLINE Floats scale(int, int column) const { return d.value(column); }
};

struct Q4_1 : Type<kChunk, 0, Arithmetic<32, true>> {
  Half d, m;
  ByteArray<16> qs;

  void pack(const uint8_t* from, int column) { take_fields(from, column, d, m, qs); }
  TOKOMETER_INLINE Words levels(int, int quad, int column) const { return qs.nibbles(0, quad, column); }
  TOKOMETER_INLINE Floats scale(int, int column) const { return d.value(column); }
  TOKOMETER_INLINE Floats offset(int, int column) const { return m.value(column); }
};

struct Q5_0 : Type<kChunk, 16, Arithmetic<32, false>> {
  Half d;
  FifthBits qh;
  ByteArray<16> qs;

  void pack(const uint8_t* from, int column) { take_fields(from, column, d, qh, qs); }
  TOKOMETER_INLINE Words levels(int, int quad, int column) const {
    return qs.nibbles(0, quad, column) | qh.of(quad, column);
  }
  TOKOMETER_INLINE Floats scale(int, int column) const { return d.value(column); }
};

struct Q5_1 : Type<kChunk, 0, Arithmetic<32, true>> {
  Half d, m;
  FifthBits qh;
  ByteArray<16> qs;

  void pack(const uint8_t* from, int column) { take_fields(from, column, d, m, qh, qs); }
  TOKOMETER_INLINE Words levels(int, int quad, int column) const {
    return qs.nibbles(0, quad, column) | qh.of(quad, column);
  }
  TOKOMETER_INLINE Floats scale(int, int column) const { return d.value(column); }
  TOKOMETER_INLINE Floats offset(int, int column) const { return m.value(column); }
};

// In the K types, 32 bytes hold a field of several chunks: of each in the next higher bits.
template <int Width, int Size>
TOKOMETER_INLINE Words plane(const ByteArray<Size>& bytes, int chunk, int quad, int column, int to = 0) {
  constexpr int kChunks = 8 / Width;
  return bytes.quad(chunk / kChunks * kChunk + quad * 4, column, chunk % kChunks * Width, Width, to);
}

struct Q2_K : Type<kSuperBlock, 0, Arithmetic<16, true>> {
  ByteArray<16> scales;
  ByteArray<64> qs;
  Half d, dmin;

  void pack(const uint8_t* from, int column) { take_fields(from, column, scales, qs, d, dmin); }
  TOKOMETER_INLINE Words levels(int chunk, int quad, int column) const {
    return plane<2>(qs, chunk, quad, column);
  }
  TOKOMETER_INLINE Floats scale(int span, int column) const {
    return d.value(column) * to_floats(scales.byte(span, column, 0, 4));
  }
  TOKOMETER_INLINE Floats offset(int span, int column) const {
    return -dmin.value(column) * to_floats(scales.byte(span, column, 4, 4));
  }
};

struct Q3_K : Type<kSuperBlock, 4, Arithmetic<16, false>> {
  ByteArray<32> hmask;
  ByteArray<64> qs;
  ByteArray<12> scales;
  Half d;

  void pack(const uint8_t* from, int column) { take_fields(from, column, hmask, qs, scales, d); }
  TOKOMETER_INLINE Words levels(int chunk, int quad, int column) const {
    return plane<2>(qs, chunk, quad, column) | plane<1>(hmask, chunk, quad, column, 2);
  }
  TOKOMETER_INLINE Floats scale(int span, int column) const {
    const Ints low = scales.byte(span % 8, column, span / 8 * 4, 4);
    const Ints high = scales.byte(8 + span % 4, column, span / 4 * 2, 2, 4);
    return d.value(column) * to_floats((low | high) - 32);
  }
};

struct Q4_K : Type<kSuperBlock, 0, Arithmetic<32, true>> {
  Half d, dmin;
  SixBitPairs scales;
  ByteArray<128> qs;

  void pack(const uint8_t* from, int column) { take_fields(from, column, d, dmin, scales, qs); }
  TOKOMETER_INLINE Words levels(int chunk, int quad, int column) const {
    return plane<4>(qs, chunk, quad, column);
  }
  TOKOMETER_INLINE Floats scale(int span, int column) const {
    return d.value(column) * scales.scale(span, column);
  }
  TOKOMETER_INLINE Floats offset(int span, int column) const {
    return -dmin.value(column) * scales.minimum(span, column);
  }
};

struct Q5_K : Type<kSuperBlock, 0, Arithmetic<32, true>> {
  Half d, dmin;
  SixBitPairs scales;
  ByteArray<32> qh;
  ByteArray<128> qs;

  void pack(const uint8_t* from, int column) { take_fields(from, column, d, dmin, scales, qh, qs); }
  TOKOMETER_INLINE Words levels(int chunk, int quad, int column) const {
    return plane<4>(qs, chunk, quad, column) | plane<1>(qh, chunk, quad, column, 4);
  }
  TOKOMETER_INLINE Floats scale(int span, int column) const {
    return d.value(column) * scales.scale(span, column);
  }
  TOKOMETER_INLINE Floats offset(int span, int column) const {
    return -dmin.value(column) * scales.minimum(span, column);
  }
};

struct Q6_K : Type<kSuperBlock, 32, Arithmetic<16, false>> {
  ByteArray<128> ql;
  ByteArray<64> qh;
  ByteArray<16> scales;
  Half d;

  void pack(const uint8_t* from, int column) { take_fields(from, column, ql, qh, scales, d); }
  TOKOMETER_INLINE Words levels(int chunk, int quad, int column) const {
    // 64 bytes hold two chunks in their low nibbles, and the next two in the high ones.
    const Words low = ql.quad(chunk / 4 * 64 + chunk % 2 * kChunk + quad * 4, column, chunk / 2 % 2 * 4, 4);
    return low | plane<2>(qh, chunk, quad, column, 4);
  }
  TOKOMETER_INLINE Floats scale(int span, int column) const {
    const Ints on_top = Ints(scales.words[span / 4].at(column) << (24 - span % 4 * 8));
    return d.value(column) * to_floats(on_top >> 24);  // the shift carries the byte's sign down
  }
};

constexpr Table kIq4Levels({-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113},
                           kInt8Offset);

struct IQ4_NL : Type<kChunk, kInt8Offset, Arithmetic<32, false, true>> {
  Half d;
  ByteArray<16> qs;

  void pack(const uint8_t* from, int column) { take_fields(from, column, d, qs); }
  TOKOMETER_INLINE Words levels(int, int quad, int column) const {
    return kIq4Levels[qs.nibbles(0, quad, column)];
  }
  TOKOMETER_INLINE Floats scale(int, int column) const { return d.value(column); }
};

struct IQ4_XS : Type<kSuperBlock, kInt8Offset, Arithmetic<32, false, true>> {
  Half d;
  Field<uint16_t> scales_high;
  ByteArray<4> scales_low;
  ByteArray<128> qs;

  void pack(const uint8_t* from, int column) { take_fields(from, column, d, scales_high, scales_low, qs); }
  TOKOMETER_INLINE Words levels(int chunk, int quad, int column) const {
    return kIq4Levels[qs.nibbles(chunk, quad, column)];
  }
  TOKOMETER_INLINE Floats scale(int span, int column) const {
    const Ints low = scales_low.byte(span / 2, column, span % 2 * 4, 4);
    const Ints high = Ints((scales_high.at(column) >> 2 * span & 3) << 4);
    return d.value(column) * to_floats((low | high) - 32);
  }
};

struct MXFP4 : Type<kChunk, 12, Arithmetic<32, false>> {
  // The four-bit floats, doubled so that they are integers. The scale is halved for it.
  static constexpr Table kLevels{{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}, kZero};

  ByteArray<16> qs;  // first, so that its vectors stay within cache lines
  Field<uint8_t> exponent;

  void pack(const uint8_t* from, int column) { take_fields(from, column, exponent, qs); }
  TOKOMETER_INLINE Words levels(int, int quad, int column) const {
    return kLevels[qs.nibbles(0, quad, column)];
  }
  TOKOMETER_INLINE Floats scale(int, int column) const {
    const Words biased = exponent.at(column);  // the scale is 2^(biased - 128), a subnormal under 2
    return Floats(biased < 2 ? (biased + 1) << 21 : (biased - 1) << 23);
  }
};

}  // namespace tokometer::TOKOMETER_ISA::ggml
