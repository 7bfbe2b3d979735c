// Grouped-query attention over pages, with both products in 16-bit integers.
//
// A task's queries are all of one KV head: in prefill they span tokens, and in decode they are one token's
// group of heads. Each block of keys is read from memory once, and then the tiles of queries pass over it.
#pragma once

#include "kv_cache.h"
#include "linear.h"

namespace tokometer::TOKOMETER_ISA {

constexpr float kLog2E = 1.44269504f;
constexpr float kNoScore = -1e30f;  // the peak of a query that sees no key yet; finite, to keep NaN out

// Folds the softmax of a later block into that of the earlier ones.
inline void fold(const Partial& block, int width, Partial& merged) {
  if (block.total == 0) return;
  const float peak = max(merged.peak, block.peak);
  Floats differences{};
  differences[0] = merged.peak - peak;
  differences[1] = block.peak - peak;
  const Floats factors = exp2_of_negative(differences);
  for (int i = 0; i < width; i += kLanes) {
    store(merged.values + i,
          fma(load(block.values + i), splat(factors[1]), load(merged.values + i) * factors[0]));
  }
  merged.total = fma(splat(block.total), splat(factors[1]), splat(merged.total * factors[0]))[0];
  merged.peak = peak;
}

inline void clear(Partial& result, int width) {
  __builtin_memset(result.values, 0, width * sizeof(float));
  result.peak = kNoScore;
  result.total = 0;
}

// Where a task's query lives.
struct QueryPlace {
  int row, head, position;

  QueryPlace(const Attention& op, const AttentionTask& task, int index) {
    const int group = op.heads / op.kv_heads, number = task.first_query + index;
    row = task.run.row + number / group;
    head = task.run.kv_head * group + number % group;
    position = task.run.position + number / group;
  }

  float* output(const Attention& op) const { return op.out + (size_t(row) * op.heads + head) * op.head_dim; }

  void write(const Attention& op, Partial& result) const {
    with_level(op, [&]<class Level>() {
      if (Page<Level>::kRotated) hadamard(result.values, op.width);
    });
    float* out = output(op);
    const float* gates = op.gated ? head_at(op, row, op.heads + op.kv_parts * op.kv_heads + head) : nullptr;
    const float sunk = op.sinks ? exp(op.sinks[head] - result.peak / kLog2E) : 0;
    const float inverse = 1 / (result.total + sunk);
    for (int i = 0; i < op.head_dim; i += kLanes) {
      Floats value = load(result.values + i) * inverse;
      if (gates) value /= 1 + exp(-load_first(gates + i, op.head_dim - i));
      store_first(out + i, value, op.head_dim - i);
    }
  }
};

struct Query {
  int16_t levels[kMaxHeadWidth];
  float step;          // with the attention's scale, for scores in powers of two
  int oldest, newest;  // the positions of the first and last keys that it sees
};

// The pages of one block of keys, and their steps side by side.
template <class Level>
struct KeyBlock {
  int first_position;
  Level* pages[2 * kBlockPages];  // then the next block's, which are fetched ahead
  alignas(64) float key_steps[kBlockKeys];
  alignas(64) float value_steps[kBlockKeys];

  KeyBlock(const Attention& op, const TokenRun& run, int block) : first_position(block * kBlockKeys) {
    // Pages behind the window may be another sequence's by now. There and past the end, the nearest page
    // that the run sees stands in, and its scores are masked.
    const int first_page = max(0, run.position + 1 - op.window) / kPage;
    const int last_page = (run.position + run.tokens - 1) / kPage;
    for (int i = 0; i < 2 * kBlockPages; ++i) {
      pages[i] = Page<Level>::keys(op, run, min(max(block * kBlockPages + i, first_page), last_page));
    }
    for (int i = 0; i < kBlockPages; ++i) {
      __builtin_memcpy(key_steps + i * kPage, Page<Level>::key_steps(pages[i], op.width),
                       kPage * sizeof(float));
      __builtin_memcpy(value_steps + i * kPage, Page<Level>::value_steps(pages[i], op.width),
                       kPage * sizeof(float));
      __builtin_prefetch(Page<Level>::key_steps(pages[kBlockPages + i], op.width), 0, 2);
      __builtin_prefetch(Page<Level>::value_steps(pages[kBlockPages + i], op.width), 0, 2);
    }
  }
};

inline Shorts load_as_shorts(const int16_t* from) { return load<Shorts>(from); }

inline Shorts splat_pair(const int16_t* pair) { return Shorts(Words{} + load<uint32_t>(pair)); }

// The softmax of `Rows` queries over one block of keys.
template <class Level, int Rows>
class QueryTile {
 public:
  QueryTile(const Attention& op, const KeyBlock<Level>& block, const Query* queries, Partial* results)
      : width_(op.width), block_(block), queries_(queries), results_(results) {
    constexpr int kScored = max(kPage, kVectors * kLanes);  // together
    begin_ = max(0, oldest(0)) / kScored * kScored;
    end_ = min(kBlockKeys, (newest(Rows - 1) / kPage + 1) * kPage);
    const bool cut_by_window = oldest(Rows - 1) > begin_;
    first_masked_ = cut_by_window ? begin_ : max(begin_, min(end_, (newest(0) + 1) / kPage * kPage));
  }

