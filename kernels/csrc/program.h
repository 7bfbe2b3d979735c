// Operations bound to their tensors. Shapes are checked here, once; a Program then replays its
// operations with no Python in between.
#pragma once

#include <nanobind/ndarray.h>

#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <tuple>

#include "runtime.h"

namespace tokometer {

template <class T, int Dimensions>
using Array = nanobind::ndarray<T, nanobind::ndim<Dimensions>, nanobind::c_contig, nanobind::device::cpu>;
using Rows = Array<float, 2>;
using StridedRows = nanobind::ndarray<float, nanobind::ndim<2>, nanobind::device::cpu>;
using Indices = Array<int32_t, 1>;
using OptionalVector = std::optional<Array<float, 1>>;

inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

inline const float* data_of(const OptionalVector& vector, size_t size, const char* message) {
  require(!vector || vector->size() == size, message);
  return vector ? vector->data() : nullptr;
}

struct PackedMatrix {
  Array<uint8_t, 1> storage;
  Matrix view;
  std::shared_ptr<Spill> spill = std::make_shared<Spill>();

  size_t bytes() const { return storage.size() + spill->blocks.size() * sizeof(PlainBlock); }
};

using PackedParts = std::vector<PackedMatrix>;

inline int panels_for(int outputs, int per_panel = kPanel) { return (outputs + per_panel - 1) / per_panel; }

// The views of a matrix's parts, which must turn `inputs` into `width` results.
inline Parts parts_of(const PackedParts& packed, bool gated, int inputs, int width) {
  Parts parts;
  int outputs = 0;
  for (const PackedMatrix& part : packed) {
    require(part.view.inputs == inputs, "x has the wrong width");
    outputs += parts.emplace_back(part.view).outputs;
  }
  bool fits = !parts.empty() && outputs == width;
  if (gated && parts.size() == 1) fits = outputs == panels_for(width, kPanel / 2) * kPanel;
  if (gated && parts.size() > 1)
    fits = parts.size() == 2 && parts[0].outputs == width && outputs == 2 * width;
  require(fits, "out has the wrong width");
  return parts;
}

inline const float* bias_of(const OptionalVector& bias, const Parts& parts) {
  int panels = 0;
  for (const Matrix& part : parts) panels += panels_for(part.outputs);
  return data_of(bias, panels * kPanel, "the bias is not padded to whole panels");
}

// The matrices of a layer's experts, checked once for all the programs that use them.
struct ExpertSet {
  using Biases = std::vector<OptionalVector>;

  ExpertSet(const std::vector<PackedParts>& gate_ups, const std::vector<PackedMatrix>& downs,
            const Biases& gate_up_biases, const Biases& down_biases)
      : held(gate_ups, downs, gate_up_biases, down_biases) {
    const size_t count = downs.size();
    require(count > 0 && gate_ups.size() == count, "each expert needs two matrices");
    require(gate_up_biases.size() == count && down_biases.size() == count,
            "each matrix needs a bias or None");
    for (size_t i = 0; i < count; ++i) {
      const Matrix& second = down.emplace_back(downs[i].view);
      require(second.outputs == down[0].outputs, "the experts differ in width");
      gate_up.push_back(parts_of(gate_ups[i], true, second.outputs, second.inputs));
      gate_up_bias.push_back(bias_of(gate_up_biases[i], gate_up[i]));
      down_bias.push_back(bias_of(down_biases[i], {second}));
    }
  }

  std::tuple<std::vector<PackedParts>, std::vector<PackedMatrix>, Biases, Biases> held;
  std::vector<Parts> gate_up;
  std::vector<Matrix> down;
  std::vector<const float*> gate_up_bias, down_bias;
};

// Each operation captures its arrays, which keeps their memory alive.
struct Program {
  std::vector<std::function<void(Runtime&)>> operations;

  void embed(const PackedMatrix& table, Indices tokens, float scale, Rows out) {
    require(out.shape(0) == tokens.size() && int(out.shape(1)) == table.view.inputs,
            "out has the wrong shape");
    operations.push_back([=](Runtime& runtime) {
      runtime.embed(table.view, tokens.data(), tokens.size(), scale, out.data());
    });
  }

  void linear(Rows x, std::optional<Indices> rows, OptionalVector norm, float eps, const PackedParts& matrix,
              OptionalVector bias, Gate gate, float scale, bool add, Rows out, Activation activation) {
    const int width = out.shape(1);
    const Parts parts = parts_of(matrix, gate != Gate::none, x.shape(1), width);
    require(out.shape(0) == (rows ? rows->size() : x.shape(0)), "out has the wrong number of rows");
    require(!add || gate == Gate::none || parts.size() == 1,
            "a gated matrix of two formats cannot add to out");
    require(gate == Gate::none || activation == Activation::none, "a gated matrix takes no other activation");
    const Linear whole{
        .x = x.data(),
        .row_index = rows ? rows->data() : nullptr,
        .rows = int(out.shape(0)),
        .norm = data_of(norm, x.shape(1), "the norm has the wrong size"),
        .eps = eps,
        .matrix = {},
        .bias = bias_of(bias, parts),
        .gate = gate,
        .scale = scale,
        .add = add,
        .out = out.data(),
        .out_width = width,
        .out_stride = width,
        .activation = activation,
    };
    std::vector<Linear> ops;
    split_linear(whole, parts, ops);
    operations.push_back([ops, x, held = std::tuple(rows, norm, matrix, bias, out)](Runtime& runtime) {
      runtime.linear(ops, x.shape(0));
    });
  }

