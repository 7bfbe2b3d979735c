#include "runtime.h"

#include <algorithm>
#include <stdexcept>

#include "dispatch.h"
#include "indices.h"

namespace tokometer {
namespace {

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

void Runtime::add_normed(const float* x, int rows, int width, const float* norm, float eps, float* out) {
  pool_.run(rows, [&](size_t row, int) {
    kernels_.add_normed(x + row * width, width, norm, eps, out + row * width);
  });
}

void Runtime::layer_norm(const LayerNorm& norm, const float* x, int rows, float* out) {
  constexpr int kItemRows = 16;  // one row takes hardly longer than claiming an item does
  pool_.run(divide_up(rows, kItemRows), [&](int item, int) {
    const size_t end = std::min(rows, (item + 1) * kItemRows);
    for (size_t row = item * kItemRows; row < end; ++row) {
      kernels_.layer_norm(norm, x + row * norm.width, out + row * norm.width);
    }
  });
}

void Runtime::pointwise(Pointwise kind, const float* x, int64_t x_stride, float constant, int rows, int width,
                        float* out) {
  constexpr int kItemColumns = 8192;  // so that threads share even one row of logits
  const int parts = divide_up(width, kItemColumns);
  pool_.run(rows * parts, [&](int item, int) {
    const int64_t row = item / parts;
    const int first = item % parts * kItemColumns;
    kernels_.pointwise(kind, x ? x + row * x_stride + first : nullptr, constant,
                       std::min(kItemColumns, width - first), out + row * width + first);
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
  // Each share of a head prepares its tokens again, so heads are split only when threads would be idle.
  const int strips = divide_up(op.value_dim, kStrip);
  const int shares =
      std::clamp(divide_up(pool_.threads(), std::max(1, sequences * heads)), 1, std::max(1, strips));
  pool_.run(sequences * heads * shares, [&](int i, int) {
    const int share = i % shares, head = i / shares % heads;
    kernels_.delta_rule(op, run(i / shares / heads), head, cut(strips, shares, share) * kStrip,
                        cut(strips, shares, share + 1) * kStrip);
  });
  pool_.run(starts[sequences] - starts[0], [&](int i, int) { kernels_.finish_delta(op, starts[0] + i); });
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
