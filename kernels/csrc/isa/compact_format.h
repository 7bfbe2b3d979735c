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

inline void multiply_compact_slice(const SliceProduct& product) {
  const Slice<CompactBlock> slice(product);
  alignas(64) BF16::Block plain[kSlice / kGroup];
  const int step = (sizeof(CompactBlock) / kCacheLine + product.tile_count - 1) / product.tile_count;
  if (pass_count(product) == 1) {
    const Prefetcher ahead(slice.blocks + 1, kPrefetchBytes, step);
    return multiply_floats<BF16>(product, Expanding{slice.blocks, plain}, slice.count, ahead);
  }
  for (int group = 0; group < slice.count; ++group) expand(slice.blocks[group], plain[group]);
  const Prefetcher next_slice(slice.blocks, slice.bytes(), step);
  multiply_floats<BF16>(product, +plain, slice.count, next_slice);
}

constexpr FormatKernels kCompactKernels = {
    .block_inputs = kGroup,
    .block_bytes = sizeof(CompactBlock),
    .staged_bytes = sizeof(BF16::Staged),
    .pack_panel = nullptr,  // the driver packs plain panels and compacts them itself
    .pack_blocks = nullptr,
    .unpack_row = unpack_compact_row,
    .stage_row = stage_row<BF16>,
    .multiply_slice = multiply_compact_slice,
};

}  // namespace tokometer::TOKOMETER_ISA
