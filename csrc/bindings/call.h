// What the products share: the tensors of one call, its result, and the way to a back end.
#pragma once

#include <algorithm>
#include <cfloat>

#include "bindings/inputs.h"
#include "cpu/gemm.h"
#include "cpu/moe.h"
#include "launch/launch.h"

namespace humming {

using MaybeTensor = const std::optional<Tensor>&;

// The tensors that one call reads, and the copies and scratch memory that must last as long as it does. A small GEMM
// takes less time on the GPU than its call does on the host, so the usual path builds no string and calls no other
// operator than the allocation.
class Call {
 public:
  // `out` is null if the call allocates its result. The others must be on the device of `weight`. Only the router
  // has no format.
  Call(const Argument* out, const Argument& weight, const std::optional<Format>& format)
      : out_(out), weight_(weight), format_(format), temporaries_(weight.device) {
    if (!out) return;
    HUMMING_REQUIRE(!out->sizes.empty(), out->name, " must have rows and columns, got shape []");
    require_apart_from_itself(*out);
  }

  void read(const Argument& tensor) const {
    if (out_) require_apart(*out_, tensor);
  }

  // Checks a tensor, and returns its elements in order, converted to `as`, at a multiple of `alignment` bytes.
  const void* contiguous(const Argument& tensor, int32_t dtype, Sizes sizes, int32_t as, int alignment = 1) {
    tensor.require(dtype, sizes, weight_, format_);
    read(tensor);
    const bool in_place = dtype == as && tensor.is_contiguous() && tensor.misalignment(alignment) == 0;
    return in_place || tensor.extent == 0 ? tensor.data : temporaries_.copy_of(tensor, as);
  }

  const int32_t* int32s(const Argument& tensor, int64_t length, int alignment = 1) {
    const int32_t int32 = aoti_torch_dtype_int32();
    return static_cast<const int32_t*>(contiguous(tensor, int32, {&length, 1}, int32, alignment));
  }

  Integers integers(const Argument& tensor, Sizes sizes) {
    const bool wide = tensor.dtype == aoti_torch_dtype_int64();
    HUMMING_REQUIRE(wide || tensor.dtype == aoti_torch_dtype_int32(), tensor.name,
                    " must have dtype int32 or int64, got ", describe_dtype(tensor.dtype));
    return {contiguous(tensor, tensor.dtype, sizes, tensor.dtype), wide};
  }

  const float* floats(const Argument& tensor, Sizes sizes) {
    const int32_t accepted[] = {aoti_torch_dtype_float32(), aoti_torch_dtype_float16(), aoti_torch_dtype_bfloat16(),
                                aoti_torch_dtype_float64()};
    HUMMING_REQUIRE(std::ranges::count(accepted, tensor.dtype), tensor.name,
                    " must have dtype float32, float16, bfloat16 or float64, got ", describe_dtype(tensor.dtype));
    return static_cast<const float*>(contiguous(tensor, tensor.dtype, sizes, accepted[0]));
  }

  // A tensor's rows, with adjacent columns, and their stride.
  std::pair<const void*, int64_t> rows(const Argument& tensor) {
    const std::optional<int64_t> stride = row_stride(tensor);
    const void* data = stride || tensor.extent == 0 ? tensor.data : temporaries_.copy_of(tensor);
    return {data, stride.value_or(tensor.sizes.back())};
  }

  // Checks a tensor that is added to the result, and returns its rows and their stride. It may be `out` itself.
  std::pair<const uint16_t*, int64_t> residual(const Argument& tensor, Sizes sizes) {
    tensor.require(torch_dtype(format_->dtype), sizes, weight_, format_);
    if (!out_ || !is_same_view(*out_, tensor)) read(tensor);
    const auto [data, stride] = rows(tensor);
    return {static_cast<const uint16_t*>(data), stride};
  }

  // Checks the norm of x. Both must have the 16-bit type `dtype`.
  Norm norm(const Tensor& weight, double epsilon, const Argument& x, int32_t dtype) {
    HUMMING_REQUIRE(epsilon >= 0 && epsilon <= FLT_MAX, "norm_eps must be 0 or more, and finite in float32, got ",
                    epsilon);
    HUMMING_REQUIRE(x.dtype == dtype, "with a norm_weight, x must have dtype ", describe_dtype(dtype), ", got ",
                    describe_dtype(x.dtype), "; the norm comes before the quantizer");
    const void* values = contiguous({"norm_weight", weight}, dtype, x.sizes.last(1), dtype, 16);
    return {static_cast<const uint16_t*>(values), float(epsilon)};
  }

