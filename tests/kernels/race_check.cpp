// Runs the pool and the kernels on 64 threads, for ThreadSanitizer to watch. However the work is split, the
// results must be those of one thread, bit for bit.
#include <algorithm>
#include <chrono>
#include <cstdio>

#include "workloads.h"

constexpr int kThreads = 64;

// The counts are plain memory, so an item that ran twice, or past the end of its loop, is also a race.
bool every_item_runs_once() {
  Pool pool(kThreads);
  bool good = true;
  for (int loop = 0; loop < 2000; ++loop) {
    std::vector<int> runs(loop * 7 % (5 * kThreads));
    pool.run(runs.size(), [&](int item, int) {
      if ((item + loop) % 23 == 0) std::this_thread::yield();  // so that others come to help
      ++runs[item];
    });
    good &= std::ranges::count(runs, 1) == std::ssize(runs);
    if (loop % 200 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(2));  // the workers sleep too
  }
  return good;
}

bool holds(const char* name, bool good) {
  std::printf("%-24s %s\n", name, good ? "ok" : "WRONG");
  return good;
}

int main() {
  bool good = holds("every item runs once", every_item_runs_once());
  Runtime many("portable", kThreads), one("portable", 1);
  for (const Format format : {Format::compact_bf16, Format::int8, Format::q4_k}) {
    good &= holds(kFormatNames[int(format)], products(many, format) == products(one, format));
  }
  good &= holds("experts", experts(many, Gate::clamped) == experts(one, Gate::clamped));
  good &= holds("pointwise", pointwise(many) == pointwise(one));
  for (const CacheFormat format : {CacheFormat::int16, CacheFormat::int8}) {
    good &= holds("attention", attention(many, format) == attention(one, format));
    good &= holds("shared cache", shared_cache(many, format) == shared_cache(one, format));
  }
  good &= holds("encoder", encoder(many) == encoder(one));
  good &= holds("delta rule", delta(many) == delta(one));
  good &= holds("sampling", samples(many) == samples(one));
  return good ? 0 : 1;
}
