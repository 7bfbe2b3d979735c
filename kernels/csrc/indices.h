// Arithmetic and checks that the drivers share.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace tokometer {

inline int divide_up(int a, int b) { return (a + b - 1) / b; }

// The start of part `index` when `total` is cut into `parts` nearly equal parts.
inline int cut(int total, int parts, int index) { return int64_t(total) * index / parts; }

inline void check_indices(const int32_t* indices, int count, int limit, const char* what, int least = 0) {
  if (std::any_of(indices, indices + count, [=](int i) { return i < least || i >= limit; })) {
    throw std::invalid_argument(std::string(what) + " is out of range");
  }
}

}  // namespace tokometer
