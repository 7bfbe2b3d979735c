// The product of integer weights and int8 activations.
//
// A type is a block of kWeights inputs for the kPanel outputs of a panel. For the outputs from `column` on:
//   levels(chunk, quad, column)   four consecutive inputs' levels in each lane
//   scale(span, column)           and, if its Levels have one, offset(span, column)
//
// A few rows multiply the blocks as they stream from memory. For more, a slice of the panel is unpacked
// once, and stays in the nearest cache while all tiles pass. Both ways do the same arithmetic in one order.
#pragma once

#include "activations.h"
#include "linear.h"

namespace tokometer::TOKOMETER_ISA {

// The registers hold a whole panel's sums for this many rows. AVX-512's would hold 12, but each further row
// adds seconds to the build.
constexpr int kStreamedRows = kLanes == 16 ? 8 : 2;

template <int Weights, Levels L>
struct IntegerType {
  static constexpr int kWeights = Weights;
  static constexpr Levels kLevels = L;
  static constexpr int kZero = L.zero;
  static constexpr bool kPlain = false;  // its levels are whole bytes already, so it is never unpacked
  using Staging = Int8Staging<L>;
  static constexpr int kStagedBytes = sizeof(typename Staging::Staged) * kGroup / L.chunk;
};

// For the types whose nibbles pick one of 16 levels.
struct LevelTable {
  uint8_t bytes[sizeof(Bytes)];

  constexpr LevelTable(const int8_t (&levels)[16], int zero) : bytes{} {
    for (size_t i = 0; i < sizeof bytes; ++i) bytes[i] = levels[i % 16] + zero;
  }

  TOKOMETER_INLINE Words operator[](Words indices) const {
    return Words(lookup(load<Bytes>(bytes), Bytes(indices)));
  }
};

// What the product needs to know of levels. Types that agree in it share the kernel for unpacked panels.
constexpr Levels arithmetic_of(Levels levels) {
  if (levels.largest_level != kAnyByte) levels.largest_level = kLargestInt8;
  if (levels.zero != 0) levels.zero = 1;  // staging has applied its value, so any one stands for all
  return levels;
}

// One chunk of a panel, in the form that needs no more decoding.
template <Levels L>
struct alignas(64) Unpacked : IntegerType<L.chunk, L> {
  static constexpr bool kPlain = true;
  static constexpr int kSpans = L.spans();

  uint32_t quads[L.chunk / 4][kPanel];
  float factors[L.has_offset ? 2 * kSpans : kSpans][kPanel];  // scales, then offsets

