// The planner and the table of kernels, for Python. humming/planner.py gives them names and types.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <bit>

#include "planner/bands.h"
#include "planner/cost.h"
#include "planner/plan.h"

namespace humming {
namespace {

namespace py = pybind11;
using namespace py::literals;

// (codec, tile) of each kernel.
std::vector<std::pair<int, int>> kernel_table() {
  std::vector<std::pair<int, int>> table;
  for (int codec = 0; codec < kCodecCount; ++codec) {
    for (int tile = 0; tile < kTileCount; ++tile) {
      if (is_built(codec, tile)) table.emplace_back(codec, tile);
    }
  }
  return table;
}

py::list kernels() {
  py::list rows;
  for (const auto& [codec, tile] : kernel_table()) {
    const KernelConfig config = kernel_config(codec, tile);
    rows.append(py::dict("codec"_a = codec, "shard"_a = shard_of(codec), "family"_a = kFamilyNames[int(config.family)],
                         "tokens"_a = config.block_m, "grouped"_a = config.grouped,
                         "kind"_a = kCodecKinds[int(config.codec.kind)].name, "bits"_a = config.codec.bits,
                         "group"_a = config.codec.group, "layout"_a = int(config.codec.layout),
                         "fast"_a = config.codec.fast));
  }
  return rows;
}

int64_t plan_code(const py::kwargs& fields) {
  Plan plan{};
  for (const PlanField& field : kPlanFields) {
    if (fields.contains(field.name)) plan.*field.member = fields[field.name].cast<int>();
  }
  return plan.code();
}

using Gpu = std::array<int, 3>;

GemmShape make_shape(int64_t code, int m, int n, int k, int experts) {
  const Format format = Format::decode(code);
  return {format,
          m,
          ceil_div(n, kBlockRows),
          ceil_div(k, kBlockK),
          ctas_can_prepare(format) && k % 8 == 0,
          experts,
          0,
          n % kBlockRows != 0,
          false,
          scales_fit_bytes(format.input)};
}

DeviceProfile make_profile(Gpu gpu) { return {gpu[0], gpu[1], 1024 * gpu[2], gpu[0] >= 80 ? 1024 : 0}; }

// For benchmarks/planner/fit.py: the estimates of some (format, m, n, k, experts, plan) under other values of the
// model's constants.
std::vector<float> estimates(const std::vector<std::array<int64_t, 6>>& cases, Gpu gpu,
                             std::array<float, sizeof(CostModel) / sizeof(float)> constants) {
  std::vector<float> times;
  for (const auto& [format, m, n, k, experts, plan] : cases) {
    const GemmShape shape = make_shape(format, m, n, k, experts);
    const Launch launch = choose_launch(shape, make_profile(gpu), Plan::decode(plan));
    times.push_back(estimate_cost(launch, shape, make_profile(gpu), std::bit_cast<CostModel>(constants)).total_us());
  }
  return times;
}

py::list launches(int64_t format, int m, int n, int k, int experts, Gpu gpu, int64_t request, int layout,
                  bool prefers_block_scaled) {
  GemmShape shape = make_shape(format, m, n, k, experts);
  shape.format.layout = Layout(layout);
  DeviceProfile device = make_profile(gpu);
  device.prefers_block_scaled = prefers_block_scaled;
  const auto table = kernel_table();
  py::list result;
  for (const Launch& launch : legal_launches(shape, device, Plan::decode(request))) {
    py::dict plan;
    for (const PlanField& field : kPlanFields) {
      if (launch.plan.*field.member) plan[field.name] = launch.plan.*field.member;
    }
    const Cost cost = estimate_cost(launch, shape, device);
    const py::dict costs("start"_a = cost.start, "weights from memory (overlapped)"_a = cost.memory,
                         "loads from L2 (overlapped)"_a = cost.loads, "arithmetic (overlapped)"_a = cost.arithmetic,
                         "reduction and stores"_a = cost.epilogue);
    const auto kernel = std::ranges::find(table, std::pair{launch.codec, launch.tile}) - table.begin();
    result.append(py::make_tuple(
        plan,
        py::dict("kernel"_a = kernel, "blocks"_a = int64_t{launch.grid_x} * launch.grid_y, "threads"_a = launch.threads,
                 "shared_bytes"_a = launch.shared_bytes, "estimate_us"_a = launch.cost_us, "costs_us"_a = costs)));
  }
  return result;
}

std::optional<std::pair<int, int>> bands(int64_t format, int m, int n, int k, int experts, Gpu gpu, int64_t request) {
  const auto found = plan_bands(make_shape(format, m, n, k, experts), gpu[0], Plan::decode(request));
  return found ? std::optional(std::pair{found->rows, found->tokens}) : std::nullopt;
}

}  // namespace

PYBIND11_MODULE(_planner, module) {
  module.attr("architectures") = HUMMING_ARCHS;
  module.attr("families") = std::to_array(kFamilyNames);
  module.def("kernels", kernels);
  module.def("has_fast_codec", [](int64_t format) { return codec_of(Format::decode(format), true) >= 0; });
  module.def("plan_code", plan_code);
  module.def("launches", launches);
  module.def("bands", bands);
  module.def("estimates", estimates);
}

}  // namespace humming
