// GGML's block types, as GGUF files hold them.
//
// Each struct here is kPanel of GGML's blocks, one for each output of a panel, interleaved field by field and
// word by word. So it takes the file's bytes and no more, and a vector holds the same word of kLanes outputs,
// on which GGML's own bit layout applies, unless a field has one that is quicker to read. Each is a type as
// integer_product.h describes them, and has a `pack` that moves one of GGML's blocks into a column.
#pragma once

#include "integer_product.h"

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

// Takes a half with its sign changed.
struct NegatedHalf : Half {
  void take(const uint8_t*& from, int column) {
    Half::take(from, column);
    columns[column] ^= 0x8000;
  }
};

// Four words of 6-bit bytes in three. The first three keep their places, so one mask frees each, and the
// fourth is spread over their top bits.
struct SixBitQuads {
  Word words[3];

  void put(const uint32_t (&quads)[4], int column) {
    for (int i = 0; i < 3; ++i) words[i].columns[column] = quads[i] | (quads[3] << (6 - 2 * i) & 0xc0c0c0c0);
  }

  TOKOMETER_INLINE Words quad(int index, int column) const {
    if (index < 3) return words[index].at(column) & 0x3f3f3f3f;
    const auto top = [&](int i) { return (words[i].at(column) & 0xc0c0c0c0) >> (6 - 2 * i); };
    return top(0) | top(1) | top(2);
  }
};

// The eight 6-bit scales and eight minimums of Q4_K and Q5_K. GGML splits half of them between two bytes.
// Here five lie whole in each word, and only the last is spread over the words' top bits.
struct SixBitPairs {
  static constexpr int kInWord = 5, kLast = 15;
  Word words[3];

  void take(const uint8_t*& from, int column) {
    uint32_t numbers[kLast + 1];  // the scales, then the minimums
    for (int i = 0; i < 4; ++i) {
      numbers[i] = from[i] & 63;
      numbers[4 + i] = (from[8 + i] & 15) | from[i] >> 6 << 4;
      numbers[8 + i] = from[4 + i] & 63;
      numbers[12 + i] = from[8 + i] >> 4 | from[4 + i] >> 6 << 4;
    }
    from += sizeof words / kPanel;
    for (int word = 0; word < 3; ++word) {
      uint32_t bits = numbers[kLast] >> 2 * word << 30;
      for (int i = 0; i < kInWord; ++i) bits |= numbers[word * kInWord + i] << 6 * i;
      words[word].columns[column] = bits;
    }
  }

  TOKOMETER_INLINE Floats number(int index, int column) const {
    if (index < kLast) return to_floats(Ints(words[index / kInWord].at(column) >> index % kInWord * 6 & 63));
    const auto top = [&](int word) { return words[word].at(column) >> 30 << 2 * word; };
    return to_floats(Ints(top(0) | top(1) | top(2)));
  }
  TOKOMETER_INLINE Floats scale(int span, int column) const { return number(span, column); }
  TOKOMETER_INLINE Floats minimum(int span, int column) const { return number(8 + span, column); }
};

struct Q8_0 : IntegerType<kChunk, Levels{.span = 32, .largest_level = kAnyByte, .zero = kInt8Offset}> {
  static constexpr bool kPlain = true;

  Half d;
  ByteArray<32> qs;

  void pack(const uint8_t* from, int column) {
    take_fields(from, column, d, qs);
    for (Word& word : qs.words) word.columns[column] ^= kInt8Offset * 0x01010101u;
  }
  TOKOMETER_INLINE Words levels(int, int quad, int column) const { return qs.words[quad].at(column); }
  TOKOMETER_INLINE Floats scale(int, int column) const { return d.value(column); }
};

struct Q4_0 : IntegerType<kChunk, Levels{.span = 32, .largest_level = 15, .zero = 8}> {
  Half d;
  ByteArray<16> qs;

  void pack(const uint8_t* from, int column) { take_fields(from, column, d, qs); }
  TOKOMETER_INLINE Words levels(int, int quad, int column) const { return qs.nibbles(0, quad, column); }
  TOKOMETER_INLINE Floats scale(int, int column) const { return d.value(column); }
};

struct Q4_1 : IntegerType<kChunk, Levels{.span = 32, .largest_level = 15, .has_offset = true}> {
  Half d, m;
  ByteArray<16> qs;

  void pack(const uint8_t* from, int column) { take_fields(from, column, d, m, qs); }
  TOKOMETER_INLINE Words levels(int, int quad, int column) const { return qs.nibbles(0, quad, column); }
  TOKOMETER_INLINE Floats scale(int, int column) const { return d.value(column); }
  TOKOMETER_INLINE Floats offset(int, int column) const { return m.value(column); }
};

struct Q5_0 : IntegerType<kChunk, Levels{.span = 32, .largest_level = 31, .zero = 16}> {
  Half d;
  FifthBits qh;
  ByteArray<16> qs;

  void pack(const uint8_t* from, int column) { take_fields(from, column, d, qh, qs); }
  TOKOMETER_INLINE Words levels(int, int quad, int column) const {
    return qs.nibbles(0, quad, column) | qh.of(quad, column);
  }
  TOKOMETER_INLINE Floats scale(int, int column) const { return d.value(column); }
};

