// Operations on each number of a row by itself.
#pragma once

#include "nonlinear.h"

namespace tokometer::TOKOMETER_ISA {

inline void pointwise(Pointwise kind, const float* x, float constant, int count, float* out) {
  const auto update = [&](const auto& result) {
    for (int i = 0; i < count; i += kLanes)
      store_first(out + i, result(i, load_first(out + i, count - i)), count - i);
  };
  switch (kind) {
    case Pointwise::clear:
      return update([](int, Floats) { return Floats{}; });
    case Pointwise::rescale:
      return update([&](int, Floats y) { return y * constant; });
    case Pointwise::multiply:
      return update([&](int i, Floats y) { return y * load_first(x + i, count - i); });
    case Pointwise::soft_cap:
      return update([&](int, Floats y) { return soft_cap(y, constant); });
  }
}

}  // namespace tokometer::TOKOMETER_ISA
