// The kernels of compact bf16 (see ../compact.h): expand, then multiply as plain bf16.
#pragma once

#include "../compact.h"
#include "linear.h"

namespace tokometer::TOKOMETER_ISA {

static_assert(sizeof(BF16::Block) == sizeof(PlainBlock));

inline void expand(const CompactBlock& block, BF16::Block& plain) {
  if (block.spilled) {
    __builtin_memcpy(&plain, block.spilled, sizeof plain);
    return;
  }
  Words table;
  TOKOMETER_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) table[lane] = load<uint32_t>(block.table + lane % 4 * 4);
  auto* out = reinterpret_cast<uint8_t*>(&plain);
  constexpr size_t kQuarterBytes = sizeof block.indices;
  for (size_t i = 0; i < kQuarterBytes; i += sizeof(Bytes)) {
    const Words indices = load<Words>(block.indices + i);
    TOKOMETER_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Words highs = Words(lookup(Bytes(table), Bytes(indices >> half * 4 & 0x0f0f0f0f)));
      const Words lows = load<Words>(block.lows[half] + i);
      store(out + 2 * half * kQuarterBytes + i, (highs << 8 & 0xff00ff00) | (lows & 0x00ff00ff));
      store(out + (2 * half + 1) * kQuarterBytes + i, (highs & 0xff00ff00) | (lows >> 8 & 0x00ff00ff));
    }
  }
  for (int i = 0; i < block.exceptions; ++i) out[2 * block.exception_at[i] + 1] = block.exception_high[i];
}

// Stands in for an array of plain blocks, and expands each as it is asked for.
struct Expanding {
  const CompactBlock* blocks;
  BF16::Block* current;

  const BF16::Block& operator[](int group) const {
    expand(blocks[group], *current);
    return *current;
  }
};

inline void unpack_compact_row(const Matrix& matrix, int output, float scale, float* out) {
  alignas(64) BF16::Block current;
  unpack_from<BF16>(Expanding{panel_blocks<CompactBlock>(matrix, output / kPanel), &current}, matrix, output,
                    scale, out);
}

inline void multiply_compact_panel(const Linear& op, int panel, const RowTile* tiles, int count,
                                   uint8_t* scratch) {
  const CompactBlock* blocks = panel_blocks<CompactBlock>(op.matrix, panel);
  const int groups = group_count(op.matrix);
  auto* plain = reinterpret_cast<BF16::Block*>(scratch);
  const int step = (sizeof(CompactBlock) / 64 + count - 1) / count;
  if (pass_count(tiles, count) == 1) {
    const Prefetcher ahead{reinterpret_cast<uintptr_t>(blocks + 1) + kPrefetchBytes, step};
    return multiply_tiles<BF16>(op, panel, Expanding{blocks, plain}, tiles, count, ahead);
  }
  for (int group = 0; group < groups; ++group) expand(blocks[group], plain[group]);
  multiply_tiles<BF16>(op, panel, plain, tiles, count, {reinterpret_cast<uintptr_t>(blocks + groups), step});
}

constexpr FormatKernels kCompactKernels = {
    .block_inputs = kGroup,
    .block_bytes = sizeof(CompactBlock),
    .staged_bytes = sizeof(BF16::Staged),
    .pack_panel = nullptr,  // the driver packs plain panels and compacts them itself
    .pack_blocks = nullptr,
    .unpack_row = unpack_compact_row,
    .stage_row = stage_row<BF16>,
    .multiply_panel = multiply_compact_panel,
};

}  // namespace tokometer::TOKOMETER_ISA
