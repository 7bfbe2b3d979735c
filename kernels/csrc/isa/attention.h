// Causal grouped-query attention over pages, with an online softmax.
//
// A tile of queries, all of one KV head, walks its pages once. In prefill the tile spans tokens; in
// decode it is one token's group of heads, and the driver splits the walk along the context.
#pragma once

#include "linear.h"

namespace tokometer::TOKOMETER_ISA {

constexpr int kBlockPages = 8;  // scored together, between two updates of the running softmax
constexpr int kBlockKeys = kBlockPages * kPage;
constexpr float kLargestF16 = 65504;

inline uint16_t* page_keys(const Attention& op, const TokenRun& run, int page) {
  return op.cache + (size_t(run.pages[page]) * op.kv_heads + run.kv_head) * 2 * kPage * op.width;
}

inline float* head_at(const Attention& op, int row, int head) {
  return op.qkv + (size_t(row) * ((1 + op.gated) * op.heads + 2 * op.kv_heads) + head) * op.head_dim;
}

inline void rotate_head(const Attention& op, float* head, const float* norm, int position) {
  if (norm) {
    const float normaliser = inverse_rms(head, op.head_dim, op.eps);
    for (int i = 0; i < op.head_dim; ++i) head[i] *= normaliser * norm[i];
  }
  const int half = op.rotary_dim / 2;
  const float* angles = op.rope + size_t(position) * op.rotary_dim;
  for (int i = 0; i < half; i += kLanes) {
    const int left = half - i;
    const Floats cos = load_first(angles + i, left), sin = load_first(angles + half + i, left);
    const Floats a = load_first(head + i, left), b = load_first(head + half + i, left);
    store_first(head + i, a * cos - b * sin, left);
    store_first(head + half + i, b * cos + a * sin, left);
  }
}

inline void narrow_head(const Attention& op, const float* head, uint16_t* out) {
  for (int i = 0; i < op.width; i += kLanes) {
    store_f16(out + i, clamp(load_first(head + i, op.head_dim - i), kLargestF16));
  }
}

// Normalises and rotates the run's queries and keys in place, and writes keys and values to pages.
inline void rotate_and_cache(const Attention& op, const TokenRun& run) {
  const int group = op.heads / op.kv_heads;
  for (int token = 0; token < run.tokens; ++token) {
    const int row = run.row + token, position = run.position + token, slot = position % kPage;
    for (int head = run.kv_head * group; head < (run.kv_head + 1) * group; ++head) {
      rotate_head(op, head_at(op, row, head), op.query_norm, position);
    }
    float* key = head_at(op, row, op.heads + run.kv_head);
    rotate_head(op, key, op.key_norm, position);
    uint16_t narrow[kMaxHeadWidth];
    narrow_head(op, key, narrow);
    uint16_t* keys = page_keys(op, run, position / kPage);
    for (int i = 0; i < op.width; ++i) keys[i * kPage + slot] = narrow[i];
    narrow_head(op, key + op.kv_heads * op.head_dim, keys + (kPage + slot) * op.width);
  }
}

// Where a task's query lives.
struct Query {
  int row, head, position;

  Query(const Attention& op, const AttentionTask& task, int index) {
    const int group = op.heads / op.kv_heads, number = task.first_query + index;
    row = task.run.row + number / group;
    head = task.run.kv_head * group + number % group;
    position = task.run.position + number / group;
  }

  void write(const Attention& op, const Partial& result) const {
    float* out = op.out + (size_t(row) * op.heads + head) * op.head_dim;
    const float inverse = 1 / result.total;
    for (int i = 0; i < op.head_dim; i += kLanes) {
      Floats value = load(result.values + i) * inverse;
      if (op.gated)
        value /=
            1 + exp(-load_first(head_at(op, row, op.heads + 2 * op.kv_heads + head) + i, op.head_dim - i));
      store_first(out + i, value, op.head_dim - i);
    }
  }
};

template <int Rows>
class QueryTile {
 public:
  QueryTile(const Attention& op, const AttentionTask& task, Partial* results)
      : op_(op), task_(task), results_(results) {
    for (int row = 0; row < Rows; ++row) {
      const Query query(op, task, row);
      const float* head = head_at(op, query.row, query.head);
      for (int i = 0; i < op.width; i += kLanes) {
        store(queries_[row] + i, load_first(head + i, op.head_dim - i) * op.scale);
        store(results[row].values + i, Floats{});
      }
      positions_[row] = query.position;
      results[row].peak = -__FLT_MAX__;
      results[row].total = 0;
    }
  }

  void walk() {
    for (int first = task_.first_page; first < task_.end_page; first += kBlockPages) {
      const int pages = min(kBlockPages, task_.end_page - first);
      // Past the end the last page stands in, and its scores are masked.
      for (int i = 0; i < 2 * kBlockPages; ++i) {
        keys_[i] = page_keys(op_, task_.run, min(first + i, task_.end_page - 1));
      }
      // Slots past the last query hold leftovers, which may be NaN, so they must not be summed.
      const int keys = min(pages * kPage, positions_[Rows - 1] + 1 - first * kPage);
      for (int key = 0; key < keys; key += kVectors * kLanes) score(key);
      for (int row = 0; row < Rows; ++row) weigh(row, first * kPage, keys);
      int column = 0;
      for (; column + kVectors * kLanes <= op_.width; column += kVectors * kLanes) {
        add_values<kVectors>(column, keys);
      }
      for (; column < op_.width; column += kLanes) add_values<1>(column, keys);
    }
  }

