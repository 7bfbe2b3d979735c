// The Python module.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "dispatch.h"
#include "program.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace tokometer {
namespace {

using Unlocked = nb::call_guard<nb::gil_scoped_release>;

std::vector<int> sample(Runtime& runtime, const Rows& logits,
                        const std::vector<std::tuple<float, int, float, float, double>>& settings) {
  require(logits.shape(0) == settings.size(), "each row of logits needs its settings");
  std::vector<Sampling> rows;
  for (const auto& [temperature, top_k, top_p, min_p, draw] : settings) {
    rows.push_back({temperature, top_k, top_p, min_p, draw});
  }
  return runtime.sample(logits.data(), logits.shape(1), rows);
}

}  // namespace
}  // namespace tokometer

NB_MODULE(_native, module) {
  using namespace tokometer;
  module.attr("PANEL") = kPanel;

  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.push_back(kernels->name);
    return names;
  });

  nb::enum_<Format> formats(module, "Format");
  for (int index = 0; index < kFormatCount; ++index) formats.value(kFormatNames[index], Format(index));
  nb::enum_<Gate>(module, "Gate")
      .value("none", Gate::none)
      .value("silu", Gate::silu)
      .value("gelu_tanh", Gate::gelu_tanh);
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::none)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh);
  nb::enum_<Pointwise>(module, "Pointwise")
      .value("clear", Pointwise::clear)
      .value("rescale", Pointwise::rescale)
      .value("multiply", Pointwise::multiply)
      .value("soft_cap", Pointwise::soft_cap);

  nb::enum_<CacheFormat>(module, "CacheFormat")
      .value("int16", CacheFormat::int16)
      .value("int8", CacheFormat::int8);
  module.def("page_bytes", &page_bytes);

  nb::class_<PackedMatrix>(module, "PackedMatrix").def_prop_ro("nbytes", &PackedMatrix::bytes);

  nb::class_<ExpertSet>(module, "ExpertSet")
      .def(nb::init<std::vector<PackedParts>, std::vector<PackedMatrix>, ExpertSet::Biases,
                    ExpertSet::Biases>());

  // Without noconvert a tensor of another type or layout would be copied, and results lost.
  nb::class_<Program>(module, "Program")
      .def(nb::init<>())
      .def("embed", &Program::embed, "table"_a, "tokens"_a.noconvert(), "scale"_a, "out"_a.noconvert())
      .def("linear", &Program::linear, "x"_a.noconvert(), "rows"_a.noconvert().none(), "norm"_a.none(),
           "eps"_a, "matrix"_a, "bias"_a.none(), "gate"_a, "scale"_a, "add"_a, "out"_a.noconvert(),
           "activation"_a = Activation::none)
      .def("add_normed", &Program::add_normed, "x"_a.noconvert(), "norm"_a, "eps"_a, "out"_a.noconvert())
      .def("layer_norm", &Program::layer_norm, "x"_a.noconvert(), "weight"_a, "bias"_a, "eps"_a,
           "out"_a.noconvert())
      .def("pointwise", &Program::pointwise, "kind"_a, "x"_a.noconvert().none(), "constant"_a,
           "out"_a.noconvert())
      .def("experts", &Program::experts, "x"_a.noconvert(), "norm"_a.none(), "eps"_a, "logits"_a.noconvert(),
           "matrices"_a, "active"_a, "renormalise"_a, "shared"_a, "gate"_a, "scale"_a, "out"_a.noconvert(),
           "read_count"_a.noconvert(), "scales"_a.none(), "clamp"_a.none())
      .def("delta", &Program::delta, "projected"_a.noconvert(), "key_heads"_a, "key_dim"_a, "tiled"_a,
           "conv"_a, "decay"_a, "step_bias"_a, "norm"_a, "eps"_a, "states"_a.noconvert(),
           "starts"_a.noconvert(), "load_slots"_a.noconvert(), "save_slots"_a.noconvert(),
           "out"_a.noconvert())
      .def("attention", &Program::attention, "qkv"_a.noconvert(), "gated"_a, "heads"_a, "rope"_a,
           "query_norm"_a.none(), "key_norm"_a.none(), "eps"_a, "scale"_a, "window"_a, "cache_format"_a,
           "cache"_a.noconvert(), "starts"_a.noconvert(), "lengths"_a.noconvert(), "page_table"_a.noconvert(),
           "out"_a.noconvert(), "horizons"_a.noconvert() = nb::none(), "positions"_a.noconvert() = nb::none(),
           "rope_axes"_a.noconvert() = nb::none(), "rope_spread"_a = false, "kv_parts"_a = 2,
           "value_norm"_a = nb::none(), "query_scales"_a = nb::none(), "sinks"_a = nb::none());

  nb::class_<Runtime>(module, "Runtime")
      .def(nb::init<const std::string&, int>())
      .def("packed_bytes", &Runtime::packed_bytes)
      .def("matrix",
           [](const Runtime& runtime, Array<uint8_t, 1> storage, Format format, int outputs, int inputs) {
             require(
                 outputs > 0 && inputs > 0 && storage.size() == runtime.packed_bytes(format, outputs, inputs),
                 "the storage has the wrong size");
             return PackedMatrix{storage, {storage.data(), format, outputs, inputs}};
           })
      .def(
          "pack",
          [](Runtime& runtime, const PackedMatrix& matrix, int first_output, const Rows& weights) {
            require(int(weights.shape(1)) == matrix.view.inputs, "the weights have the wrong width");
            runtime.pack(matrix.view, first_output, weights.data(), weights.shape(0), *matrix.spill);
          },
          Unlocked())
      .def(
          "pack_blocks",
          [](Runtime& runtime, const PackedMatrix& matrix, int first_output, const Array<uint8_t, 2>& rows) {
            runtime.pack_blocks(matrix.view, first_output, rows.data(), rows.shape(0), rows.shape(1));
          },
          Unlocked())
      .def(
          "run",
          [](Runtime& runtime, const Program& program) {
            for (const auto& operation : program.operations) operation(runtime);
          },
          Unlocked())
      .def("census",
           [](Runtime& runtime, const nb::callable& work) {
             runtime.pool().begin_census();
             try {
               work();
             } catch (...) {
               runtime.pool().end_census();
               throw;
             }
             const Census census = runtime.pool().end_census();
             return std::tuple(census.items, census.seconds);
           })
      .def("sample", &sample, Unlocked())
      .def(
          "read_memory",
          [](Runtime& runtime, const Array<uint8_t, 1>& bytes) {
            runtime.read_memory(bytes.data(), bytes.size());
          },
          Unlocked());
}
