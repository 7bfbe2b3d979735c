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
enum class Gate { none, silu, gelu_tanh, clamped };

// Of Gate::clamped, which is gate * sigmoid(alpha * gate) * (up + 1). The gate is first cut off above
// `limit`, and up on both sides.
struct GateClamp {
  float limit;
  float alpha;
};

// What a matrix with no gate may apply to each output.
enum class Activation { none, gelu, gelu_tanh };

struct Matrix {
  uint8_t* data;
  Format format;
  int outputs;
  int inputs;
};

// out (+)= scale * f(rms_norm(x[row_index]) * matrix^T + bias), where f is the gate or the activation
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
  Activation activation = Activation::none;
  GateClamp clamp = {};
};

// Rows that stay in registers together, with their activations in the form the format multiplies.
struct RowTile {
  int first;
  int rows;
  uint8_t* staged;
};

// A row's products with a slice of inputs are summed on their own, and the slices' sums are then added in
// order. So the result is the same whether one thread takes all of a panel's slices or several share them.
constexpr int kSlice = 512;

using PanelRow = float[kPanel];

// The part of a product that stays in the nearest cache while some consecutive tiles pass over it.
struct SliceProduct {
  const Matrix& matrix;
  int panel;
  int slice;
  const RowTile* tiles;
  int tile_count;
  PanelRow* totals;  // added to, one for each row of the tiles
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
  void (*multiply_slice)(const SliceProduct&);
};

// For each page and KV head, the cache holds integers and the float step that each key or value is counted
// in:
//   keys     [width / 2][kPage][2]   so that a vector spans tokens, with two dimensions in each lane
//   values   [kPage / 2][width][2]   so that a vector spans dimensions, with two tokens in each lane
//   steps    [2][kPage]              the keys', then the values'
// The width is the head's, rounded up to kPage.
constexpr int kPage = 16;
constexpr int kMaxHeadWidth = 512;
// Each block of keys has a softmax of its own, and the blocks are merged in order. So the result is the same
// however a sequence's tokens come in steps, and whether or not threads share its context.
constexpr int kBlockPages = 16;
constexpr int kBlockKeys = kBlockPages * kPage;
constexpr int kMostTaskQueries = 48;  // they take turns with each block while it is in cache

enum class CacheFormat { int16, int8 };

constexpr size_t page_bytes(CacheFormat format, int width) {
  return 2 * kPage * (width * (format == CacheFormat::int8 ? 1 : 2) + sizeof(float));
}

struct Attention {
  float* qkv;  // [tokens][heads + kv_parts * kv_heads][head_dim], and as many heads again if gated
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
  int window;  // how many keys a query sees up to its own, which is included
  CacheFormat cache_format;
  uint8_t* cache;
  float* out;  // [tokens][heads][head_dim]
  // Each of these may be null.
  const int32_t* horizons = nullptr;   // [tokens]: the last position that each sees, if not its own
  const int32_t* positions = nullptr;  // [tokens][axes]: what to rotate by, if not the place in the sequence
  const int32_t* rope_axes = nullptr;  // [rotary_dim / 2]: each frequency's axis, if not the first
  int axes = 0;
  bool rope_spread = false;  // a pair of dimensions lies head_dim / 2 apart, not rotary_dim / 2
  // 2 if qkv has keys and values. 1 if its keys are also the values. 0 if the cache has both already.
  int kv_parts = 2;
  // Each of these may be null too.
  const float* value_norm = nullptr;
  const float* query_scales = nullptr;  // [positions]: a factor on `scale`
  const float* sinks = nullptr;         // [heads]: a score that joins each softmax, and has no value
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
  float peak;  // the largest score, as a power of two
  float total;
  alignas(64) float values[kMaxHeadWidth];
};

// Those that tasks leave for a merge lie one after another, each cut off after the head's width.
// Static, so that no instruction set's copy is linked in for another's.
static inline size_t partial_bytes(const Attention& op) {
  return offsetof(Partial, values) + op.width * sizeof(float);
}

// Some of a run's queries, numbered token-major over its group of heads, against some blocks of keys.
struct AttentionTask {
  TokenRun run;
  int first_query;
  int queries;
  int first_block;
  int end_block;
  int parts;    // how many consecutive tasks share these queries
  int partial;  // where this one leaves its results, if there are several
};

// A slot holds one sequence's recurrent state in one layer: the convolution's last inputs, as
// [taps - 1][channels], and then each value head's matrix.
constexpr int kMaxTaps = 8;
constexpr int kMaxDeltaWidth = 256;  // of a head
constexpr int kStrip = 16;           // columns of a head's matrix that lie together
constexpr int kConvChannels = 256;   // convolved as one item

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

struct LayerNorm {
  const float* weight;
  const float* bias;
  int width;
  float eps;
};

// What becomes of each number y of a row, given the same place x of another row, or a constant c.
enum class Pointwise {
  clear,     // 0
  rescale,   // y * c
  multiply,  // y * x
  soft_cap,  // c * tanh(y / c)
};

struct Sampling {
  float temperature;  // 0 picks the largest logit
  int top_k;          // 0 keeps all
  float top_p;
  float min_p;
  double draw;  // uniform in [0, 1)
};

constexpr int kMostTileRows = 12;

struct Kernels {
  const char* name;
  int tile_rows;
  FormatKernels formats[kFormatCount];
  // Applies the bias, the gate or activation, and the scale to a panel's totals, and writes them to `out`.
  void (*finish_panel)(Linear, int panel, int first_row, int rows, const PanelRow* totals);
  void (*rotate_and_cache)(const Attention&, const TokenRun&);
  void (*attend)(const Attention&, const AttentionTask&, uint8_t* partials);
  void (*merge)(const Attention&, const AttentionTask& first, const uint8_t* partials);
  void (*convolve)(const Delta&, const StateRun&, int first_channel);
  // Leaves what the queries read from these columns of a head in `out`, for finish_delta.
  void (*delta_rule)(const Delta&, const StateRun&, int head, int first_column, int end_column);
  void (*finish_delta)(const Delta&, int row);
  void (*add_scaled)(const float* x, int width, float scale, float* out);
  void (*add_normed)(const float* x, int width, const float* norm, float eps, float* out);
  void (*layer_norm)(const LayerNorm&, const float* x, float* out);  // of one row, which may be in place
  void (*pointwise)(Pointwise, const float* x, float constant, int count, float* out);
  // Returns -1 if the logits hold NaN, +infinity or nothing finite.
  int (*sample)(const float* logits, int count, const Sampling&, float* scratch);
  uint32_t (*read_memory)(const uint8_t* from, size_t bytes);
};

}  // namespace tokometer