  void add_normed(Rows x, Array<float, 1> norm, float eps, Rows out) {
    require(x.shape(0) == out.shape(0) && x.shape(1) == norm.size() && out.shape(1) == norm.size(),
            "x, the norm and out disagree");
    operations.push_back([=](Runtime& runtime) {
      runtime.add_normed(x.data(), x.shape(0), x.shape(1), norm.data(), eps, out.data());
    });
  }

  void layer_norm(Rows x, Array<float, 1> weight, Array<float, 1> bias, float eps, Rows out) {
    const size_t width = weight.size();
    require(
        x.shape(0) == out.shape(0) && x.shape(1) == width && out.shape(1) == width && bias.size() == width,
        "x, the norm and out disagree");
    operations.push_back([=](Runtime& runtime) {
      runtime.layer_norm({weight.data(), bias.data(), int(width), eps}, x.data(), x.shape(0), out.data());
    });
  }

  void pointwise(Pointwise kind, std::optional<StridedRows> x, float constant, Rows out) {
    require(x.has_value() == (kind == Pointwise::multiply), "only a product takes x");
    require(!x || (x->shape(0) == out.shape(0) && x->shape(1) == out.shape(1)), "x and out disagree");
    require(!x || x->shape(1) <= 1 || x->stride(1) == 1, "the columns of x must be neighbours");
    require(kind != Pointwise::soft_cap || constant > 0, "the cap must be positive");
    operations.push_back([=](Runtime& runtime) {
      runtime.pointwise(kind, x ? x->data() : nullptr, x ? x->stride(0) : 0, constant, out.shape(0),
                        out.shape(1), out.data());
    });
  }

  void experts(Rows x, OptionalVector norm, float eps, Rows logits, std::shared_ptr<ExpertSet> set,
               int active, bool renormalise, bool shared, Gate gate, float scale, Rows out,
               Indices read_count, OptionalVector scales, std::optional<std::tuple<float, float>> clamp) {
    const int count = set->down.size(), width = set->down[0].outputs;
    require(int(x.shape(1)) == width && int(out.shape(1)) == width && int(logits.shape(1)) == count,
            "x, the logits or out has the wrong width");
    require(x.shape(0) > 0 && logits.shape(0) == x.shape(0) && out.shape(0) == x.shape(0),
            "x, the logits and out disagree");
    require(active > 0 && active <= count - shared && gate != Gate::none && read_count.size() == 1,
            "the routing is malformed");
    const auto [limit, alpha] = clamp.value_or(std::tuple(0.f, 0.f));
    const Experts op{
        .x = x.data(),
        .rows = int(x.shape(0)),
        .norm = data_of(norm, width, "the norm has the wrong size"),
        .eps = eps,
        .logits = logits.data(),
        .count = count,
        .active = active,
        .renormalise = renormalise,
        .shared = shared,
        .gate_up = set->gate_up.data(),
        .down = set->down.data(),
        .gate = clamp ? Gate::clamped : gate,
        .scale = scale,
        .out = out.data(),
        .read_count = read_count.data(),
        .clamp = {limit, alpha},
        .scales = data_of(scales, count - shared, "each routed expert needs a scale"),
        .gate_up_biases = set->gate_up_bias.data(),
        .down_biases = set->down_bias.data(),
    };
    operations.push_back([op, held = std::tuple(x, norm, logits, set, out, read_count, scales)](
                             Runtime& runtime) { runtime.experts(op); });
  }

  void delta(Rows projected, int key_heads, int key_dim, bool tiled, Rows conv, Array<float, 1> decay,
             Array<float, 1> step_bias, Array<float, 1> norm, float eps, Rows states, Indices starts,
             Indices load_slots, Indices save_slots, Rows out) {
    const int heads = decay.size(), value_dim = norm.size(), taps = conv.shape(0), rows = projected.shape(0);
    const int channels = 2 * key_heads * key_dim + heads * value_dim;
    require(key_heads > 0 && heads % key_heads == 0 && int(step_bias.size()) == heads,
            "value heads must be a multiple of key heads");
    require(key_dim > 0 && key_dim <= kMaxDeltaWidth && value_dim <= kMaxDeltaWidth,
            "heads wider than 256 are not supported");
    require(taps > 0 && taps <= kMaxTaps && int(conv.shape(1)) == channels,
            "the convolution has the wrong shape");
    require(int(projected.shape(1)) == channels + heads * (value_dim + 2), "projected has the wrong width");
    require(int(out.shape(0)) == rows && int(out.shape(1)) == heads * value_dim, "out has the wrong shape");
    require(starts.size() == load_slots.size() + 1 && int(save_slots.size()) == rows,
            "starts and the slots disagree");
    const Delta op{
        .projected = projected.data(),
        .width = int(projected.shape(1)),
        .channels = channels,
        .key_heads = key_heads,
        .value_heads = heads,
        .tiled = tiled,
        .key_dim = key_dim,
        .value_dim = value_dim,
        .taps = taps,
        .conv = conv.data(),
        .decay = decay.data(),
        .step_bias = step_bias.data(),
        .norm = norm.data(),
        .eps = eps,
        .states = states.data(),
        .slot_floats = states.shape(1),
        .history_floats = size_t(taps - 1) * channels,
        .head_floats = size_t(key_dim) * ((value_dim + kStrip - 1) / kStrip * kStrip),
        .save_slots = save_slots.data(),
        .mixed = nullptr,
        .out = out.data(),
    };
    require(op.slot_floats == op.history_floats + heads * op.head_floats, "the states have the wrong shape");
    operations.push_back(
        [=, held = std::tuple(projected, conv, decay, step_bias, norm, save_slots, out)](Runtime& runtime) {
          runtime.delta(op, load_slots.size(), starts.data(), load_slots.data(), rows, states.shape(0));
        });
  }

