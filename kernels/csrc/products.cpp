// Matrix products: rows are staged in tiles, and then each panel is multiplied with a block of tiles.
#include <atomic>
#include <cstring>

#include "indices.h"
#include "runtime.h"

namespace tokometer {
namespace {

constexpr int kTilesPerBlock = 16;               // their activations are reused from cache by every panel
constexpr size_t kMostSliceSumBytes = 32 << 20;  // which the engine's working memory allows for

int slice_count(const Linear& op) { return divide_up(op.matrix.inputs, kSlice); }

// A panel's results go to a line or two in each row of `out`, which no hardware prefetcher would guess.
void prefetch_results(const Linear& op, int panel, int first_row, int rows) {
  constexpr int kLineFloats = 16;
  const int columns = op.gate != Gate::none && !op.gates_out ? kPanel / 2 : kPanel;
  for (int row = first_row; row < first_row + rows; ++row) {
    const float* out = op.out + size_t(row) * op.out_stride + panel * columns;
    for (int column = 0; column < columns; column += kLineFloats) __builtin_prefetch(out + column, 1, 2);
  }
}

}  // namespace

void split_linear(const Linear& whole, const Parts& parts, std::vector<Linear>& ops) {
  const bool split_gate = whole.gate != Gate::none && parts.size() > 1;
  Linear op = whole;
  for (const Matrix& part : parts) {
    op.matrix = part;
    if (whole.gate == Gate::none) op.out_width = part.outputs;
    op.gates_out = split_gate && &part == &parts.front();
    ops.push_back(op);
    if (op.bias) op.bias += divide_up(part.outputs, kPanel) * kPanel;
    if (split_gate) {
      op.gate = Gate::none;
      op.scale = 1;
    } else {
      op.out += op.out_width;
    }
  }
}

void Runtime::linear(std::span<const Linear> parts, int x_rows) {
  const Linear& op = parts.front();
  if (op.row_index) check_indices(op.row_index, op.rows, x_rows, "a row index");
  products(parts);
}

void Runtime::products(std::span<const Linear> ops) {
  plan_products(ops);
  pool_.run(stagings_.size(), [&](int item, int) {
    const auto [op, tile, first, count] = stagings_[item];
    for (int row = first; row < first + count; ++row) of(op->matrix.format).stage_row(*op, tiles_[tile], row);
  });
  for (const std::vector<Piece>* pieces : {&multiplications_, &gatings_}) {  // gates need what they gate
    if (int(pieces->size()) < pool_.enough_items() && slice_sum_bytes(*pieces) <= kMostSliceSumBytes) {
      multiply_by_slices(*pieces);
    } else {
      pool_.run(pieces->size(), [&](int item, int) { multiply_panel((*pieces)[item]); });
    }
  }
}

void Runtime::plan_products(std::span<const Linear> ops) {
  const auto row_bytes = [&](const Linear& op) {
    return size_t(divide_up(op.matrix.inputs, kGroup)) * of(op.matrix.format).staged_bytes;
  };
  size_t staged_bytes = 0;
  for (const Linear& op : ops) staged_bytes += op.rows * row_bytes(op);
  uint8_t* staged = scratch(staged_bytes);

  tiles_.clear();
  stagings_.clear();
  multiplications_.clear();
  gatings_.clear();
  for (const Linear& op : ops) {
    const int base = tiles_.size(), tiles = divide_up(op.rows, kernels_.tile_rows);
    // A tile's rows share cache lines, so one thread stages them all unless that leaves threads idle.
    const int piece_rows = tiles * int(ops.size()) < pool_.threads() ? 1 : kernels_.tile_rows;
    for (int tile = 0; tile < tiles; ++tile) {
      const int first = cut(op.rows, tiles, tile), rows = cut(op.rows, tiles, tile + 1) - first;
      tiles_.push_back({first, rows, staged});
      staged += rows * row_bytes(op);
      for (int row = 0; row < rows; row += piece_rows) {
        stagings_.push_back({&op, base + tile, row, std::min(piece_rows, rows - row)});
      }
    }
    std::vector<Piece>& pieces = op.gates_out ? gatings_ : multiplications_;
    const int blocks = divide_up(tiles, kTilesPerBlock);
    for (int block = 0; block < blocks; ++block) {
      const int first = cut(tiles, blocks, block), count = cut(tiles, blocks, block + 1) - first;
      for (int panel = 0; panel * kPanel < op.matrix.outputs; ++panel) {
        pieces.push_back({&op, base + first, panel, count});
      }
    }
  }
}

int Runtime::row_count(const Piece& piece) const {
  const RowTile& last = tiles_[piece.tile + piece.tiles - 1];
  return last.first + last.rows - tiles_[piece.tile].first;
}

void Runtime::multiply_slices(const Piece& piece, int first, int end, PanelRow* totals) const {
  const Matrix& matrix = piece.op->matrix;
  std::memset(totals, 0, row_count(piece) * sizeof *totals);
  for (int slice = first; slice < end; ++slice) {
    of(matrix.format).multiply_slice({matrix, piece.panel, slice, &tiles_[piece.tile], piece.tiles, totals});
  }
}

void Runtime::finish_panel(const Piece& piece, const PanelRow* totals) const {
  kernels_.finish_panel(*piece.op, piece.panel, tiles_[piece.tile].first, row_count(piece), totals);
}

void Runtime::multiply_panel(const Piece& piece) const {
  alignas(64) PanelRow totals[kTilesPerBlock * kMostTileRows];
  prefetch_results(*piece.op, piece.panel, tiles_[piece.tile].first, row_count(piece));
  multiply_slices(piece, 0, slice_count(*piece.op), totals);
  finish_panel(piece, totals);
}

size_t Runtime::slice_sum_bytes(const std::vector<Piece>& pieces) const {
  size_t bytes = 0;
  for (const Piece& piece : pieces) bytes += sizeof(PanelRow) * row_count(piece) * slice_count(*piece.op);
  return bytes;
}

// For when there are too few panels to go round. The thread that ends a panel's last slice adds them up.
void Runtime::multiply_by_slices(const std::vector<Piece>& pieces) {
  slices_.clear();
  slices_left_.clear();
  int all_rows = 0;
  for (const Piece& piece : pieces) {
    const int slices = slice_count(*piece.op);
    for (int slice = 0; slice < slices; ++slice)
      slices_.push_back({int(slices_left_.size()), slice, all_rows});
    slices_left_.push_back({slices});
    all_rows += slices * row_count(piece);
  }
  slice_sums_.resize(std::max(slice_sums_.size(), slice_sum_bytes(pieces) / sizeof(CacheLine)));

  pool_.run(slices_.size(), [&](int item, int) {
    const auto [index, slice, first_row] = slices_[item];
    const Piece& piece = pieces[index];
    const int rows = row_count(piece);
    PanelRow* sums = reinterpret_cast<PanelRow*>(slice_sums_.data()) + first_row;
    multiply_slices(piece, slice, slice + 1, sums + slice * rows);
    if (std::atomic_ref(slices_left_[index].count).fetch_sub(1) > 1) return;
    for (int other = 1; other < slice_count(*piece.op); ++other) {
      kernels_.add_scaled(sums[other * rows], rows * kPanel, 1, sums[0]);
    }
    finish_panel(piece, sums);
  });
}

}  // namespace tokometer
