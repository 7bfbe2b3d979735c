// The kernels of GGML's block types (see ggml_types.h), with activations quantised to int8 by the chunk.
//
// A few rows multiply the blocks as they stream from memory. For more, a panel is unpacked once into plain
// bytes and floats, which all tiles then share. Both ways do the same arithmetic in the same order.
#pragma once

#include "ggml_types.h"
#include "integer_formats.h"
#include "linear.h"

namespace tokometer::TOKOMETER_ISA::ggml {

constexpr int kShortestSpan = 16;
constexpr int kStreamedRows = 2;  // more would spend longer on their sums than unpacking costs

// One row's activations for one chunk.
struct StagedChunk {
  uint32_t quads[kChunkQuads];
  float scale;
  int32_t starts[kChunk / kShortestSpan];  // for each span, what cancels the levels' zero
  float sums[kChunk / kShortestSpan];      // of each span's activations, which its offset multiplies
};

template <class T>
struct Staging {
  static constexpr int kInputs = kChunk;
  using Staged = StagedChunk;

  static void stage(const float* x, Staged& staged) {
    const auto chunk = load<Values<kChunk>>(x);
    staged.scale = chunk.activation_scale();
    for (int span = 0; span < kChunk / T::kSpan; ++span) {
      const auto values = load<Values<T::kSpan>>(x + span * T::kSpan);
      const int sum = values.quantise(staged.scale, staged.quads + span * T::kSpan / 4);
      staged.starts[span] = -T::kZero * sum;
      staged.sums[span] = staged.scale * sum;
    }
  }
};

// One chunk of a panel, in the form that needs no more decoding.
template <class Arithmetic>
struct Unpacked : Arithmetic {
  static constexpr int kWeights = kChunk;
  static constexpr int kSpans = kChunk / Arithmetic::kSpan;

  uint32_t quads[kChunkQuads][kPanel];
  float factors[Arithmetic::kHasOffset ? 2 * kSpans : kSpans][kPanel];  // scales, then offsets

  TOKOMETER_INLINE Words levels(int, int quad, int column) const { return load<Words>(quads[quad] + column); }
  TOKOMETER_INLINE Floats scale(int span, int column) const { return load(factors[span] + column); }
  TOKOMETER_INLINE Floats offset(int span, int column) const { return load(factors[kSpans + span] + column); }
};

template <class T>
void unpack_block(const T& block, Unpacked<typename T::Shared>* out) {
  constexpr int kSpans = kChunk / T::kSpan;
  TOKOMETER_KEEP_LOOP
  for (int column = 0; column < kPanel; column += kLanes) {
    TOKOMETER_UNROLL
    for (int chunk = 0; chunk < T::kWeights / kChunk; ++chunk) {
      TOKOMETER_UNROLL
      for (int quad = 0; quad < kChunkQuads; ++quad) {
        store(out[chunk].quads[quad] + column, block.levels(chunk, quad, column));
      }
      TOKOMETER_UNROLL
      for (int span = 0; span < kSpans; ++span) {
        store(out[chunk].factors[span] + column, block.scale(chunk * kSpans + span, column));
        if constexpr (T::kHasOffset) {
          store(out[chunk].factors[kSpans + span] + column, block.offset(chunk * kSpans + span, column));
        }
      }
    }
  }
}

// The `multiply` of a format (see float_formats.h), for blocks that are packed or unpacked.
template <class T>
struct Product {
  static constexpr int kInputs = T::kWeights;
  static constexpr int kChunks = T::kWeights / kChunk;
  static constexpr int kSpans = kChunk / T::kSpan;
  static constexpr int kSpanQuads = T::kSpan / 4;
  using Staged = StagedChunk;

  static Ints dot(Ints sums, Bytes levels, Bytes x) {
    return T::kWholeBytes ? dot_int8(sums, levels, x) : dot_int7(sums, levels, x);
  }

  template <int Rows, int Vectors>
  TOKOMETER_INLINE static void add_span(const T& block, int chunk, int span, int column, const Staged* staged,
                                        float (*out)[kPanel]) {
    Ints sums[Rows][Vectors];
    for_tile<Rows, Vectors>([&](int row, int v) { sums[row][v] = Ints{} + staged[row].starts[span]; });
    const auto add_quad = [&](int quad) __attribute__((always_inline)) {
      outer_product(
          sums, [&](int v) { return Bytes(block.levels(chunk, quad, column + v * kLanes)); },
          [&](int row) { return Bytes(Words{} + staged[row].quads[quad]); }, dot);
    };
    if constexpr (Rows <= kStreamedRows) {  // each quad's shifts become constants
      TOKOMETER_UNROLL
      for (int quad = 0; quad < kSpanQuads; ++quad) add_quad(span * kSpanQuads + quad);
    } else {  // unrolled, the compiler would reorder the sums and spill them
      TOKOMETER_KEEP_LOOP
      for (int quad = 0; quad < kSpanQuads; ++quad) add_quad(span * kSpanQuads + quad);
    }

    Floats scales[Vectors], offsets[Vectors];
    TOKOMETER_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      scales[v] = block.scale(chunk * kSpans + span, column + v * kLanes);
      if constexpr (T::kHasOffset) offsets[v] = block.offset(chunk * kSpans + span, column + v * kLanes);
    }
    for_tile<Rows, Vectors>([&](int row, int v) {
      float* place = out[row] + column + v * kLanes;
      Floats total = fma(to_floats(sums[row][v]), scales[v] * staged[row].scale, load(place));
      if constexpr (T::kHasOffset) total = fma(offsets[v], splat(staged[row].sums[span]), total);
      store(place, total);
    });
  }