  void attention(Rows qkv, bool gated, int heads, Rows rope, OptionalVector query_norm,
                 OptionalVector key_norm, float eps, float scale, int window, CacheFormat cache_format,
                 Array<float, 3> cache, Indices starts, Indices lengths, Array<int32_t, 2> page_table,
                 Rows out, std::optional<Indices> horizons, std::optional<Array<int32_t, 2>> positions,
                 std::optional<Indices> rope_axes, bool rope_spread, int kv_parts, OptionalVector value_norm,
                 OptionalVector query_scales, OptionalVector sinks) {
    require(heads > 0 && window > 0 && scale >= 0, "heads, window or scale is out of range");
    const int kv_heads = cache.shape(1), head_dim = out.shape(1) / heads;
    const int width = (head_dim + kPage - 1) / kPage * kPage;
    require(kv_heads > 0 && heads % kv_heads == 0, "heads must be a multiple of KV heads");
    require(width <= kMaxHeadWidth, "heads wider than 512 are not supported");
    require(cache.shape(2) * sizeof(float) == page_bytes(cache_format, width),
            "the cache has the wrong shape");
    require(kv_parts >= 0 && kv_parts <= 2, "qkv has at most keys and values beside its queries");
    require(int(qkv.shape(1)) == ((1 + gated) * heads + kv_parts * kv_heads) * head_dim,
            "qkv has the wrong width");
    require(out.shape(0) == qkv.shape(0) && out.shape(1) % heads == 0, "out has the wrong shape");
    require(int(rope.shape(1)) <= head_dim && rope.shape(1) % 2 == 0, "rope has the wrong width");
    require(starts.size() == lengths.size() + 1 && page_table.shape(0) == lengths.size(),
            "starts, lengths and the page table disagree");
    require(!horizons || horizons->size() == qkv.shape(0), "each row needs a horizon");
    require(!positions || (positions->shape(0) == qkv.shape(0) && positions->shape(1) > 0),
            "each row needs its positions");
    require(!rope_axes || 2 * rope_axes->size() == rope.shape(1), "each rotary frequency needs an axis");
    const Attention op{
        .qkv = qkv.data(),
        .gated = gated,
        .heads = heads,
        .kv_heads = kv_heads,
        .head_dim = head_dim,
        .width = width,
        .rope = rope.data(),
        .rotary_dim = int(rope.shape(1)),
        .query_norm = data_of(query_norm, head_dim, "the query norm has the wrong size"),
        .key_norm = data_of(key_norm, head_dim, "the key norm has the wrong size"),
        .eps = eps,
        .scale = scale,
        .window = window,
        .cache_format = cache_format,
        .cache = reinterpret_cast<uint8_t*>(cache.data()),
        .out = out.data(),
        .horizons = horizons ? horizons->data() : nullptr,
        .positions = positions ? positions->data() : nullptr,
        .rope_axes = rope_axes ? rope_axes->data() : nullptr,
        .axes = positions ? int(positions->shape(1)) : 0,
        .rope_spread = rope_spread,
        .kv_parts = kv_parts,
        .value_norm = data_of(value_norm, head_dim, "the value norm has the wrong size"),
        .query_scales = data_of(query_scales, rope.shape(0), "each position needs a query scale"),
        .sinks = data_of(sinks, heads, "each head needs a sink"),
    };
    const Sequences sequences{int(lengths.size()), starts.data(), lengths.data(), page_table.data(),
                              int(page_table.shape(1))};
    const Bounds bounds{int(qkv.shape(0)), int(cache.shape(0)), int(rope.shape(0))};
    operations.push_back(
        [=, held = std::tuple(qkv, rope, query_norm, key_norm, cache, starts, lengths, page_table, out,
                              horizons, positions, rope_axes, value_norm, query_scales,
                              sinks)](Runtime& runtime) { runtime.attention(op, sequences, bounds); });
  }
};

}  // namespace tokometer
