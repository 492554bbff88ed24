// The operators fused_moe, fused_moe_out and moe_gemm. Routing data is never read here, so no call waits for a GPU.
#include "moe/moe.h"

#include <algorithm>

#include "bindings/inputs.h"
#include "cpu/moe.h"

namespace humming {
namespace {

using MaybeTensor = const std::optional<Tensor>&;

// The tensors that one call reads, and the copies and scratch memory that must last as long as it does.
class Operands {
 public:
  // `out` is null if the call allocates its result. The others must be on the device of `weight`.
  Operands(const Argument* out, const Argument& weight, int64_t format)
      : out_(out), weight_(weight), format_(Format::decode(format)), temporaries_(weight.device) {
    if (!out) return;
    HUMMING_REQUIRE(!out->sizes.empty(), "out must have rows and columns, got shape []");
    HUMMING_REQUIRE(out->extent == 0 || !may_overlap_itself(*out), "out must not overlap itself, got shape ",
                    describe(out->sizes), " with strides ", describe(out->strides));
  }

  void require(const Argument& tensor, int32_t dtype, Sizes sizes) const {
    tensor.require(dtype, sizes, weight_, format_);
    HUMMING_REQUIRE(!out_ || !may_overlap(*out_, tensor), "out must not overlap ", tensor.name,
                    ", got views of the same memory");
  }

  // Checks a tensor, and returns its elements in order, converted to `as`.
  const void* contiguous(const Argument& tensor, int32_t dtype, Sizes sizes, int32_t as) {
    require(tensor, dtype, sizes);
    if (tensor.extent == 0 || (dtype == as && row_stride(tensor) == tensor.sizes.back())) return tensor.data;
    return temporaries_.copy_of(tensor, as);
  }

