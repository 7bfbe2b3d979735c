// Splits each operation into items and runs them on the pool.
#pragma once

#include <deque>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "compact.h"
#include "ops.h"
#include "pool.h"

namespace tokometer {

// The sequences of one step. Sequence i has rows [starts[i], starts[i + 1]), which are the last of
// its lengths[i] tokens.
struct Sequences {
  int count;
  const int32_t* starts;
  const int32_t* lengths;
  const int32_t* page_table;
  int table_width;
};

// A matrix whose rows change format is packed in parts. If gated, its parts are the gates and the rest.
using Parts = std::vector<Matrix>;

// Appends the operations that give `whole`'s result from the parts. Each part's bias has whole panels.
void split_linear(const Linear& whole, const Parts& parts, std::vector<Linear>& ops);

// The sizes that a step's indices must stay within.
struct Bounds {
  int rows;
  int pages;
  int positions;
};

// out += scale * the sum, over each row's chosen experts, of weight * down(gate(gate_up(norm(x)))).
struct Experts {
  const float* x;
  int rows;
  const float* norm;
  float eps;
  const float* logits;  // [rows][count]
  int count;
  int active;
  bool renormalise;  // the softmax is over the active experts, not over all
  bool shared;       // the last expert serves every row, weighted by the sigmoid of its logit
  const Parts* gate_up;
  const Matrix* down;
  Gate gate;
  float scale;
  float* out;
  int32_t* read_count;  // rises by the number of routed experts whose weights were read
  GateClamp clamp = {};
  const float* scales = nullptr;  // may be null: a factor on each routed expert's weight
  // For each expert, in whole panels. The lists may be null, and so may their entries.
  const float* const* gate_up_biases = nullptr;
  const float* const* down_biases = nullptr;
};

struct Pick {
  int expert;
  float weight;
  int place;  // among all picks, sorted by expert
};

// Owns the blocks of one matrix that could not be compacted.
struct Spill {
  std::mutex lock;
  std::deque<PlainBlock> blocks;
};

// Throws std::invalid_argument for an index that would take a kernel outside its buffers.
class Runtime {
 public:
  Runtime(const std::string& isa, int threads);

  size_t packed_bytes(Format format, int outputs, int inputs) const;
  void pack(const Matrix& matrix, int first_output, const float* weights, int outputs, Spill& spill);
  void pack_blocks(const Matrix& matrix, int first_output, const uint8_t* rows, int outputs,
                   size_t row_bytes);
  void embed(const Matrix& table, const int32_t* tokens, int count, float scale, float* out);
  void linear(std::span<const Linear> parts, int x_rows);
  void add_normed(const float* x, int rows, int width, const float* norm, float eps, float* out);
  void layer_norm(const LayerNorm& norm, const float* x, int rows, float* out);
  // `x` may be null, and its rows are `x_stride` apart.
  void pointwise(Pointwise kind, const float* x, int64_t x_stride, float constant, int rows, int width,
                 float* out);
  void experts(const Experts& op);
  void delta(Delta op, int sequences, const int32_t* starts, const int32_t* load_slots, int rows, int slots);
  void attention(const Attention& op, const Sequences& sequences, const Bounds& bounds);
  std::vector<int> sample(const float* logits, int vocabulary, const std::vector<Sampling>& rows);
  void read_memory(const uint8_t* from, size_t bytes);
  Pool& pool() { return pool_; }

 private:
  struct alignas(64) CacheLine {
    uint8_t bytes[64];
  };

  // Some rows of a tile, to be staged.
  struct Staging {
    const Linear* op;
    int tile;
    int first_row;
    int rows;
  };

  // Some consecutive tiles, to be multiplied with a panel.
  struct Piece {
    const Linear* op;
    int tile;
    int panel;
    int tiles;
  };

  // One slice of one of a list of pieces, whose slices' sums begin at `first_row` of `slice_sums_`.
  struct PieceSlice {
    int piece;
    int slice;
    int first_row;
  };

  struct alignas(64) Countdown {
    int count;
  };

  void products(std::span<const Linear> ops);
  void plan_products(std::span<const Linear> ops);
  int row_count(const Piece& piece) const;
  void multiply_slices(const Piece& piece, int first, int end, PanelRow* totals) const;
  void finish_panel(const Piece& piece, const PanelRow* totals) const;
  void multiply_panel(const Piece& piece) const;
  size_t slice_sum_bytes(const std::vector<Piece>& pieces) const;
  void multiply_by_slices(const std::vector<Piece>& pieces);
  const FormatKernels& of(Format format) const { return kernels_.formats[static_cast<int>(format)]; }
  uint8_t* scratch(size_t bytes);
  void pack_compact_panel(const Matrix& matrix, int panel, const float* weights, int outputs, Spill& spill);
  void find_runs(const Attention& op, const Sequences& sequences, const Bounds& bounds);
  void share_out_queries(const Attention& op);
  void plan_attention(const Attention& op, int task_queries, bool by_blocks);

  const Kernels& kernels_;
  Pool pool_;
  // Kept between calls, so that a step allocates nothing.
  std::vector<CacheLine> scratch_;
  std::vector<RowTile> tiles_;
  std::vector<Staging> stagings_;
  std::vector<Piece> multiplications_, gatings_;
  std::vector<PieceSlice> slices_;
  std::vector<Countdown> slices_left_;
  std::vector<CacheLine> slice_sums_;
  std::vector<Pick> picks_;
  std::vector<int32_t> expert_ends_, expert_rows_;
  std::vector<float> expert_values_;
  std::vector<Linear> ups_, downs_;
  std::vector<TokenRun> runs_, writes_;
  std::vector<AttentionTask> tasks_;
  std::vector<AttentionTask> merges_;
  int partials_ = 0;
};

}  // namespace tokometer
