// The kernels of GGML's block types.
#pragma once

#include "ggml_types.h"

namespace tokometer::TOKOMETER_ISA::ggml {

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
  for (int first = 0; first < matrix.inputs; first += T::kWeights) {
    decode_column(blocks[first / T::kWeights], output % kPanel, out + first);
  }
  for (int i = 0; i < matrix.inputs; ++i) out[i] *= scale;
}

template <class T>
constexpr FormatKernels kKernelsOf = {
    .block_inputs = T::kWeights,
    .block_bytes = sizeof(T),
    .staged_bytes = T::kStagedBytes,
    .pack_panel = nullptr,
    .pack_blocks = pack_blocks<T>,
    .unpack_row = decode_row<T>,
    .stage_row = stage_integer_row<typename T::Staging>,
    .multiply_slice = multiply_integer_slice<T>,
};

}  // namespace tokometer::TOKOMETER_ISA::ggml
