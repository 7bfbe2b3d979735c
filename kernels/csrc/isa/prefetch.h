// Fetches weights ahead of their use. Hardware prefetchers stop at each 4 KB boundary, and cannot know that
// the next panel is wanted while this one is still being reused.
#pragma once

#include "../simd/vector.h"

namespace tokometer::TOKOMETER_ISA {

constexpr int kCacheLine = 64;

// Ice Lake's hardware prefetcher follows many pages at once, but only a few lines ahead in each, and only
// where lines are asked for in the nearest cache. Taking pages by turns reads a quarter faster there, and
// slower on Skylake. It takes more instructions, so it is only for weights that are used once, as they
// arrive.
inline bool gains_across_pages() {
#ifdef __x86_64__
  return __builtin_cpu_is("icelake-server");
#else
  return false;
#endif
}

// Called for each line of a range, either of these fetches every line once.
TOKOMETER_INLINE void fetch_in_order(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

// Some lines come up to 12 KB later than they would in order, so `address` must lead the reads by more.
TOKOMETER_INLINE void fetch_across_pages(uintptr_t address) {
  constexpr uintptr_t kPageBytes = 4096, kPages = 8, kWindow = kPages * kPageBytes;
  const uintptr_t ahead = address + kWindow / 2;
  const uintptr_t turn = ahead % kWindow / kCacheLine;
  const uintptr_t line = ahead / kWindow * kWindow + turn % kPages * kPageBytes + turn / kPages * kCacheLine;
  __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 3);
}

// Keeps pace with a loop that says how many bytes it has read.
class Prefetcher {
 public:
  // `step` is how many bytes to advance for each cache line consumed.
  Prefetcher(const void* from, size_t lead, int step)
      : address_(reinterpret_cast<uintptr_t>(from) + lead), step_(step) {}

  template <int Bytes>
  void consumed() {
    TOKOMETER_UNROLL
    for (int done = 0; done < Bytes; done += kCacheLine) {
      fetch_in_order(address_);
      address_ += step_ * min(Bytes - done, kCacheLine) / kCacheLine;
    }
  }

 private:
  uintptr_t address_;
  int step_;
};

// Fetches an equal part of a range at each of a known number of calls.
class PacedFetch {
 public:
  // In the place of each call of `next`, a loop may ask `next_lines` for `call_lines` lines in all.
  PacedFetch(const void* from, size_t lead, size_t bytes, int calls, int call_lines, bool streams)
      : address_(reinterpret_cast<uintptr_t>(from) + lead),
        lines_((bytes / calls + kCacheLine) / kCacheLine),
        step_(bytes / (calls * lines_) + 1),
        line_step_(bytes / (calls * call_lines) + 1),
        across_pages_(streams && gains_across_pages()) {}

  TOKOMETER_INLINE void next() { across_pages_ ? fetch<fetch_across_pages>() : fetch<fetch_in_order>(); }

  // The same for parts whose size is a constant. A loop here would cost 4-bit decode a tenth of its speed.
  template <int Bytes>
  TOKOMETER_INLINE void next() {
    if (across_pages_) return fetch<fetch_across_pages>();
    TOKOMETER_UNROLL
    for (int done = 0; done < Bytes; done += kCacheLine) fetch_in_order(address_ + done);
    address_ += Bytes;
  }

  template <int Lines>
  TOKOMETER_INLINE void next_lines() {
    TOKOMETER_UNROLL
    for (int line = 0; line < Lines; ++line, address_ += line_step_) fetch_in_order(address_);
  }

 private:
  template <void (*Fetch)(uintptr_t)>
  TOKOMETER_INLINE void fetch() {
    TOKOMETER_KEEP_LOOP
    for (int line = 0; line < lines_; ++line, address_ += step_) Fetch(address_);
  }

  uintptr_t address_;
  int lines_;
  int step_;
  int line_step_;
  bool across_pages_;
};

}  // namespace tokometer::TOKOMETER_ISA
