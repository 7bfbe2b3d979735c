// What the drivers, which are compiled once, ask of the code compiled for each instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tokometer {

// A packed matrix is a list of panels of kPanel outputs, and a panel is a list of blocks of kGroup
// inputs, so that a product reads it front to back. Both sides are padded with zeros.
constexpr int kPanel = 32;
constexpr int kGroup = 64;

// clang-format off
enum class Format {
  f32, f16, bf16, compact_bf16, int8, int4,
  // GGML's types. Their blocks have GGML's number of inputs, and a row is whole blocks.
  q8_0, q4_0, q4_1, q5_0, q5_1, q2_k, q3_k, q4_k, q5_k, q6_k, iq4_nl, iq4_xs, mxfp4,
};
constexpr const char* kFormatNames[] = {
  "f32", "f16", "bf16", "compact_bf16", "int8", "int4",
  "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs", "mxfp4",
};
// clang-format on
constexpr int kFormatCount = sizeof kFormatNames / sizeof *kFormatNames;

// A gated matrix alternates kPanel / 2 gate outputs with as many of the outputs that they gate.
enum class Gate { none, silu, gelu_tanh };

struct Matrix {
  uint8_t* data;
  Format format;
  int outputs;
  int inputs;
};

// out (+)= scale * gate(rms_norm(x[row_index]) * matrix^T + bias)
struct Linear {
  const float* x;
  const int32_t* row_index;  // may be null, as may norm and bias
  int rows;
  const float* norm;
  float eps;
  Matrix matrix;
  const float* bias;
  Gate gate;
  float scale;
  bool add;
  float* out;
  int out_width;
  int out_stride;          // more than out_width for one part of a matrix
  bool gates_out = false;  // the matrix is all gates, and `out` holds what they gate
};

// Rows that stay in registers together, with their activations in the form the format multiplies.
struct RowTile {
  int first;
  int rows;
  uint8_t* staged;
};

struct FormatKernels {
  int block_inputs;
  int block_bytes;
  int staged_bytes;  // for one row and one group of inputs
  // A format is packed either from floats or from rows of GGML's blocks. The other is null.
  void (*pack_panel)(const Matrix&, int panel, const float* weights, int outputs);
  void (*pack_blocks)(const Matrix&, int panel, const uint8_t* rows, int outputs);
  void (*unpack_row)(const Matrix&, int output, float scale, float* out);
  void (*stage_row)(const Linear&, const RowTile&, int row);
  // `scratch` is the thread's own, and holds a panel in plain bf16.
  void (*multiply_panel)(const Linear&, int panel, const RowTile* tiles, int count, uint8_t* scratch);
};

// For each page and KV head the cache holds keys as [width][kPage], so that a vector spans tokens,
// and then values as [kPage][width], all in f16. The width is the head's, rounded up to kPage.
constexpr int kPage = 16;
constexpr int kMaxHeadWidth = 256;

struct Attention {
  float* qkv;  // [tokens][heads + 2 * kv_heads][head_dim], and as many heads again if gated
  bool gated;  // each output is scaled by the sigmoid of one of those
  int heads;
  int kv_heads;
  int head_dim;
  int width;
  const float* rope;  // [positions][rotary_dim]: cosines, then sines
  int rotary_dim;
  const float* query_norm;  // may be null, as may key_norm
  const float* key_norm;
  float eps;
  float scale;
  int window;  // how many keys a query sees, itself included
  uint16_t* cache;
  float* out;  // [tokens][heads][head_dim]
};

// Consecutive tokens of one sequence, for one KV head.
struct TokenRun {
  const int32_t* pages;
  int kv_head;
  int row;  // of the first token, in qkv and out
  int position;
  int tokens;
};

// The softmax of one query head over some keys, not yet divided by its total.
struct Partial {
  alignas(64) float values[kMaxHeadWidth];
  float peak;
  float total;
};

// Some of a run's queries, numbered token-major over its group of heads, against a span of pages.
struct AttentionTask {
  TokenRun run;
  int first_query;
  int queries;
  int first_page;
  int end_page;
  int parts;    // how many consecutive tasks share these queries
  int partial;  // where this one leaves its results, if there are several
};

// A slot holds one sequence's recurrent state in one layer: the convolution's last inputs, as
// [taps - 1][channels], and then each value head's matrix.
constexpr int kMaxTaps = 8;
constexpr int kConvChannels = 256;  // convolved as one item

struct Delta {
  // [rows][width]: queries, keys and values, which are the channels; then the output's gates; then a
  // beta and a step for each value head.
  const float* projected;
  int width;
  int channels;
  int key_heads;
  int value_heads;
  bool tiled;  // value heads take the key heads in turn; otherwise neighbours share one
  int key_dim;
  int value_dim;
  int taps;
  const float* conv;  // [taps][channels]
  const float* decay;
  const float* step_bias;
  const float* norm;
  float eps;
  float* states;
  size_t slot_floats;
  size_t history_floats;
  size_t head_floats;
  const int32_t* save_slots;  // where to leave the state after each row, or -1
  float* mixed;               // [rows][channels], the convolution's output
  float* out;                 // [rows][value_heads][value_dim]
};

struct StateRun {
  int row;
  int tokens;
  int load_slot;  // -1 at a sequence's start
};

struct Sampling {
  float temperature;  // 0 picks the largest logit
  int top_k;          // 0 keeps all
  float top_p;
  float min_p;
  double draw;  // uniform in [0, 1)
};

struct Kernels {
  const char* name;
  int tile_rows;
  FormatKernels formats[kFormatCount];
  void (*rotate_and_cache)(const Attention&, const TokenRun&);
  void (*attend)(const Attention&, const AttentionTask&, Partial* partials);
  void (*merge)(const Attention&, const AttentionTask& first, Partial* partials);
  void (*convolve)(const Delta&, const StateRun&, int first_channel);
  void (*delta_rule)(const Delta&, const StateRun&, int head);
  void (*add_scaled)(const float* x, int width, float scale, float* out);
  void (*add_normed)(const float* x, int width, const float* norm, float eps, float* out);
  // Returns -1 if the logits hold NaN, +infinity or nothing finite.
  int (*sample)(const float* logits, int count, const Sampling&, float* scratch);
  uint32_t (*read_memory)(const uint8_t* from, size_t bytes);
};

}  // namespace tokometer
