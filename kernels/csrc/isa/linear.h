// The matrix product, for any weight format.
//
// Decode and prefill share the register tile. With few rows a slice of a panel streams from memory through
// one tile; with many it stays in cache while the tiles pass over it. Either way each weight is read from
// memory once, and a row's sums are added in the same order whatever else is in the batch.
#pragma once

#include "float_formats.h"
#include "nonlinear.h"

namespace tokometer::TOKOMETER_ISA {

constexpr int kTileRows = kAccumulators / (kLanes == 4 ? 4 : 2);
static_assert(kTileRows <= kMostTileRows);
constexpr int kPrefetchBytes = 4096;

// The widest tile, as a power of two up to `most`, that leaves its sums in registers.
constexpr int tile_vectors(int rows, int most) {
  return rows * most <= kAccumulators ? most : tile_vectors(rows, most / 2);
}

inline int group_count(const Matrix& matrix) { return (matrix.inputs + kGroup - 1) / kGroup; }

template <class Block>
Block* panel_blocks(const Matrix& matrix, int panel) {
  return reinterpret_cast<Block*>(matrix.data) + size_t(panel) * group_count(matrix);
}

template <class F>
void pack_panel(const Matrix& matrix, int panel, const float* weights, int outputs) {
  for (int group = 0; group < group_count(matrix); ++group) {
    for (int column = 0; column < kPanel; ++column) {
      float padded[kGroup] = {};
      if (column < outputs) {
        __builtin_memcpy(padded, weights + size_t(column) * matrix.inputs + group * kGroup,
                         min(kGroup, matrix.inputs - group * kGroup) * sizeof(float));
      }
      F::pack(padded, panel_blocks<typename F::Block>(matrix, panel)[group], column);
    }
  }
}

template <class F, class Blocks>
void unpack_from(const Blocks& blocks, const Matrix& matrix, int output, float scale, float* out) {
  for (int first = 0; first < matrix.inputs; first += kGroup) {
    float weights[kGroup];
    F::unpack(blocks[first / kGroup], output % kPanel, weights);
    for (int i = 0; i < min(kGroup, matrix.inputs - first); ++i) out[first + i] = weights[i] * scale;
  }
}

template <class F>
void unpack_row(const Matrix& matrix, int output, float scale, float* out) {
  unpack_from<F>(panel_blocks<typename F::Block>(matrix, output / kPanel), matrix, output, scale, out);
}

// One row of a product's input, normalised, and followed by zeros.
class InputRow {
 public:
  InputRow(const Linear& op, int index)
      : inputs_(op.matrix.inputs),
        x_(op.x + size_t(op.row_index ? op.row_index[index] : index) * inputs_),
        norm_(op.norm),
        normaliser_(norm_ ? inverse_rms(x_, inputs_, op.eps) : 1) {}

  template <int Count>
  TOKOMETER_INLINE void read(int first, float* out) const {
    if (first + Count <= inputs_) {
      TOKOMETER_UNROLL
      for (int i = 0; i < Count; i += kLanes) store(out + i, vector_at(first + i, kLanes));
    } else {
      TOKOMETER_KEEP_LOOP
      for (int i = 0; i < Count; i += kLanes) store(out + i, vector_at(first + i, inputs_ - first - i));
    }
  }

 private:
  TOKOMETER_INLINE Floats vector_at(int input, int left) const {
    const Floats part = load_first(x_ + input, left);
    return norm_ ? part * normaliser_ * load_first(norm_ + input, left) : part;
  }

  const int inputs_;
  const float* x_;
  const float* norm_;
  const float normaliser_;
};

template <class F>
void stage_row(const Linear& op, const RowTile& tile, int row) {
  const InputRow x(op, tile.first + row);
  auto* staged = reinterpret_cast<typename F::Staged*>(tile.staged) + row;
  for (int first = 0; first < op.matrix.inputs; first += kGroup, staged += tile.rows) {
    float group[kGroup];
    x.read<kGroup>(first, group);
    F::stage(group, *staged);
  }
}

// A panel with no gate. `Whole` says that it has all kPanel outputs, which leaves the loop no branches.
template <Activation A, bool Whole>
void finish_plain(const Linear op, int panel, int first_row, int rows, const PanelRow* totals) {
  constexpr int kVectors = kPanel / kLanes;
  const int columns = Whole ? kPanel : op.out_width - panel * kPanel;
  Floats bias[kVectors] = {};
  if (op.bias) __builtin_memcpy(bias, op.bias + panel * kPanel, sizeof bias);
  float* out = op.out + size_t(first_row) * op.out_stride + panel * kPanel;
  for (int row = 0; row < rows; ++row, out += op.out_stride) {
    TOKOMETER_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int column = v * kLanes, left = columns - column;
      if (left <= 0) break;
      const Floats y = activate<A>(load(totals[row] + column) + bias[v]);
      const Floats residual = op.add ? load_first(out + column, left) : Floats{};
      store_first(out + column, fma(y, splat(op.scale), residual), left);
    }
  }
}