  TOKOMETER_INLINE Words levels(int, int quad, int column) const { return load<Words>(quads[quad] + column); }
  TOKOMETER_INLINE Floats scale(int span, int column) const { return load(factors[span] + column); }
  TOKOMETER_INLINE Floats offset(int span, int column) const { return load(factors[kSpans + span] + column); }
};

template <class T, Levels L>
void unpack_block(const T& __restrict block, Unpacked<L>* __restrict out) {
  constexpr int kSpans = L.spans();
  TOKOMETER_KEEP_LOOP
  for (int column = 0; column < kPanel; column += kLanes) {
    TOKOMETER_UNROLL
    for (int chunk = 0; chunk < T::kWeights / L.chunk; ++chunk) {
      TOKOMETER_UNROLL
      for (int quad = 0; quad < L.chunk / 4; ++quad) {
        store(out[chunk].quads[quad] + column, block.levels(chunk, quad, column));
      }
      TOKOMETER_UNROLL
      for (int span = 0; span < kSpans; ++span) {
        store(out[chunk].factors[span] + column, block.scale(chunk * kSpans + span, column));
        if constexpr (L.has_offset) {
          store(out[chunk].factors[kSpans + span] + column, block.offset(chunk * kSpans + span, column));
        }
      }
    }
  }
}

// One output's kWeights weights.
template <class T>
void decode_column(const T& block, int output, float* weights) {
  constexpr Levels L = T::kLevels;
  const int column = output / kLanes * kLanes, lane = output % kLanes;
  for (int first = 0; first < T::kWeights; first += 4) {
    const uint32_t levels = block.levels(first / L.chunk, first % L.chunk / 4, column)[lane];
    const float scale = block.scale(first / L.span, column)[lane];
    float offset = 0;
    if constexpr (L.has_offset) offset = block.offset(first / L.span, column)[lane];
    for (int i = 0; i < 4; ++i) weights[first + i] = scale * int8_t((levels >> 8 * i) - L.zero) + offset;
  }
}

// Finding a chunk's step is one long chain of latency. Each stage therefore takes all of a slice's chunks
// before the next begins, so that their chains overlap.
template <class Staging>
void stage_integer_row(const Linear& op, const RowTile& tile, int row) {
  constexpr int kInputs = Staging::kInputs;
  const InputRow x(op, tile.first + row);
  auto* staged = reinterpret_cast<typename Staging::Staged*>(tile.staged) + row;
  const int padded = group_count(op.matrix) * kGroup;
  for (int first = 0; first < padded; first += kSlice) {
    const int count = min(kSlice, padded - first) / kInputs;
    alignas(64) float chunks[kSlice / kInputs][kInputs];
    typename Staging::Extent extents[kSlice / kInputs];
    float steps[kSlice / kInputs];
    for (int i = 0; i < count; ++i) {
      x.read<kInputs>(first + i * kInputs, chunks[i]);
      Staging::rotate(chunks[i]);
    }
    for (int i = 0; i < count; ++i) extents[i] = Staging::extent_of(chunks[i]);
    for (int i = 0; i < count; ++i) steps[i] = Staging::step_for(extents[i]);
    for (int i = 0; i < count; ++i, staged += tile.rows) Staging::round(chunks[i], steps[i], *staged);
  }
}

// The fetch runs a whole slice ahead, and so never stalls at the start of the next one.
template <class T>
constexpr size_t kLead = kSlice / T::kWeights * sizeof(T);

// Without VNNI, one row of plain weights is up to 15% faster if each quad fetches its own lines: a chunk's
// lines at once stall the arithmetic behind them.
#ifdef TOKOMETER_SHORT_SUMS
template <class T, int Rows>
constexpr bool kFetchesByQuad = T::kPlain && Rows == 1;
#else
template <class T, int Rows>
constexpr bool kFetchesByQuad = false;
#endif

// On AVX2 the same holds for the few rows that verify a draft, which fetch a line for each line of levels
// that they read. With more tiles than this there is little to fetch, and those instructions only cost time.
#if defined(TOKOMETER_SHORT_SUMS) && !defined(__AVX512F__)
constexpr int kMostTilesByLine = 2;
#else
constexpr int kMostTilesByLine = 0;
#endif

template <class T>
TOKOMETER_INLINE void fetch_for_quad(const T& block, int quad) {
  constexpr size_t kQuadBytes = sizeof(uint32_t) * kPanel;
  const bool last = quad == T::kWeights / 4 - 1;  // takes what the scales add to the block, too
  const size_t end = last ? sizeof(T) : (quad + 1) * kQuadBytes;
  TOKOMETER_UNROLL
  for (size_t at = quad * kQuadBytes; at < end; at += kCacheLine) {
    fetch_in_order(reinterpret_cast<uintptr_t>(&block) + kLead<T> + at);
  }
}

// The products of one span of inputs, for `Rows` staged rows and `Vectors` vectors of outputs.
// The float totals stay in memory, which leaves every register to the integer sums.
template <class T, int Rows, int Vectors, bool ByLine>
struct SpanProduct {
  static constexpr Levels L = T::kLevels;
  static constexpr int kQuads = L.span / 4;

  const T& block;
  int chunk;
  int span;  // of that chunk
  int column;
  const typename T::Staging::Staged* staged;
  PacedFetch& fetch;

  TOKOMETER_INLINE void add_to(float (*totals)[kPanel]) const {
#ifdef TOKOMETER_SHORT_SUMS
    if constexpr (L.short_quads() == kQuads) {
      Shorts halves[Rows][Vectors];
      add_quad(halves, 0, [](Shorts&, Bytes levels, Bytes x) { return multiply_pairs(levels, x); });
      TOKOMETER_UNROLL
      for (int quad = 1; quad < kQuads; ++quad) add_quad(halves, quad, add_pairs);
      return add_scaled(totals, [&](int row, int v) { return start(row) + add_halves(halves[row][v]); });
    }
#endif
    Ints sums[Rows][Vectors];
    for_tile<Rows, Vectors>([&](int row, int v) { sums[row][v] = start(row); });
    TOKOMETER_UNROLL_DOTS
    for (int quad = 0; quad < kQuads; ++quad) add_quad(sums, quad, dot_int8);
    add_scaled(totals, [&](int row, int v) { return sums[row][v]; });
  }

  TOKOMETER_INLINE Ints start(int row) const { return Ints{} + (L.zero ? staged[row].spans[span].start : 0); }

