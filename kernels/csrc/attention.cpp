// Attention: new keys and values are cached, and then the queries are shared out as finely as the pool needs.
#include "indices.h"
#include "runtime.h"

namespace tokometer {
namespace {

constexpr int kMostPartials = 1 << 15;
constexpr size_t kMostPartialBytes = 34 << 20;  // which the engine's working memory allows for

// The blocks that some consecutive queries of a run see.
AttentionTask task_of(const Attention& op, const TokenRun& run, int first, int end) {
  const int group = op.heads / op.kv_heads;
  const int oldest = std::max(0, run.position + first / group - op.window + 1);
  const int last_token = (end - 1) / group;
  const int newest = op.horizons ? op.horizons[run.row + last_token] : run.position + last_token;
  return {
      .run = run,
      .first_query = first,
      .queries = end - first,
      .first_block = oldest / kBlockKeys,
      .end_block = newest / kBlockKeys + 1,
      .parts = 1,
      .partial = 0,
  };
}

void check_horizons(const int32_t* horizons, int tokens, int length) {
  int previous = 0;
  for (int token = 0; token < tokens; ++token) {
    const int position = length - tokens + token;
    if (horizons[token] < std::max(position, previous) || horizons[token] >= length) {
      throw std::invalid_argument("a horizon is out of range, or less than the one before it");
    }
    previous = horizons[token];
  }
}

}  // namespace

void Runtime::attention(const Attention& op, const Sequences& sequences, const Bounds& bounds) {
  find_runs(op, sequences, bounds);
  share_out_queries(op);
  uint8_t* partials = scratch(partials_ * partial_bytes(op));
  pool_.run(writes_.size(), [&](int i, int) { kernels_.rotate_and_cache(op, writes_[i]); });
  pool_.run(tasks_.size(), [&](int i, int) { kernels_.attend(op, tasks_[i], partials); });
  pool_.run(merges_.size(), [&](int i, int) { kernels_.merge(op, merges_[i], partials); });
}

// One run for each sequence and KV head, and one write for each page that a run adds to.
void Runtime::find_runs(const Attention& op, const Sequences& sequences, const Bounds& bounds) {
  runs_.clear();
  writes_.clear();
  check_indices(sequences.starts, sequences.count + 1, bounds.rows + 1, "a sequence's first row");
  if (op.positions && op.rope_axes) check_indices(op.rope_axes, op.rotary_dim / 2, op.axes, "a rotary axis");
  for (int i = 0; i < sequences.count; ++i) {
    const int row = sequences.starts[i], tokens = sequences.starts[i + 1] - row;
    const int length = sequences.lengths[i];
    if (tokens < 0 || tokens > length || length > std::min(bounds.positions, sequences.table_width * kPage)) {
      throw std::invalid_argument("a sequence's length is out of range");
    }
    if (op.horizons) check_horizons(op.horizons + row, tokens, length);
    if (op.positions) {
      check_indices(op.positions + size_t(row) * op.axes, tokens * op.axes, bounds.positions, "a position");
    }
    const int32_t* pages = sequences.page_table + size_t(i) * sequences.table_width;
    check_indices(pages, divide_up(length, kPage), bounds.pages, "a page number");
    for (int head = 0; head < op.kv_heads; ++head)
      runs_.push_back({pages, head, row, length - tokens, tokens});
    // A page's heads follow one another, since they read the same rows.
    for (int token = 0; token < tokens; token += writes_.back().tokens) {
      const int position = length - tokens + token;
      const int in_page = std::min(tokens - token, kPage - position % kPage);
      for (int head = 0; head < op.kv_heads; ++head)
        writes_.push_back({pages, head, row + token, position, in_page});
    }
  }
}

// Each task reads its keys and values, so tasks are as large as will keep the threads busy. They shrink to
// a token's group of heads, then their contexts are split, and only then is a group taken apart.
void Runtime::share_out_queries(const Attention& op) {
  const auto fewer_than = [&](int items) { return int(tasks_.size()) < items; };
  const int tile_rows = kernels_.tile_rows, group = op.heads / op.kv_heads;
  const int least_queries = std::min(divide_up(group, tile_rows) * tile_rows, kMostTaskQueries);
  int queries = std::max(kMostTaskQueries / tile_rows * tile_rows, least_queries);
  plan_attention(op, queries, false);
  while (fewer_than(pool_.enough_items()) && queries > least_queries) {
    queries = std::max(least_queries, queries / (2 * tile_rows) * tile_rows);
    plan_attention(op, queries, false);
  }
  if (!fewer_than(pool_.enough_items())) return;

  int64_t partials = 0;
  for (const AttentionTask& task : tasks_) partials += task.queries * (task.end_block - task.first_block);
  const bool by_blocks = partials <= kMostPartials && partials * partial_bytes(op) <= kMostPartialBytes;
  if (by_blocks) plan_attention(op, queries, true);
  if (fewer_than(pool_.threads())) plan_attention(op, 1, by_blocks);
}

void Runtime::plan_attention(const Attention& op, int task_queries, bool by_blocks) {
  tasks_.clear();
  merges_.clear();
  partials_ = 0;
  for (const TokenRun& run : runs_) {
    const int queries = run.tokens * (op.heads / op.kv_heads), tasks = divide_up(queries, task_queries);
    for (int index = 0; index < tasks; ++index) {
      AttentionTask task = task_of(op, run, cut(queries, tasks, index), cut(queries, tasks, index + 1));
      if (by_blocks) task.parts = task.end_block - task.first_block;
      if (task.parts == 1) {
        tasks_.push_back(task);
        continue;
      }
      task.partial = partials_;
      merges_.push_back(task);
      for (int block = task.first_block; block < task.end_block; ++block, partials_ += task.queries) {
        AttentionTask& part = tasks_.emplace_back(task);
        part.first_block = block;
        part.end_block = block + 1;
        part.partial = partials_;
      }
    }
  }
}

}  // namespace tokometer