  template <int Rows, int Vectors>
  TOKOMETER_INLINE static void add_block(const T& block, int column, const Staged* staged, Prefetcher& ahead,
                                         float (*out)[kPanel]) {
    TOKOMETER_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk, staged += Rows) {
      ahead.template consumed<sizeof(T) / kChunks * Vectors * kLanes / kPanel>();
      TOKOMETER_UNROLL
      for (int span = 0; span < kSpans; ++span)
        add_span<Rows, Vectors>(block, chunk, span, column, staged, out);
    }
  }

  template <int Rows, int Vectors>
  static void multiply(const T* blocks, int count, int column, const Staged* staged, Prefetcher& prefetcher,
                       float (*__restrict out)[kPanel]) {
    // A long block is unrolled, so it is taken a few vectors at a time, which keeps the code small.
    constexpr int kStep = kChunks > 1 ? min(Vectors, 2) : Vectors;
    for_tile<Rows, Vectors>([&](int row, int v) { store(out[row] + column + v * kLanes, Floats{}); });
    Prefetcher ahead = prefetcher;
    for (const T* block = blocks; block < blocks + count; ++block, staged += kChunks * Rows) {
      TOKOMETER_KEEP_LOOP
      for (int v = 0; v < Vectors; v += kStep) {
        add_block<Rows, kStep>(*block, column + v * kLanes, staged, ahead, out);
      }
    }
    prefetcher = ahead;
  }
};

template <class T>
T* blocks_of(const Matrix& matrix, int panel) {
  return reinterpret_cast<T*>(matrix.data) + size_t(panel) * (matrix.inputs / T::kWeights);
}

template <class T>
void pack_blocks(const Matrix& matrix, int panel, const uint8_t* rows, int outputs) {
  constexpr size_t kStoredBytes = sizeof(T) / kPanel;
  const int count = matrix.inputs / T::kWeights;
  T* blocks = blocks_of<T>(matrix, panel);
  for (int index = 0; index < count; ++index) {
    TOKOMETER_KEEP_LOOP
    for (int column = 0; column < kPanel; ++column) {
      const size_t row = min(column, outputs - 1);  // padding repeats the last row
      blocks[index].pack(rows + (row * count + index) * kStoredBytes, column);
    }
  }
}

template <class T>
void decode_row(const Matrix& matrix, int output, float scale, float* out) {
  const T* blocks = blocks_of<T>(matrix, output / kPanel);
  const int column = output % kPanel / kLanes * kLanes, lane = output % kLanes;
  for (int first = 0; first < matrix.inputs; first += 4) {
    const T& block = blocks[first / T::kWeights];
    const int place = first % T::kWeights;
    const uint32_t levels = block.levels(place / kChunk, place % kChunk / 4, column)[lane];
    const float step = block.scale(place / T::kSpan, column)[lane];
    float offset = 0;
    if constexpr (T::kHasOffset) offset = block.offset(place / T::kSpan, column)[lane];
    for (int i = 0; i < 4; ++i)
      out[first + i] = (step * int8_t((levels >> 8 * i) - T::kZero) + offset) * scale;
  }
}

template <class T>
void multiply_blocks(const Linear& op, int panel, const RowTile* tiles, int count, uint8_t* scratch) {
  using Chunk = Unpacked<typename T::Shared>;
  static_assert(sizeof(Chunk) <= kChunk * kPanel * sizeof(uint16_t), "it must fit the scratch");
  const T* blocks = blocks_of<T>(op.matrix, panel);
  const int block_count = op.matrix.inputs / T::kWeights;
  if (count == 1 && tiles->rows <= kStreamedRows) {
    const Prefetcher ahead = prefetcher_for(blocks, block_count * sizeof(T), tiles, count);
    return multiply_tiles<Product<T>, kStreamedRows>(op, panel, blocks, tiles, count, ahead);
  }
  constexpr int kChunks = T::kWeights / kChunk;
  auto* chunks = reinterpret_cast<Chunk*>(scratch);
  for (int index = 0; index < block_count; ++index) unpack_block(blocks[index], chunks + index * kChunks);
  // The next panel is fetched while this one is multiplied.
  const int step = (64 * sizeof(T) / (kChunks * sizeof(Chunk)) + count) / count;
  multiply_tiles<Product<Chunk>>(op, panel, chunks, tiles, count,
                                 {reinterpret_cast<uintptr_t>(blocks + block_count), step});
}

template <class T>
constexpr FormatKernels kKernelsOf = {
    .block_inputs = T::kWeights,
    .block_bytes = sizeof(T),
    .staged_bytes = sizeof(StagedChunk) * kGroup / kChunk,
    .pack_panel = nullptr,
    .pack_blocks = pack_blocks<T>,
    .unpack_row = decode_row<T>,
    .stage_row = stage_row<Staging<T>>,
    .multiply_panel = multiply_blocks<T>,
};

}  // namespace tokometer::TOKOMETER_ISA::ggml
