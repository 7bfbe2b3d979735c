#include "runtime.h"

#include <algorithm>
#include <stdexcept>

#include "dispatch.h"

namespace tokometer {
namespace {

constexpr int kTilesPerBlock = 16;  // their activations are reused from cache by every panel
constexpr int kPagesPerPart = 32;   // of a context that is split among threads
constexpr int kFewRows = 4;         // staged faster by one thread than handed out

int divide_up(int a, int b) { return (a + b - 1) / b; }

// The start of part `index` when `total` is cut into `parts` nearly equal parts.
int cut(int total, int parts, int index) { return int64_t(total) * index / parts; }

void check_indices(const int32_t* indices, int count, int limit, const char* what, int least = 0) {
  if (std::any_of(indices, indices + count, [=](int i) { return i < least || i >= limit; })) {
    throw std::invalid_argument(std::string(what) + " is out of range");
  }
}

const Kernels& find_kernels(const std::string& isa) {
  for (const Kernels* kernels : supported_kernels()) {
    if (kernels->name == isa) return *kernels;
  }
  throw std::invalid_argument("this processor cannot run the instruction set " + isa);
}

void check_panel_start(const Matrix& matrix, int first_output, int outputs) {
  if (first_output < 0 || first_output % kPanel || first_output + outputs > matrix.outputs) {
    throw std::invalid_argument("the rows to pack do not start a panel of this matrix");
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

Runtime::Runtime(const std::string& isa, int threads) : kernels_(find_kernels(isa)), pool_(threads) {}

uint8_t* Runtime::scratch(size_t bytes) {
  scratch_.resize(std::max(scratch_.size(), bytes / sizeof(CacheLine) + 1));
  return reinterpret_cast<uint8_t*>(scratch_.data());
}

size_t Runtime::packed_bytes(Format format, int outputs, int inputs) const {
  const FormatKernels& kernels = of(format);
  if (kernels.pack_blocks && inputs % kernels.block_inputs) {
    throw std::invalid_argument("a row must be whole blocks");
  }
  return size_t(divide_up(outputs, kPanel)) * divide_up(inputs, kernels.block_inputs) * kernels.block_bytes;
}

void Runtime::pack(const Matrix& matrix, int first_output, const float* weights, int outputs, Spill& spill) {
  check_panel_start(matrix, first_output, outputs);
  if (of(matrix.format).pack_blocks) throw std::invalid_argument("this format is packed from blocks");
  pool_.run(divide_up(outputs, kPanel), [&](int item, int) {
    const int panel = first_output / kPanel + item, left = outputs - item * kPanel;
    const float* rows = weights + size_t(item) * kPanel * matrix.inputs;
    if (matrix.format == Format::compact_bf16) return pack_compact_panel(matrix, panel, rows, left, spill);
    of(matrix.format).pack_panel(matrix, panel, rows, left);
  });
}

void Runtime::pack_blocks(const Matrix& matrix, int first_output, const uint8_t* rows, int outputs,
                          size_t row_bytes) {
  check_panel_start(matrix, first_output, outputs);
  if (!of(matrix.format).pack_blocks ||
      row_bytes * kPanel != packed_bytes(matrix.format, kPanel, matrix.inputs)) {
    throw std::invalid_argument("these are not the blocks of this matrix");
  }
  pool_.run(divide_up(outputs, kPanel), [&](int item, int) {
    const int panel = first_output / kPanel + item, left = outputs - item * kPanel;
    of(matrix.format).pack_blocks(matrix, panel, rows + size_t(item) * kPanel * row_bytes, left);
  });
}

void Runtime::pack_compact_panel(const Matrix& matrix, int panel, const float* weights, int outputs,
                                 Spill& spill) {
  std::vector<PlainBlock> plain(divide_up(matrix.inputs, kGroup));
  const Matrix one_panel{reinterpret_cast<uint8_t*>(plain.data()), Format::bf16, kPanel, matrix.inputs};
  of(Format::bf16).pack_panel(one_panel, 0, weights, outputs);
  CompactBlock* blocks = reinterpret_cast<CompactBlock*>(matrix.data) + panel * plain.size();
  for (size_t group = 0; group < plain.size(); ++group) {
    if (compact(plain[group], blocks[group])) continue;
    const std::lock_guard held(spill.lock);
    blocks[group].spilled = &spill.blocks.emplace_back(plain[group]);
  }
}

void Runtime::embed(const Matrix& table, const int32_t* tokens, int count, float scale, float* out) {
  check_indices(tokens, count, table.outputs, "a token id");
  pool_.run(count, [&](int row, int) {
    of(table.format).unpack_row(table, tokens[row], scale, out + size_t(row) * table.inputs);
  });
}

void Runtime::linear(std::span<const Linear> parts, int x_rows) {
  const Linear& op = parts.front();
  if (op.row_index) check_indices(op.row_index, op.rows, x_rows, "a row index");
  products(parts);
}

void Runtime::products(std::span<const Linear> ops) {
  const auto row_bytes = [&](const Linear& op) {
    return size_t(divide_up(op.matrix.inputs, kGroup)) * of(op.matrix.format).staged_bytes;
  };
  size_t panel_bytes = 0, staged_bytes = 0;
  int all_rows = 0;
  for (const Linear& op : ops) {
    panel_bytes = std::max(panel_bytes, packed_bytes(Format::bf16, kPanel, op.matrix.inputs));
    staged_bytes += op.rows * row_bytes(op);
    all_rows += op.rows;
  }
  uint8_t* panel_scratch = scratch(pool_.threads() * panel_bytes + staged_bytes);
  uint8_t* staged = panel_scratch + pool_.threads() * panel_bytes;

  tiles_.clear();
  stagings_.clear();
  multiplications_.clear();
  gatings_.clear();
  // Few rows are shared out in pieces. With many, each tile is staged by one thread.
  const int piece_rows = all_rows <= kernels_.tile_rows ? kFewRows : kernels_.tile_rows;
  for (const Linear& op : ops) {
    const int base = tiles_.size(), tiles = divide_up(op.rows, kernels_.tile_rows);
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

  pool_.run(stagings_.size(), [&](int item, int) {
    const auto [op, tile, first, count] = stagings_[item];
    for (int row = first; row < first + count; ++row) of(op->matrix.format).stage_row(*op, tiles_[tile], row);
  });
  for (const std::vector<Piece>* pieces : {&multiplications_, &gatings_}) {  // gates need what they gate
    pool_.run(pieces->size(), [&](int item, int thread) {
      const auto [op, tile, panel, count] = (*pieces)[item];
      of(op->matrix.format)
          .multiply_panel(*op, panel, &tiles_[tile], count, panel_scratch + thread * panel_bytes);
    });
  }
}

void Runtime::add_normed(const float* x, int rows, int width, const float* norm, float eps, float* out) {
  pool_.run(rows, [&](size_t row, int) {
    kernels_.add_normed(x + row * width, width, norm, eps, out + row * width);
  });
}

void Runtime::delta(Delta op, int sequences, const int32_t* starts, const int32_t* load_slots, int rows,
                    int slots) {
  check_indices(starts, sequences + 1, rows + 1, "a sequence's first row");
  check_indices(load_slots, sequences, slots, "a state slot", -1);
  check_indices(op.save_slots, rows, slots, "a state slot", -1);
  for (int i = 0; i < sequences; ++i) {
    if (starts[i + 1] <= starts[i] || op.save_slots[starts[i + 1] - 1] < 0) {
      throw std::invalid_argument("each sequence needs a last row whose state is saved");
    }
  }
  op.mixed = reinterpret_cast<float*>(scratch(size_t(rows) * op.channels * sizeof(float)));
  const auto run = [&](int i) { return StateRun{starts[i], starts[i + 1] - starts[i], load_slots[i]}; };
  const int parts = divide_up(op.channels, kConvChannels), heads = op.value_heads;
  pool_.run(sequences * parts,
            [&](int i, int) { kernels_.convolve(op, run(i / parts), i % parts * kConvChannels); });
  pool_.run(sequences * heads, [&](int i, int) { kernels_.delta_rule(op, run(i / heads), i % heads); });
}

void Runtime::plan_attention(const Attention& op, const TokenRun& run) {
  for (int token = 0; token < run.tokens;) {
    const int position = run.position + token;
    const int tokens = std::min(run.tokens - token, kPage - position % kPage);
    runs_.push_back({run.pages, run.kv_head, run.row + token, position, tokens});
    token += tokens;
  }

  const int group = op.heads / op.kv_heads, queries = run.tokens * group;
  const int tiles = divide_up(queries, kernels_.tile_rows);
  for (int tile = 0; tile < tiles; ++tile) {
    const int first = cut(queries, tiles, tile), end = cut(queries, tiles, tile + 1);
    const int first_page = std::max(0, run.position + first / group - op.window + 1) / kPage;
    const int pages = (run.position + (end - 1) / group) / kPage + 1 - first_page;
    // A prefill has enough tiles to occupy the threads. A decode step finds them along the context.
    const int parts = run.tokens < kPage ? divide_up(pages, kPagesPerPart) : 1;
    for (int part = 0; part < parts; ++part) {
      tasks_.push_back({run, first, end - first, first_page + cut(pages, parts, part),
                        first_page + cut(pages, parts, part + 1), parts, partials_});
      if (parts == 1) continue;
      if (part == 0) merges_.push_back(tasks_.back());
      partials_ += end - first;
    }
  }
}

void Runtime::attention(const Attention& op, const Sequences& sequences, const Bounds& bounds) {
  runs_.clear();
  tasks_.clear();
  merges_.clear();
  partials_ = 0;
  check_indices(sequences.starts, sequences.count + 1, bounds.rows + 1, "a sequence's first row");
  for (int i = 0; i < sequences.count; ++i) {
    const int row = sequences.starts[i], tokens = sequences.starts[i + 1] - row;
    const int length = sequences.lengths[i];
    if (tokens < 0 || tokens > length || length > std::min(bounds.positions, sequences.table_width * kPage)) {
      throw std::invalid_argument("a sequence's length is out of range");
    }
    const int32_t* pages = sequences.page_table + size_t(i) * sequences.table_width;
    check_indices(pages, divide_up(length, kPage), bounds.pages, "a page number");
    for (int head = 0; head < op.kv_heads; ++head)
      plan_attention(op, {pages, head, row, length - tokens, tokens});
  }
  auto* partials = reinterpret_cast<Partial*>(scratch(partials_ * sizeof(Partial)));
  pool_.run(runs_.size(), [&](int i, int) { kernels_.rotate_and_cache(op, runs_[i]); });
  pool_.run(tasks_.size(), [&](int i, int) { kernels_.attend(op, tasks_[i], partials); });
  pool_.run(merges_.size(), [&](int i, int) { kernels_.merge(op, merges_[i], partials); });
}

std::vector<int> Runtime::sample(const float* logits, int vocabulary, const std::vector<Sampling>& rows) {
  const size_t padded = divide_up(vocabulary, kGroup) * kGroup;
  auto* weights = reinterpret_cast<float*>(scratch(pool_.threads() * padded * sizeof(float)));
  std::vector<int> tokens(rows.size());
  pool_.run(rows.size(), [&](int row, int thread) {
    tokens[row] =
        kernels_.sample(logits + size_t(row) * vocabulary, vocabulary, rows[row], weights + thread * padded);
  });
  return tokens;
}

void Runtime::read_memory(const uint8_t* from, size_t bytes) {
  constexpr size_t kItemBytes = 1 << 20;
  pool_.run(bytes / kItemBytes,
            [&](int item, int) { kernels_.read_memory(from + item * kItemBytes, kItemBytes); });
}

}  // namespace tokometer
