#include "pool.h"

#include <chrono>
#include <stdexcept>
#include <utility>

#include "indices.h"

namespace tokometer {
namespace {

// Long enough to bridge the gap between two kernels, short enough to hand the core back when the
// thread we wait for has been descheduled.
constexpr std::chrono::microseconds kSpin{50};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

int await_change(const std::atomic<int>& value, int old) {
  const auto deadline = std::chrono::steady_clock::now() + kSpin;
  while (value.load() == old) {
    if (std::chrono::steady_clock::now() > deadline) value.wait(old);
    relax();
  }
  return value.load();
}

}  // namespace

Pool::Pool(int threads) : shares_(threads > 0 ? threads : 0) {
  if (threads < 1) throw std::invalid_argument("a pool needs at least one thread");
  for (int thread = 1; thread < threads; ++thread) workers_.emplace_back(&Pool::serve, this, thread);
}

Pool::~Pool() {
  stopping_ = true;
  ++epoch_;
  epoch_.notify_all();
  for (auto& worker : workers_) worker.join();
}

void Pool::dispatch(int items, const void* body, Call call) {
  if (census_) return count_shares(items, body, call);
  if (items <= 1 || workers_.empty()) {
    for (int item = 0; item < items; ++item) call(body, item, 0);
    return;
  }
  body_ = body;
  call_ = call;
  unfinished_.store(items, std::memory_order_relaxed);
  for (int share = 0; share < threads(); ++share) {
    const uint64_t begin = cut(items, threads(), share), end = cut(items, threads(), share + 1);
    shares_[share].range.store(end << 32 | begin, std::memory_order_release);
  }
  ++epoch_;
  epoch_.notify_all();
  int finished = 0;
  for (int share = 0; share < threads(); ++share) finished += drain(share, 0);
  report(finished);
  for (int left = unfinished_.load(); left != 0;) left = await_change(unfinished_, left);
}

// Runs items of a share until it has none left, and says how many.
int Pool::drain(int share, int thread) {
  auto& range = shares_[share].range;
  int finished = 0;
  for (uint64_t seen = range.load(); static_cast<uint32_t>(seen) < seen >> 32;) {
    if (!range.compare_exchange_weak(seen, seen + 1)) continue;
    // A claimed item keeps its loop alive, so only now are body_ and call_ safe to read.
    call_(body_, static_cast<uint32_t>(seen++), thread);
    ++finished;
  }
  return finished;
}

void Pool::report(int finished) {
  if (finished && unfinished_.fetch_sub(finished) == finished) unfinished_.notify_one();
}

void Pool::serve(int thread) {
  for (int seen = 0; !stopping_;) {
    seen = await_change(epoch_, seen);
    int finished = drain(thread, thread);
    for (int distance = 1; distance < threads(); distance *= 2) {
      finished += drain((thread + distance) % threads(), thread);
    }
    report(finished);
  }
}

void Pool::begin_census() { census_ = {std::vector<int64_t>(threads()), {}}; }

Census Pool::end_census() { return std::exchange(census_, std::nullopt).value(); }

void Pool::count_shares(int items, const void* body, Call call) {
  if (items == 0) return;
  std::vector<double>& seconds = census_->seconds.emplace_back(threads());
  for (int share = 0; share < threads(); ++share) {
    const int begin = cut(items, threads(), share), end = cut(items, threads(), share + 1);
    if (begin == end) continue;
    const auto started = std::chrono::steady_clock::now();
    for (int item = begin; item < end; ++item) call(body, item, share);
    seconds[share] = std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
    census_->items[share] += end - begin;
  }
}

}  // namespace tokometer