  template <class Sum, class Dot>
  TOKOMETER_INLINE void add_quad(Sum (&sums)[Rows][Vectors], int number, const Dot& dot) const {
    const int quad = span * kQuads + number;
    if constexpr (kFetchesByQuad<T, Rows>) fetch_for_quad(block, quad);
    if constexpr (ByLine) fetch.next_lines<Vectors * sizeof(Bytes) / kCacheLine>();
    outer_product(
        sums, [&](int v) { return Bytes(block.levels(chunk, quad, column + v * kLanes)); },
        [&](int row) { return Bytes(Words{} + staged[row].quads[quad]); }, dot);
  }

  template <class Sum>
  TOKOMETER_INLINE void add_scaled(float (*totals)[kPanel], const Sum& sum) const {
    const int number = chunk * L.spans() + span;
    TOKOMETER_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const int first = column + v * kLanes;
      const Floats scale = block.scale(number, first);
      Floats offset;
      if constexpr (L.has_offset) offset = block.offset(number, first);
      TOKOMETER_UNROLL
      for (int row = 0; row < Rows; ++row) {
        Floats total =
            fma(to_floats(sum(row, v)) * scale, splat(staged[row].step), load(totals[row] + first));
        if constexpr (L.has_offset) total = fma(offset, splat(staged[row].spans[span].sum), total);
        store(totals[row] + first, total);
      }
    }
    compiler_fence();
  }
};

// Sums one tile's products with `count` blocks. `paced` expects a call for each chunk.
template <class T, int Rows, bool ByLine>
[[gnu::flatten]] void multiply_blocks(const T* blocks, int count, const typename T::Staging::Staged* staged,
                                      PacedFetch& paced, PanelRow* sums) {
  constexpr int kChunks = T::kWeights / T::kLevels.chunk, kSpans = T::kLevels.spans();
  constexpr int kVectors = tile_vectors(Rows, min(kPanel / kLanes, 4));
  for_tile<Rows, kPanel / kLanes>([&](int row, int v) { store(sums[row] + v * kLanes, Floats{}); });
  PacedFetch fetch = paced;
  for (const T* block = blocks; block < blocks + count; ++block) {
    TOKOMETER_UNROLL_DOTS
    for (int chunk = 0; chunk < kChunks; ++chunk, staged += Rows) {
      if constexpr (!T::kPlain) {
        fetch.next<sizeof(T) / kChunks>();  // packed blocks meet only one tile
      } else if constexpr (!kFetchesByQuad<T, Rows> && !ByLine) {
        fetch.next();
      }
      TOKOMETER_KEEP_LOOP
      for (int column = 0; column < kPanel; column += kVectors * kLanes) {
        TOKOMETER_UNROLL
        for (int span = 0; span < kSpans; ++span) {
          SpanProduct<T, Rows, kVectors, ByLine>{*block, chunk, span, column, staged, fetch}.add_to(sums);
        }
      }
    }
  }
  paced = fetch;
}

template <int MostRows, bool ByLine = false, class T>
void multiply_integers(const SliceProduct& product, const T* blocks, int count, PacedFetch fetch) {
  using Staged = typename T::Staging::Staged;
  for_tiles<Staged, T::kLevels.chunk, MostRows>(product, [&]<int Rows>(const Staged* staged, PanelRow* sums) {
    multiply_blocks<T, Rows, (ByLine && Rows > 1)>(blocks, count, staged, fetch, sums);
  });
}

template <class T>
void multiply_integer_slice(const SliceProduct& product) {
  constexpr int kChunks = T::kWeights / T::kLevels.chunk;
  const Slice<T, T::kWeights> slice(product);
  const int chunk_count = slice.count * kChunks;
  const bool streams = product.tile_count == 1 && (T::kPlain || product.tiles->rows <= kStreamedRows);
  constexpr int kChunkLines = T::kLevels.chunk * kPanel / kCacheLine;  // of levels, once they are whole bytes
  const PacedFetch fetch(slice.blocks, kLead<T>, slice.bytes(), chunk_count * product.tile_count, kChunkLines,
                         streams);
  if constexpr (T::kPlain) {
    if constexpr (kMostTilesByLine > 0) {
      if (product.tile_count <= kMostTilesByLine && product.tiles->rows > 1) {
        return multiply_integers<kTileRows, true>(product, slice.blocks, slice.count, fetch);
      }
    }
    multiply_integers<kTileRows>(product, slice.blocks, slice.count, fetch);
  } else if (streams) {
    multiply_integers<kStreamedRows>(product, slice.blocks, slice.count, fetch);
  } else {
    Unpacked<arithmetic_of(T::kLevels)> chunks[kSlice / T::kLevels.chunk];
    for (int index = 0; index < slice.count; ++index)
      unpack_block(slice.blocks[index], chunks + index * kChunks);
    multiply_integers<kTileRows>(product, chunks, chunk_count, fetch);
  }
}

}  // namespace tokometer::TOKOMETER_ISA