inline void finish_gated(const Linear op, int panel, int first_row, int rows, const PanelRow* totals) {
  const bool alternates = !op.gates_out;
  const int columns = alternates ? kPanel / 2 : kPanel;
  for (int row = 0; row < rows; ++row) {
    const auto biased = [&](int column) {
      const Floats sum = load(totals[row] + column);
      return op.bias ? sum + load(op.bias + panel * kPanel + column) : sum;
    };
    for (int column = 0; column < columns; column += kLanes) {
      const int left = op.out_width - panel * columns - column;
      if (left <= 0) break;
      float* out = op.out + size_t(first_row + row) * op.out_stride + panel * columns + column;
      Floats y = biased(column);
      if (alternates) y = apply_gate(op, y, biased(columns + column));
      if (op.gates_out) y = apply_gate(op, y, load_first(out, left));
      store_first(out, fma(y, splat(op.scale), op.add ? load_first(out, left) : Floats{}), left);
    }
  }
}

inline void finish_panel(const Linear op, int panel, int first_row, int rows, const PanelRow* totals) {
  if (op.gate != Gate::none) return finish_gated(op, panel, first_row, rows, totals);
  const auto finish = [&]<Activation A>() {
    const bool whole = (panel + 1) * kPanel <= op.out_width;
    (whole ? finish_plain<A, true> : finish_plain<A, false>)(op, panel, first_row, rows, totals);
  };
  if (op.activation == Activation::gelu) return finish.operator()<Activation::gelu>();
  if (op.activation == Activation::gelu_tanh) return finish.operator()<Activation::gelu_tanh>();
  finish.operator()<Activation::none>();
}

// The blocks of one slice of one panel.
template <class Block, int Inputs = kGroup>
struct Slice {
  const Block* blocks;
  int count;

  explicit Slice(const SliceProduct& product) {
    const int in_panel = (product.matrix.inputs + Inputs - 1) / Inputs;
    const int first = product.slice * (kSlice / Inputs);
    blocks = reinterpret_cast<const Block*>(product.matrix.data) + size_t(product.panel) * in_panel + first;
    count = min(kSlice / Inputs, in_panel - first);
  }

  size_t bytes() const { return count * sizeof(Block); }
};

// Calls multiply<Rows>(staged, sums) for each tile, and adds the sums that it leaves to the totals.
// `Staged` is what one row has for `Inputs` inputs.
template <class Staged, int Inputs, int MostRows = kTileRows, class Multiply>
TOKOMETER_INLINE void for_tiles(const SliceProduct& product, const Multiply& multiply) {
  PanelRow* totals = product.totals;
  for (const RowTile* tile = product.tiles; tile < product.tiles + product.tile_count; ++tile) {
    alignas(64) PanelRow sums[MostRows];
    const auto* staged = reinterpret_cast<const Staged*>(tile->staged);
    with_constant<MostRows>(tile->rows, [&]<int Rows>() {
      multiply.template operator()<Rows>(staged + product.slice * (kSlice / Inputs) * Rows, sums);
      for_tile<Rows, kPanel / kLanes>([&](int row, int v) {
        store(totals[row] + v * kLanes, load(totals[row] + v * kLanes) + load(sums[row] + v * kLanes));
      });
    });
    totals += tile->rows;
  }
}

// How often a slice's blocks are walked: once for each tile, and each part of the panel that fits it.
inline int pass_count(const SliceProduct& product) {
  return product.tile_count * kPanel / kLanes / tile_vectors(product.tiles->rows, kPanel / kLanes);
}

template <class F, class Blocks>
void multiply_floats(const SliceProduct& product, Blocks blocks, int count, Prefetcher ahead) {
  using Staged = typename F::Staged;
  for_tiles<Staged, kGroup>(product, [&]<int Rows>(const Staged* staged, PanelRow* sums) {
    constexpr int vectors = tile_vectors(Rows, kPanel / kLanes);
    for (int column = 0; column < kPanel; column += vectors * kLanes) {
      F::template multiply<Rows, vectors>(blocks, count, column, staged, ahead, sums);
    }
  });
}

template <class F>
void multiply_float_slice(const SliceProduct& product) {
  const Slice<typename F::Block> slice(product);
  // The fetch of one slice's worth of bytes is spread over all the passes that this slice gets.
  const size_t lead = slice.bytes() - slice.bytes() / pass_count(product) + kPrefetchBytes;
  const int step = (kCacheLine + product.tile_count - 1) / product.tile_count;
  multiply_floats<F>(product, slice.blocks, slice.count, {slice.blocks, lead, step});
}

template <class F>
constexpr FormatKernels kFormatKernels = {
    .block_inputs = kGroup,
    .block_bytes = sizeof(typename F::Block),
    .staged_bytes = sizeof(typename F::Staged),
    .pack_panel = pack_panel<F>,
    .pack_blocks = nullptr,
    .unpack_row = unpack_row<F>,
    .stage_row = stage_row<F>,
    .multiply_slice = multiply_float_slice<F>,
};

}  // namespace tokometer::TOKOMETER_ISA