  const int32_t* int32s(const Argument& tensor, int64_t length) {
    const int32_t int32 = aoti_torch_dtype_int32();
    return static_cast<const int32_t*>(contiguous(tensor, int32, {&length, 1}, int32));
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

  ExpertWeights experts(const Argument& weight, const Argument& weight_scale, const char* bias_name, MaybeTensor bias,
                        int64_t format, int64_t count, int64_t n, int64_t k) {
    const PackedWeight first = checked_packed_weight(weight, weight_scale, format, n, k, count);
    for (const Argument* tensor : {&weight, &weight_scale}) require(*tensor, tensor->dtype, tensor->sizes);
    const int32_t dtype = torch_dtype(first.format.dtype);
    const int64_t sizes[] = {count, n};
    return {first, int(count), table_words(first.format, first.shape),
            bias ? contiguous({bias_name, *bias}, dtype, sizes, dtype) : nullptr};
  }

  Inputs inputs(const InputArguments& given) {
    for (const auto& tensor : {std::optional(given.x), given.scale, given.zero_point}) {
      if (tensor) require(*tensor, tensor->dtype, tensor->sizes);
    }
    return given.rows ? given.resolve(temporaries_) : Inputs{};
  }

  // A static scale or zero point.
  const void* single(const char* name, MaybeTensor tensor, bool expected, int32_t dtype, const Format& format) {
    HUMMING_REQUIRE(tensor.has_value() == expected, name,
                    expected ? " must be a tensor of shape [1], got None" : " must be None, got a tensor",
                    " (format: ", format.describe(), ")");
    return expected ? contiguous({name, *tensor}, dtype, {{1}}, dtype) : nullptr;
  }

  // Runs a problem whose result is `y`, through a copy if that has no row stride.
  template <class Problem>
  void run(Problem& problem, const Argument& y, int64_t plan) {
    const std::optional<int64_t> stride = row_stride(y);
    if (!stride) {
      const Tensor adjacent = contiguous_copy(y, y.device);
      run(problem, {"out", adjacent, Argument::kWrite}, plan);
      return copy(y.handle, adjacent.get());
    }
    problem.y = y.data;
    problem.y_stride = *stride;
    constexpr bool kFused = std::is_same_v<Problem, FusedMoeProblem>;
    if (!y.device.is_cuda()) {
      if constexpr (kFused) fused_moe_cpu(problem, parallel_for);
      if constexpr (!kFused) expert_gemm_cpu(problem, parallel_for);
      return;
    }
    const CudaScope scope(y);
    const AllocateScratch scratch = [&](size_t bytes) { return temporaries_.bytes(bytes); };
    if constexpr (kWithCuda && kFused) fused_moe_cuda(problem, plan, y.device.index, scope.stream(), scratch);
    if constexpr (kWithCuda && !kFused) expert_gemm_cuda(problem, plan, y.device.index, scope.stream(), scratch);
  }

 private:
  const Argument* out_;
  const Argument& weight_;
  Format format_;
  Temporaries temporaries_;
};

int64_t expert_count(const Argument& weight) {
  HUMMING_REQUIRE(weight.sizes.size() == 4 && weight.sizes[0] >= 1 && weight.sizes[0] <= kMaxExperts, weight.name,
                  " must be a stack of 1 to ", kMaxExperts, " packed weights, with 4 dimensions, got shape ",
                  describe(weight.sizes));
  return weight.sizes[0];
}

int64_t vector_length(const Argument& tensor, int64_t least) {
  HUMMING_REQUIRE(tensor.sizes.size() == 1 && tensor.sizes[0] >= least && tensor.sizes[0] <= INT32_MAX, tensor.name,
                  " must be a vector of ", least, " to ", INT32_MAX, " entries, got shape ", describe(tensor.sizes));
  return tensor.sizes[0];
}

void check_routes(int64_t rows, int64_t top_k) {
  HUMMING_REQUIRE(top_k >= 1 && top_k <= kMaxTokens && rows <= kMaxTokens / top_k,
                  "top_k must be at least 1, and the rows of x times top_k at most ", kMaxTokens, ", got ", rows,
                  " rows and top_k = ", top_k);
}

// ---- fused_moe ------------------------------------------------------------------------------------------------

// Writes into `out`, or without one returns a new tensor.
std::optional<Tensor> run_fused_moe(const Argument* out, const Tensor& x_tensor, const Tensor& topk_weights,
                                    const Tensor& topk_ids, MaybeTensor expert_map, const Tensor& w13,
                                    const Tensor& w13_scale, MaybeTensor w13_bias, const Tensor& w2,
                                    const Tensor& w2_scale, MaybeTensor w2_bias, int64_t w13_format, int64_t w2_format,
                                    int64_t hidden, int64_t intermediate, int64_t function, bool gated, double limit,
                                    double alpha, double beta, bool weight_on_input, int64_t plan, MaybeTensor x_scale,
                                    MaybeTensor x_zero_point, MaybeTensor w2_input_scale,
                                    MaybeTensor w2_input_zero_point) {
  const Argument ids("topk_ids", topk_ids), first("w13", w13);
  const int64_t experts = expert_count(first), widest = kMaxFeatures >> gated;
  HUMMING_REQUIRE(hidden >= 1 && hidden <= kMaxFeatures && intermediate >= 1 && intermediate <= widest,
                  "hidden must be from 1 to ", kMaxFeatures, " and intermediate from 1 to ", widest, ", got ", hidden,
                  " and ", intermediate);
  const Format up = Format::decode(w13_format), down = Format::decode(w2_format);
  HUMMING_REQUIRE(up.dtype == down.dtype, "w13_format and w2_format must have the same 16-bit type, got (",
                  up.describe(), ") and (", down.describe(), ")");

  Operands operands(out, first, w13_format);
  FusedMoeProblem problem{};
  problem.activation =
      checked_activation(function, int(gated ? Gating::kInterleaved : Gating::kNone), limit, alpha, beta);
  problem.w13 = operands.experts(first, {"w13_scale", w13_scale}, "w13_bias", w13_bias, w13_format, experts,
                                 intermediate << gated, hidden);
  problem.w2 = operands.experts({"w2", w2}, {"w2_scale", w2_scale}, "w2_bias", w2_bias, w2_format, experts, hidden,
                                intermediate);

  problem.hidden.scales.data = static_cast<const float*>(operands.single(
      "w2_input_scale", w2_input_scale, down.input.scale == InputScale::kStatic, aoti_torch_dtype_float32(), down));
  problem.hidden.zero_point = static_cast<const int32_t*>(operands.single(
      "w2_input_zero_point", w2_input_zero_point, down.input.zero_point, aoti_torch_dtype_int32(), down));

  const InputArguments inputs(x_tensor, x_scale, x_zero_point, up, hidden, first);
  const Argument& x = inputs.x;
  const int64_t top_k = ids.sizes.empty() ? 1 : ids.sizes.back();
  check_routes(inputs.rows, top_k);
  problem.tokens = inputs.rows;
  problem.top_k = top_k;
  const Sizes tokens = x.sizes.first(x.sizes.size() - 1);
  HUMMING_REQUIRE(!ids.sizes.empty() && std::ranges::equal(ids.sizes.first(ids.sizes.size() - 1), tokens),
                  "topk_ids must have shape [..., top_k], with the leading dimensions of x, ", describe(tokens),
                  ", got ", describe(ids.sizes));
  problem.x = operands.inputs(inputs);
  problem.topk_ids = operands.integers(ids, ids.sizes);
  problem.topk_weights = operands.floats({"topk_weights", topk_weights}, ids.sizes);
  problem.weight_on_input = weight_on_input;
  if (expert_map) {
    const Argument map("expert_map", *expert_map);
    problem.global_experts = vector_length(map, 1);
    problem.expert_map = operands.int32s(map, problem.global_experts);
  }

  std::optional<Tensor> result;
  if (out) {
    out->require(torch_dtype(down.dtype), x.sizes, first, down);
  } else {
    result = allocate(x.sizes, torch_dtype(down.dtype), x.device);
  }
  if (problem.tokens > 0) operands.run(problem, out ? *out : Argument("out", *result, Argument::kWrite), plan);
  return result;
}

// The two operators, with the arguments that follow run_fused_moe's first.
template <class Function>
struct FusedMoe;

template <class... Arguments>
struct FusedMoe<std::optional<Tensor>(const Argument*, Arguments...)> {
  static Tensor functional(Arguments... arguments) { return *run_fused_moe(nullptr, arguments...); }