struct Q5_1 : IntegerType<kChunk, Levels{.span = 32, .largest_level = 31, .has_offset = true}> {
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

struct Q2_K : IntegerType<kSuperBlock, Levels{.span = 16, .largest_level = 3, .has_offset = true}> {
  ByteArray<16> scales;
  ByteArray<64> qs;
  Half d;
  NegatedHalf dmin;

  void pack(const uint8_t* from, int column) { take_fields(from, column, scales, qs, d, dmin); }
  TOKOMETER_INLINE Words levels(int chunk, int quad, int column) const {
    return plane<2>(qs, chunk, quad, column);
  }
  TOKOMETER_INLINE Floats scale(int span, int column) const {
    return d.value(column) * to_floats(scales.byte(span, column, 0, 4));
  }
  TOKOMETER_INLINE Floats offset(int span, int column) const {
    return dmin.value(column) * to_floats(scales.byte(span, column, 4, 4));
  }
};

struct Q3_K : IntegerType<kSuperBlock, Levels{.span = 16, .largest_level = 7, .zero = 4}> {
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

struct Q4_K : IntegerType<kSuperBlock, Levels{.span = 32, .largest_level = 15, .has_offset = true}> {
  Half d;
  NegatedHalf dmin;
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
    return dmin.value(column) * scales.minimum(span, column);
  }
};

struct Q5_K : IntegerType<kSuperBlock, Levels{.span = 32, .largest_level = 31, .has_offset = true}> {
  Half d;
  NegatedHalf dmin;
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
    return dmin.value(column) * scales.minimum(span, column);
  }
};

struct Q6_K : IntegerType<kSuperBlock, Levels{.span = 16, .largest_level = 63, .zero = 32}> {
  SixBitQuads spans[kSuperBlock / kLevels.span];
  ByteArray<16> scales;
  Half d;

  // GGML has 128 bytes of low nibbles, where 64 hold two chunks and then two more, and a plane of high bits.
  void pack(const uint8_t* from, int column) {
    constexpr int kLowBytes = 128, kHighBytes = 64;
    for (int span = 0; span < kSuperBlock / kLevels.span; ++span) {
      const int chunk = span / 2;
      const uint8_t* lows = from + chunk / 4 * 64 + span % 4 * 16;
      const uint8_t* highs = from + kLowBytes + chunk / 4 * kChunk + span % 2 * 16;
      uint32_t quads[4];
      for (int i = 0; i < 4; ++i) {
        const uint32_t low = load<uint32_t>(lows + 4 * i) >> chunk / 2 % 2 * 4 & 0x0f0f0f0f;
        const uint32_t high = load<uint32_t>(highs + 4 * i) >> chunk % 4 * 2 & 0x03030303;
        quads[i] = low | high << 4;
      }
      spans[span].put(quads, column);
    }
    take_fields(from + kLowBytes + kHighBytes, column, scales, d);
  }
  TOKOMETER_INLINE Words levels(int chunk, int quad, int column) const {
    return spans[2 * chunk + quad / 4].quad(quad % 4, column);
  }
  TOKOMETER_INLINE Floats scale(int span, int column) const {
    const Ints on_top = Ints(scales.words[span / 4].at(column) << (24 - span % 4 * 8));
    return d.value(column) * to_floats(on_top >> 24);  // the shift carries the byte's sign down
  }
};

constexpr LevelTable kIq4Levels({-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113},
                                kInt8Offset);

struct IQ4_NL : IntegerType<kChunk, Levels{.span = 32, .largest_level = kAnyByte, .zero = kInt8Offset}> {
  Half d;
  ByteArray<16> qs;

  void pack(const uint8_t* from, int column) { take_fields(from, column, d, qs); }
  TOKOMETER_INLINE Words levels(int, int quad, int column) const {
    return kIq4Levels[qs.nibbles(0, quad, column)];
  }
  TOKOMETER_INLINE Floats scale(int, int column) const { return d.value(column); }
};

struct IQ4_XS : IntegerType<kSuperBlock, Levels{.span = 32, .largest_level = kAnyByte, .zero = kInt8Offset}> {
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

struct MXFP4 : IntegerType<kChunk, Levels{.span = 32, .largest_level = 24, .zero = 12}> {
  // The four-bit floats, doubled so that they are integers. The scale is halved for it.
  static constexpr LevelTable kTable{{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}, kZero};

  ByteArray<16> qs;  // first, so that its vectors stay within cache lines
  Field<uint8_t> exponent;

  void pack(const uint8_t* from, int column) { take_fields(from, column, exponent, qs); }
  TOKOMETER_INLINE Words levels(int, int quad, int column) const {
    return kTable[qs.nibbles(0, quad, column)];
  }
  TOKOMETER_INLINE Floats scale(int, int column) const {
    const Words biased = exponent.at(column);  // the scale is 2^(biased - 128), a subnormal under 2
    return Floats(biased < 2 ? (biased + 1) << 21 : (biased - 1) << 23);
  }
};

}  // namespace tokometer::TOKOMETER_ISA::ggml
