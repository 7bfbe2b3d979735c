// The matrix product, for any weight format.
//
// Decode and prefill share the register tile. With few rows a panel streams from memory through one
// tile; with many it stays in cache while the tiles pass over it. Either way each weight is read from
// memory once, and a row's sums are added in the same order whatever else is in the batch.
#pragma once

#include "float_formats.h"

namespace tokometer::TOKOMETER_ISA {

constexpr int kTileRows = kAccumulators / (kLanes == 4 ? 4 : 2);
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

template <class F>
void stage_row(const Linear& op, const RowTile& tile, int row) {
  const int inputs = op.matrix.inputs, index = tile.first + row;
  const float* x = op.x + size_t(op.row_index ? op.row_index[index] : index) * inputs;
  const float normaliser = op.norm ? inverse_rms(x, inputs, op.eps) : 1;
  auto* staged = reinterpret_cast<typename F::Staged*>(tile.staged) + row;
  for (int first = 0; first < inputs; first += F::kInputs, staged += tile.rows) {
    float group[F::kInputs];
    for (int i = first; i < first + F::kInputs; i += kLanes) {
      Floats part = load_first(x + i, inputs - i);
      if (op.norm) part = part * normaliser * load_first(op.norm + i, inputs - i);
      store(group + i - first, part);
    }
    F::stage(group, *staged);
  }
}

// Both activations are x times a sigmoid.
inline Floats activate(Gate gate, Floats x) {
  const Floats argument = gate == Gate::silu ? x : x * fma(x * x, splat(0.0713548163f), splat(1.59576912f));
  return x / (1 + exp(-argument));
}

inline void finish_tile(const Linear op, int panel, const RowTile tile, const float (*sums)[kPanel]) {
  const bool alternates = op.gate != Gate::none && !op.gates_out;
  const int columns = alternates ? kPanel / 2 : kPanel;
  for (int row = 0; row < tile.rows; ++row) {
    const auto biased = [&](int column) {
      const Floats sum = load(sums[row] + column);
      return op.bias ? sum + load(op.bias + panel * kPanel + column) : sum;
    };
    for (int column = 0; column < columns; column += kLanes) {
      const int left = op.out_width - panel * columns - column;
      if (left <= 0) break;
      float* out = op.out + size_t(tile.first + row) * op.out_stride + panel * columns + column;
      Floats y = biased(column);
      if (alternates) y = activate(op.gate, y) * biased(columns + column);
      if (op.gates_out) y = activate(op.gate, y) * load_first(out, left);
      store_first(out, fma(y, splat(op.scale), op.add ? load_first(out, left) : Floats{}), left);
    }
  }
}

// How often a panel's blocks are walked: once for each tile, and each part of the panel that fits it.
inline int pass_count(const RowTile* tiles, int count) {
  return count * kPanel / kLanes / tile_vectors(tiles[0].rows, kPanel / kLanes);
}

// Spreads the fetch of one panel's worth of bytes over all the passes that this panel gets.
inline Prefetcher prefetcher_for(const void* panel, size_t bytes, const RowTile* tiles, int count) {
  const size_t lead = bytes - bytes / pass_count(tiles, count);
  return {reinterpret_cast<uintptr_t>(panel) + lead + kPrefetchBytes, (64 + count - 1) / count};
}

template <class F, int MostRows = kTileRows, class Blocks>
void multiply_tiles(const Linear& op, int panel, Blocks blocks, const RowTile* tiles, int count,
                    Prefetcher ahead) {
  const int block_count = (op.matrix.inputs + F::kInputs - 1) / F::kInputs;
  for (const RowTile* tile = tiles; tile < tiles + count; ++tile) {
    alignas(64) float sums[kTileRows][kPanel];
    const auto* staged = reinterpret_cast<const typename F::Staged*>(tile->staged);
    with_constant<MostRows>(tile->rows, [&]<int Rows>() {
      constexpr int vectors = tile_vectors(Rows, kPanel / kLanes);
      for (int column = 0; column < kPanel; column += vectors * kLanes) {
        F::template multiply<Rows, vectors>(blocks, block_count, column, staged, ahead, sums);
      }
    });
    finish_tile(op, panel, *tile, sums);
  }
}

template <class F>
void multiply_panel(const Linear& op, int panel, const RowTile* tiles, int count, uint8_t*) {
  const auto* blocks = panel_blocks<typename F::Block>(op.matrix, panel);
  const Prefetcher ahead = prefetcher_for(blocks, group_count(op.matrix) * sizeof *blocks, tiles, count);
  multiply_tiles<F>(op, panel, blocks, tiles, count, ahead);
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
    .multiply_panel = multiply_panel<F>,
};

}  // namespace tokometer::TOKOMETER_ISA