  Inputs inputs(const InputArguments& given) {
    read(given.x);
    if (given.scale) read(*given.scale);
    if (given.zero_point) read(*given.zero_point);
    return given.rows ? given.resolve(temporaries_) : Inputs{};
  }

  // Runs a problem whose result has these sizes, unless it is idle. Returns that result if there is no `out`.
  template <class Problem>
  std::optional<Tensor> run(Problem& problem, Sizes sizes, bool is_idle, int64_t plan) {
    const int32_t dtype = torch_dtype(format_->dtype);
    if (!out_) {
      Tensor y = allocate(sizes, dtype, weight_.device);
      if (!is_idle) launch_into(problem, y.mutable_data_ptr(), sizes.back(), plan);
      return y;
    }
    out_->require(dtype, sizes, weight_, format_);
    if (is_idle) return std::nullopt;
    if (const std::optional<int64_t> stride = row_stride(*out_)) {
      launch_into(problem, out_->data, *stride, plan);
    } else {  // a copy, since experts leave some rows as they are
      const Tensor adjacent = contiguous_copy(*out_, out_->device);
      launch_into(problem, adjacent.mutable_data_ptr(), sizes.back(), plan);
      copy(out_->handle, adjacent.get());
    }
    return std::nullopt;
  }

  template <class Problem>
  void launch(const Problem& problem, int64_t plan = 0) {
    constexpr bool kDense = std::is_same_v<Problem, GemmProblem>, kFused = std::is_same_v<Problem, FusedMoeProblem>;
    constexpr bool kSingle = std::is_same_v<Problem, ExpertGemmProblem>,
                   kRouter = std::is_same_v<Problem, RouterProblem>;
    if (!weight_.device.is_cuda()) {
      if constexpr (kDense) gemm_cpu(problem, parallel_for);
      if constexpr (kFused) fused_moe_cpu(problem, parallel_for);
      if constexpr (kSingle) expert_gemm_cpu(problem, parallel_for);
      if constexpr (kRouter) route_cpu(problem, parallel_for);
      return;
    }
    const CudaScope scope(weight_);
    if constexpr (kWithCuda) {
      const AllocateScratch scratch = [&](size_t bytes) { return temporaries_.bytes(bytes); };
      const int device = weight_.device.index;
      if constexpr (kDense) gemm_cuda(problem, plan, device, scope.stream(), scratch);
      if constexpr (kFused) fused_moe_cuda(problem, plan, device, scope.stream(), scratch);
      if constexpr (kSingle) expert_gemm_cuda(problem, plan, device, scope.stream(), scratch);
      if constexpr (kRouter) route_cuda(problem, device, scope.stream(), scratch);
    }
  }

 private:
  template <class Problem>
  void launch_into(Problem& problem, void* y, int64_t y_stride, int64_t plan) {
    problem.y = y;
    problem.y_stride = y_stride;
    launch(problem, plan);
  }

  const Argument* out_;
  const Argument& weight_;
  std::optional<Format> format_;
  Temporaries temporaries_;
};

// Two operators from a function whose first argument is `out` or null: one returns its result, one writes it.
// Instantiate it explicitly: for GCC, TORCH_BOX is no use of its members.
template <auto kRun>
struct Twins;

template <class... Arguments, std::optional<Tensor> (*kRun)(const Argument*, Arguments...)>
struct Twins<kRun> {
  static Tensor functional(Arguments... arguments) { return *kRun(nullptr, arguments...); }

  static void into(const Tensor& out, Arguments... arguments) {
    const Argument destination("out", out, Argument::kWrite);  // first: this may move a lazily copied storage
    kRun(&destination, arguments...);
  }
};

// ---- Parts of an expert product, from moe.cpp -------------------------------------------------------------------

// Fills in x, the route weights and their counts, and checks `out` against them. The weights must be there already.
void set_routes(ExpertGemmProblem& problem, Call& call, const InputArguments& inputs, int64_t top_k,
                const Argument& out, const std::optional<Argument>& route_weights);

// Fills in the indexed form. Returns whether it lists anything.
bool set_indexed(ExpertGemmProblem& problem, Call& call, const Argument& sorted, const Argument& blocks,
                 const Argument& used, int64_t block_size);

}  // namespace humming
