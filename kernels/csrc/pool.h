// A thread pool for short parallel loops.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <thread>
#include <vector>

namespace tokometer {

// Each thread's share of some loops, before any thread helps another.
struct Census {
  std::vector<int64_t> items;
  std::vector<std::vector<double>> seconds;  // [loop][thread]
};

// A loop ends when its items are done, not when every thread has shown up, so a thread that lost
// its core to another process holds up the rest for one item at most. Each thread starts on a
// contiguous share, which keeps its reads sequential, and then helps with others' shares: the caller with
// all of them, and a worker with those 1, 2, 4, ... places on, so that a loop touches few cache lines.
// One thread at a time may call run().
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return static_cast<int>(shares_.size()); }

  // A loop of fewer items than this is worth splitting further, since its threads would end far apart.
  int enough_items() const { return workers_.empty() ? 0 : kItemsPerThread * threads(); }

  // Until `end_census`, the caller runs each share alone and times it. That shows how evenly loops are
  // split among more threads than there are cores.
  void begin_census();
  Census end_census();

  // Calls body(item, thread) for each item in [0, items). The body must not throw.
  template <class Body>
  void run(int items, const Body& body) {
    dispatch(items, &body, [](const void* erased, int item, int thread) {
      (*static_cast<const Body*>(erased))(item, thread);
    });
  }

 private:
  static constexpr int kItemsPerThread = 4;

  using Call = void (*)(const void* body, int item, int thread);

  // The next item in the low half and the end in the high half, so that one exchange claims.
  struct alignas(64) Share {
    std::atomic<uint64_t> range{0};
  };

  void dispatch(int items, const void* body, Call call);
  void count_shares(int items, const void* body, Call call);
  int drain(int share, int thread);
  void report(int finished);
  void serve(int thread);

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  const void* body_ = nullptr;
  Call call_ = nullptr;
  std::optional<Census> census_;
  std::atomic<bool> stopping_{false};
  alignas(64) std::atomic<int> epoch_{0};
  alignas(64) std::atomic<int> unfinished_{0};
};

}  // namespace tokometer
