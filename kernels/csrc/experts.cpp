// A mixture of experts. Tokens are grouped by expert, so a step reads each chosen expert once and
// the others not at all.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime.h"

namespace tokometer {
namespace {

// Fills a row's `chosen` picks, the shared expert's last.
void route(const Experts& op, int row, Pick* picks) {
  const float* logits = op.logits + size_t(row) * op.count;
  const int routed = op.count - op.shared;
  // An insertion sort, which stays within bounds even if the logits hold NaN.
  for (int expert = 0; expert < routed; ++expert) {
    int place = std::min(expert, op.active);
    for (; place > 0 && logits[expert] > logits[picks[place - 1].expert]; --place) {
      if (place < op.active) picks[place] = picks[place - 1];
    }
    if (place < op.active) picks[place].expert = expert;
  }
  const auto weight = [&](int expert) { return std::exp(logits[expert] - logits[picks[0].expert]); };
  float total = 0;
  for (int i = 0; i < (op.renormalise ? op.active : routed); ++i)
    total += weight(op.renormalise ? picks[i].expert : i);
  for (int i = 0; i < op.active; ++i) picks[i].weight = weight(picks[i].expert) / total;
  if (op.scales) {
    for (int i = 0; i < op.active; ++i) picks[i].weight *= op.scales[picks[i].expert];
  }
  if (op.shared) picks[op.active] = {routed, 1 / (1 + std::exp(-logits[routed])), 0};
}

}  // namespace

void Runtime::experts(const Experts& op) {
  const int chosen = op.active + op.shared, pairs = op.rows * chosen, width = op.down[0].outputs;
  picks_.resize(pairs);
  pool_.run(op.rows, [&](int row, int) { route(op, row, &picks_[row * chosen]); });

  // A counting sort by expert. Each start moves on to its expert's end as the places are given out.
  expert_ends_.assign(op.count, 0);
  size_t inner_floats = 0;
  for (const Pick& pick : picks_) {
    ++expert_ends_[pick.expert];
    inner_floats += op.down[pick.expert].inputs;
  }
  std::exclusive_scan(expert_ends_.begin(), expert_ends_.end(), expert_ends_.begin(), 0);
  expert_rows_.resize(pairs);
  for (int pair = 0; pair < pairs; ++pair) {
    picks_[pair].place = expert_ends_[picks_[pair].expert]++;
    expert_rows_[picks_[pair].place] = pair / chosen;
  }

  expert_values_.resize(std::max(expert_values_.size(), size_t(pairs) * width + inner_floats));
  float* results = expert_values_.data();
  float* inner = results + size_t(pairs) * width;
  ups_.clear();
  downs_.clear();
  for (int expert = 0, first = 0; expert < op.count; first = expert_ends_[expert++]) {
    const int rows = expert_ends_[expert] - first, inner_width = op.down[expert].inputs;
    if (rows == 0) continue;
    const Linear gate_up{
        .x = op.x,
        .row_index = &expert_rows_[first],
        .rows = rows,
        .norm = op.norm,
        .eps = op.eps,
        .matrix = {},
        .bias = op.gate_up_biases ? op.gate_up_biases[expert] : nullptr,
        .gate = op.gate,
        .scale = 1,
        .add = false,
        .out = inner,
        .out_width = inner_width,
        .out_stride = inner_width,
        .clamp = op.clamp,
    };
    split_linear(gate_up, op.gate_up[expert], ups_);
    downs_.push_back({
        .x = inner,
        .row_index = nullptr,
        .rows = rows,
        .norm = nullptr,
        .eps = 0,
        .matrix = op.down[expert],
        .bias = op.down_biases ? op.down_biases[expert] : nullptr,
        .gate = Gate::none,
        .scale = 1,
        .add = false,
        .out = results + size_t(first) * width,
        .out_width = width,
        .out_stride = width,
    });
    inner += size_t(rows) * inner_width;
  }
  *op.read_count += downs_.size() - op.shared;
  products(ups_);
  products(downs_);

  pool_.run(op.rows, [&](int row, int) {
    for (const Pick& pick : std::span(picks_).subspan(row * chosen, chosen)) {
      kernels_.add_scaled(results + size_t(pick.place) * width, width, pick.weight * op.scale,
                          op.out + size_t(row) * width);
    }
  });
}

}  // namespace tokometer