  void attend() {
    for (int key = begin_; key < end_; key += kVectors * kLanes) score(key);
    // Each stage takes all rows before the next begins, so that their chains of latency overlap.
    for (int row = 0; row < Rows; ++row) find_peak(row);
    for (int row = 0; row < Rows; ++row) weigh(row);
    for (int row = 0; row < Rows; ++row) round_weights(row);
    int column = 0;
    for (; column + kVectors * kLanes <= width_; column += kVectors * kLanes) sum_values<kVectors>(column);
    for (; column < width_; column += kLanes) sum_values<1>(column);
  }

 private:
  static constexpr int kVectors = tile_vectors(Rows, 4);
  static constexpr int kLineLevels = kCacheLine / sizeof(Level);
  static constexpr int kPageVectors = kPage / kLanes;

  int oldest(int row) const { return queries_[row].oldest - block_.first_position; }
  int newest(int row) const { return queries_[row].newest - block_.first_position; }

  // Calls body(key, mask) for every `Stride` keys, where mask(key, x, otherwise) is x in the lanes that the
  // row sees. Slots past those hold leftovers, whose steps may be NaN, so they cannot be multiplied by 0.
  template <int Stride, class Body>
  TOKOMETER_INLINE void for_keys(int row, const Body& body) const {
    for (int key = begin_, end = first_masked_; key < end; key += Stride) {
      body(key, [](int, Floats x, float) { return x; });
    }
    const Ints ages = newest(row) - lane_numbers();
    const uint32_t greatest_age = newest(row) - oldest(row);
    for (int key = first_masked_, end = end_; key < end; key += Stride) {
      body(key, [&](int first, Floats x, float otherwise) {
        return Words(ages - first) <= greatest_age ? x : splat(otherwise);
      });
    }
  }

  void score(int first_key) {
    const int width = width_;
    const Level* columns[kVectors];
    TOKOMETER_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      columns[v] = block_.pages[first_key / kPage + v / kPageVectors] + v % kPageVectors * 2 * kLanes;
    }
    const Query* queries = queries_;
    Ints sums[Rows][kVectors] = {};
    for (int first = 0; first < width; first += 4) {
      TOKOMETER_UNROLL
      for (int i = 0; i < 4; i += 2) {
        const auto keys = [&](int v) {
          const Level* pairs = columns[v] + (first + i) * kPage;
          if (v % kPageVectors == 0 && i * kPage % kLineLevels == 0) {
            __builtin_prefetch(pairs + kPage * width, 0, 2);  // the same page's values
          }
          return load_as_shorts(pairs);
        };
        outer_product(
            sums, keys, [&](int row) { return splat_pair(queries[row].levels + first + i); }, dot_int16);
      }
    }
    for_tile<Rows, kVectors>([&](int row, int v) {
      const int key = first_key + v * kLanes;
      store(scores_[row] + key, to_floats(sums[row][v]) * load(block_.key_steps + key));
    });
  }

  void find_peak(int row) {
    Floats peaks[kPageVectors];
    for (Floats& peak : peaks) peak = splat(kNoScore);
    for_keys<kPage>(row, [&](int first, const auto& mask) {
      TOKOMETER_UNROLL
      for (int v = 0; v < kPageVectors; ++v) {
        const int key = first + v * kLanes;
        peaks[v] = max(mask(key, load(scores_[row] + key), kNoScore), peaks[v]);
      }
    });
    for (int v = 1; v < kPageVectors; ++v) peaks[0] = max(peaks[0], peaks[v]);
    peaks_[row] = max_lanes(peaks[0]);
  }

  // Turns a row's scores into weights, each times the step of its value.
  void weigh(int row) {
    const float step = queries_[row].step, peak = peaks_[row];
    float* scores = scores_[row];
    Floats totals{}, stepped_totals{}, largest{};
    const float* steps = block_.value_steps;
    for_keys<kLanes>(row, [&](int key, const auto& mask) {
      const Floats weights = mask(key, exp2_of_negative((load(scores + key) - peak) * step), 0);
      const Floats value_steps = mask(key, load(steps + key), 0);
      totals += weights;
      stepped_totals = fma(weights, value_steps, stepped_totals);
      largest = max(weights * value_steps, largest);
      store(scores + key, weights * value_steps);
    });
    results_[row].peak = peak * step;
    results_[row].total = sum_lanes(totals);
    // Each rounded weight fits 16 bits, and their products with any values add up within 32. NaN is kept.
    constexpr float kLargestTotal = 2 * kLargestInt16 - kBlockKeys;
    weight_steps_[row] =
        max(max_lanes(largest) * (1.f / kLargestInt16), sum_lanes(stepped_totals) * (1 / kLargestTotal));
  }

