// Runs every kernel of the fastest build that this processor has, beside the portable build, which
// the Python tests hold to the reference. It needs no Python, so it runs under an emulator.
// Its argument is the instruction set that must be picked.
#include <cmath>
#include <cstdio>

#include "dispatch.h"
#include "workloads.h"

bool close(const char* name, const Vector& ours, const Vector& expected, double tolerance) {
  double error = 0, size = 0;
  for (size_t i = 0; i < ours.size(); ++i) {
    error += std::pow(ours[i] - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  std::printf("  %-12s relative error %.1e\n", name, std::sqrt(error / size));
  return std::sqrt(error / size) <= tolerance;
}

int main(int count, char** arguments) {
  const std::string picked = supported_kernels().front()->name;
  std::printf("%s\n", picked.c_str());
  Runtime ours(picked, 2), portable("portable", 1);
  bool good = count == 2 && picked == arguments[1];
  for (int index = 0; index < kFormatCount; ++index) {
    const auto format = static_cast<Format>(index);
    good &= close(kFormatNames[index], products(ours, format), products(portable, format),
                  format < Format::int8 ? 1e-5 : 1e-3);
  }
  for (const Gate gate : {Gate::silu, Gate::clamped}) {
    good &= close("experts", experts(ours, gate), experts(portable, gate), 1e-5);
  }
  good &= close("pointwise", pointwise(ours), pointwise(portable), 1e-5);
  for (const CacheFormat format : {CacheFormat::int16, CacheFormat::int8}) {
    good &= close("attention", attention(ours, format), attention(portable, format), 1e-4);
    good &= close("shared cache", shared_cache(ours, format), shared_cache(portable, format), 1e-4);
  }
  good &= close("encoder", encoder(ours), encoder(portable), 1e-4);
  good &= close("delta rule", delta(ours), delta(portable), 1e-4);
  good &= close("sampling", samples(ours), samples(portable), 0);
  return good ? 0 : 1;
}