 private:
  static constexpr int kVectors = tile_vectors(Rows, 4);

  void score(int first_key) {
    const int width = op_.width;
    const uint16_t* columns[kVectors];
    for (int v = 0; v < kVectors; ++v) {
      const int key = first_key + v * kLanes;
      columns[v] = keys_[key / kPage] + key % kPage;
    }
    Floats sums[Rows][kVectors] = {};
    for (int i = 0; i < width; ++i) {
      const auto keys = [&](int v) {
        if (v * kLanes % kPage == 0) __builtin_prefetch(columns[v] + (width + i) * kPage, 0, 2);  // values
        return load_f16(columns[v] + i * kPage);
      };
      outer_product(sums, keys, [&](int row) { return queries_[row][i]; }, multiply_add);
    }
    for_tile<Rows, kVectors>(
        [&](int row, int v) { store(scores_[row] + first_key + v * kLanes, sums[row][v]); });
  }

  // Turns a row's scores into weights, and brings what it has summed so far to the new peak.
  void weigh(int row, int first_position, int keys) {
    Partial& result = results_[row];
    float* scores = scores_[row];
    const int newest = positions_[row] - first_position, too_old = newest - op_.window;
    Floats peaks = splat(result.peak);
    for (int key = 0; key < keys; key += kLanes) {
      if (key + kLanes - 1 > newest || key <= too_old) {
        const Ints numbers = lane_numbers() + key;
        const Floats causal = numbers > newest ? splat(-kInfinity) : load(scores + key);
        store(scores + key, numbers > too_old ? causal : splat(-kInfinity));
      }
      peaks = max(peaks, load(scores + key));
    }
    const float peak = max_lanes(peaks);
    Floats totals{};
    for (int key = 0; key < keys; key += kLanes) {
      const Floats weights = exp(load(scores + key) - peak);
      store(scores + key, weights);
      totals += weights;
    }
    rescales_[row] = exp(result.peak - peak);
    result.total = result.total * rescales_[row] + sum_lanes(totals);
    result.peak = peak;
  }

  template <int Vectors>
  void add_values(int column, int keys) {
    const int width = op_.width;
    const auto summed = [&](int row, int v) { return results_[row].values + column + v * kLanes; };
    Floats sums[Rows][Vectors];
    for_tile<Rows, Vectors>([&](int row, int v) { sums[row][v] = load(summed(row, v)) * rescales_[row]; });
    for (int first = 0; first < keys; first += kPage) {
      const uint16_t* values = keys_[first / kPage] + kPage * width + column;
      const uint16_t* next_keys = keys_[first / kPage + kBlockPages] + column;
      for (int key = first; key < min(first + kPage, keys); ++key, values += width, next_keys += width) {
        const auto parts = [&](int v) {
          if (v * kLanes % 32 == 0) __builtin_prefetch(next_keys + v * kLanes, 0, 2);
          return load_f16(values + v * kLanes);
        };
        outer_product(sums, parts, [&](int row) { return scores_[row][key]; }, multiply_add);
      }
    }
    for_tile<Rows, Vectors>([&](int row, int v) { store(summed(row, v), sums[row][v]); });
  }

  const Attention& op_;
  const AttentionTask& task_;
  Partial* results_;
  alignas(64) float queries_[Rows][kMaxHeadWidth];
  alignas(64) float scores_[Rows][kBlockKeys];
  const uint16_t* keys_[2 * kBlockPages];  // this block's pages, then the next block's
  float rescales_[Rows];
  int positions_[Rows];
};

inline void attend(const Attention& op, const AttentionTask& task, Partial* partials) {
  Partial whole[kTileRows];
  Partial* results = task.parts > 1 ? partials + task.partial : whole;
  with_constant<kTileRows>(task.queries, [&]<int Rows>() { QueryTile<Rows>(op, task, results).walk(); });
  if (task.parts > 1) return;
  for (int index = 0; index < task.queries; ++index) Query(op, task, index).write(op, whole[index]);
}

inline void merge(const Attention& op, const AttentionTask& first, Partial* partials) {
  for (int index = 0; index < first.queries; ++index) {
    Partial& merged = partials[first.partial + index];
    for (int part = 1; part < first.parts; ++part) {
      const Partial& other = (&merged)[part * first.queries];
      const float peak = max(merged.peak, other.peak);
      const float ours = exp(merged.peak - peak), theirs = exp(other.peak - peak);
      for (int i = 0; i < op.width; i += kLanes) {
        store(merged.values + i, load(merged.values + i) * ours + load(other.values + i) * theirs);
      }
      merged.total = merged.total * ours + other.total * theirs;
      merged.peak = peak;
    }
    Query(op, first, index).write(op, merged);
  }
}

}  // namespace tokometer::TOKOMETER_ISA