  static void into(const Tensor& out, Arguments... arguments) {
    const Argument destination("out", out, Argument::kWrite);  // first: this may move a lazily copied storage
    run_fused_moe(&destination, arguments...);
  }
};
template struct FusedMoe<decltype(run_fused_moe)>;

// ---- moe_gemm -------------------------------------------------------------------------------------------------

void moe_gemm(const Tensor& out_tensor, const Tensor& x_tensor, const Tensor& weight, const Tensor& weight_scale,
              MaybeTensor bias, int64_t format, int64_t n, int64_t k, MaybeTensor sorted_ids, MaybeTensor expert_ids,
              MaybeTensor num_tokens_padded, int64_t block_size, int64_t top_k, MaybeTensor expert_offsets,
              MaybeTensor expert_counts, MaybeTensor route_weights, int64_t expected_routes, int64_t plan,
              MaybeTensor x_scale, MaybeTensor x_zero_point) {
  const Argument out("out", out_tensor, Argument::kWrite), slots("weight", weight);
  const bool indexed = sorted_ids || expert_ids || num_tokens_padded || block_size;
  const int forms = indexed + expert_offsets.has_value() + expert_counts.has_value();
  HUMMING_REQUIRE(forms == 1, "moe_gemm takes one of three routings, got ", forms,
                  ": sorted_ids with expert_ids, num_tokens_padded and block_size; expert_offsets; or expert_counts");
  HUMMING_REQUIRE(indexed || top_k == 1, "top_k must be 1 with expert_offsets or expert_counts, got ", top_k);
  HUMMING_REQUIRE(expected_routes >= 0, "expected_routes must be 0 or more, got ", expected_routes);

  const int64_t experts = expert_count(slots);
  Operands operands(&out, slots, format);
  ExpertGemmProblem problem{};
  problem.weights = operands.experts(slots, {"weight_scale", weight_scale}, "bias", bias, format, experts, n, k);
  const InputArguments inputs(x_tensor, x_scale, x_zero_point, problem.weights.first.format, k, slots);
  check_routes(inputs.rows, top_k);
  problem.rows = inputs.rows;
  problem.top_k = top_k;
  problem.x = operands.inputs(inputs);

  const int64_t routes = problem.rows * top_k;
  HUMMING_REQUIRE(out.sizes.back() == n && out_tensor.numel() / n == routes, "out must have ", routes, " rows of ", n,
                  " (", problem.rows, " rows of x, top_k = ", top_k, "), got shape ", describe(out.sizes));
  out.require(torch_dtype(problem.weights.first.format.dtype), out.sizes, slots, problem.weights.first.format);
  problem.expected_routes = expected_routes ? std::min(expected_routes, routes) : routes;
  if (route_weights) {
    const Argument weights("route_weights", *route_weights);
    HUMMING_REQUIRE(!weights.sizes.empty() && route_weights->numel() == routes, "route_weights must have ", routes,
                    " values, one for each row of out, got shape ", describe(weights.sizes));
    problem.route_weights = operands.floats(weights, weights.sizes);
  }

  if (indexed) {
    HUMMING_REQUIRE(sorted_ids && expert_ids && num_tokens_padded,
                    "sorted_ids, expert_ids and num_tokens_padded must all be tensors, got None for ",
                    !sorted_ids ? "sorted_ids" : (!expert_ids ? "expert_ids" : "num_tokens_padded"));
    HUMMING_REQUIRE(block_size >= 1 && block_size <= kMaxTokens, "block_size must be from 1 to ", kMaxTokens, ", got ",
                    block_size);
    const Argument sorted("sorted_ids", *sorted_ids), blocks("expert_ids", *expert_ids);
    problem.form = ExpertForm::kIndexed;
    problem.block_size = block_size;
    problem.sorted_length = vector_length(sorted, 0);
    problem.blocks = vector_length(blocks, problem.sorted_length / block_size);
    problem.sorted_routes = operands.int32s(sorted, problem.sorted_length);
    problem.block_experts = operands.int32s(blocks, problem.blocks);
    problem.used_length = operands.int32s({"num_tokens_padded", *num_tokens_padded}, 1);
    if (problem.sorted_length == 0 || problem.blocks == 0) return;
  } else if (expert_offsets) {
    problem.form = ExpertForm::kContiguous;
    problem.layout = operands.integers({"expert_offsets", *expert_offsets}, {{experts + 1}});
  } else {
    HUMMING_REQUIRE(problem.rows % experts == 0, "with expert_counts, x must have the same number of rows for each of ",
                    experts, " experts, got ", problem.rows, " in all");
    problem.form = ExpertForm::kMasked;
    problem.layout = operands.integers({"expert_counts", *expert_counts}, {&experts, 1});
  }
  if (routes > 0) operands.run(problem, out, plan);
}

template <class Library>
void implement(Library& library) {
  using Fused = FusedMoe<decltype(run_fused_moe)>;
  library.impl("fused_moe", TORCH_BOX(&Fused::functional));
  library.impl("fused_moe.no_grad", TORCH_BOX(&Fused::functional));
  library.impl("fused_moe_out", TORCH_BOX(&Fused::into));
  library.impl("moe_gemm", TORCH_BOX(&moe_gemm));
}

}  // namespace

#define FUSED_MOE_ARGUMENTS                                                                                    \
  "Tensor x, Tensor topk_weights, Tensor topk_ids, Tensor? expert_map, Tensor w13, Tensor w13_scale, "         \
  "Tensor? w13_bias, Tensor w2, Tensor w2_scale, Tensor? w2_bias, int w13_format, int w2_format, int hidden, " \
  "int intermediate, int function=1, bool gated=True, float limit=0., float alpha=0., float beta=0., "         \
  "bool weight_on_input=False, int plan=0, Tensor? x_scale=None, Tensor? x_zero_point=None, "                  \
  "Tensor? w2_input_scale=None, Tensor? w2_input_zero_point=None"

STABLE_TORCH_LIBRARY_FRAGMENT(humming, library) {
  library.def("fused_moe(" FUSED_MOE_ARGUMENTS ") -> Tensor");
  library.def("fused_moe.no_grad(" FUSED_MOE_ARGUMENTS ") -> Tensor");
  library.def("fused_moe_out(Tensor(a!) out, " FUSED_MOE_ARGUMENTS ") -> ()");
  library.def(
      "moe_gemm(Tensor(a!) out, Tensor x, Tensor weight, Tensor weight_scale, Tensor? bias, int format, int n, int k, "
      "Tensor? sorted_ids=None, Tensor? expert_ids=None, Tensor? num_tokens_padded=None, int block_size=0, "
      "int top_k=1, Tensor? expert_offsets=None, Tensor? expert_counts=None, Tensor? route_weights=None, "
      "int expected_routes=0, int plan=0, Tensor? x_scale=None, Tensor? x_zero_point=None) -> ()");
}
STABLE_TORCH_LIBRARY_IMPL(humming, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(humming, CUDA, library) { implement(library); }

}  // namespace humming