  void round_weights(int row) {
    const float inverse = inverse_step(weight_steps_[row]);
    for (int key = begin_, end = end_; key < end; key += kLanes) {
      store_narrow(weights_[row] + key, round_to_ints(load(scores_[row] + key) * inverse));
    }
  }

  template <int Vectors>
  void sum_values(int column) {
    const int width = width_;
    Ints sums[Rows][Vectors] = {};
    for (int page = begin_ / kPage, end = end_ / kPage; page < end; ++page) {
      const Level* values = Page<Level>::values(block_.pages[page], width) + 2 * column;
      const Level* next_keys = block_.pages[page + kBlockPages] + 2 * column;
      TOKOMETER_UNROLL
      for (int key = 0; key < kPage; key += 2, values += 2 * width, next_keys += 2 * width) {
        const auto pairs = [&](int v) {
          if (2 * v * kLanes % kLineLevels == 0) __builtin_prefetch(next_keys + 2 * v * kLanes, 0, 2);
          return load_as_shorts(values + 2 * v * kLanes);
        };
        outer_product(
            sums, pairs, [&](int row) { return splat_pair(weights_[row] + page * kPage + key); }, dot_int16);
      }
    }
    for_tile<Rows, Vectors>([&](int row, int v) {
      store(results_[row].values + column + v * kLanes, to_floats(sums[row][v]) * weight_steps_[row]);
    });
  }

  const int width_;
  const KeyBlock<Level>& block_;
  const Query* queries_;
  Partial* results_;
  int begin_, end_;   // of the keys that any of the queries sees, in whole pages
  int first_masked_;  // all of the queries see the pages before it
  alignas(64) float scores_[Rows][kBlockKeys];
  alignas(64) int16_t weights_[Rows][kBlockKeys];
  float peaks_[Rows];
  float weight_steps_[Rows];
};

// Folds the block into each query's result.
template <class Level>
void attend_block(const Attention& op, const KeyBlock<Level>& block, const Query* queries, int count,
                  Partial* merged) {
  const int tiles = (count + kTileRows - 1) / kTileRows;
  for (int tile = 0; tile < tiles; ++tile) {
    const int first = count * tile / tiles, rows = count * (tile + 1) / tiles - first;
    if (queries[first + rows - 1].newest < block.first_position) continue;
    Partial results[kTileRows];
    with_constant<kTileRows>(
        rows, [&]<int Rows>() { QueryTile<Level, Rows>(op, block, queries + first, results).attend(); });
    for (int row = 0; row < rows; ++row) fold(results[row], op.width, merged[first + row]);
  }
}

template <class Level>
void attend_task(const Attention& op, const AttentionTask& task, uint8_t* partials) {
  Query queries[kMostTaskQueries];
  Partial results[kMostTaskQueries];
  const bool is_part = task.parts > 1;
  for (int index = 0; index < task.queries; ++index) {
    const QueryPlace place(op, task, index);
    prefetch_head(op, head_at(op, place.row, place.head));
  }
  for (int index = 0; index < task.queries; ++index) {
    const QueryPlace place(op, task, index);
    const float step =
        round_head(op, head_at(op, place.row, place.head), Page<Level>::kRotated, queries[index].levels);
    queries[index].step = step * op.scale * kLog2E;
    if (op.query_scales) queries[index].step *= op.query_scales[place.position];
    queries[index].oldest = max(0, place.position + 1 - op.window);
    queries[index].newest = op.horizons ? op.horizons[place.row] : place.position;
    clear(results[index], op.width);
    if (!is_part) prefetch_head(op, place.output(op));
  }
  for (int number = task.first_block; number < task.end_block; ++number) {
    attend_block(op, KeyBlock<Level>(op, task.run, number), queries, task.queries, results);
  }
  for (int index = 0; index < task.queries; ++index) {
    if (is_part) {
      __builtin_memcpy(partials + (task.partial + index) * partial_bytes(op), results + index,
                       partial_bytes(op));
    } else {
      QueryPlace(op, task, index).write(op, results[index]);
    }
  }
}

inline void attend(const Attention& op, const AttentionTask& task, uint8_t* partials) {
  with_level(op, [&]<class Level>() { attend_task<Level>(op, task, partials); });
}

inline void merge(const Attention& op, const AttentionTask& first, const uint8_t* partials) {
  for (int index = 0; index < first.queries; ++index) {
    Partial merged;
    clear(merged, op.width);
    for (int part = 0; part < first.parts; ++part) {
      const uint8_t* partial = partials + (first.partial + part * first.queries + index) * partial_bytes(op);
      fold(*reinterpret_cast<const Partial*>(partial), op.width, merged);
    }
    QueryPlace(op, first, index).write(op, merged);
  }
}

}  // namespace tokometer::TOKOMETER_ISA
