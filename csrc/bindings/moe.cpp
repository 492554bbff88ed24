// The operators fused_moe, fused_moe_out and moe_gemm. Routing data is never read here, so no call waits for a GPU.
#include <tuple>

#include "bindings/call.h"

namespace humming {
namespace {

ExpertWeights checked_experts(Call& call, const Argument& weight, const Argument& weight_scale, const char* bias_name,
                              MaybeTensor bias, int64_t format, int64_t count, int64_t n, int64_t k) {
  const PackedWeight first = checked_packed_weight(weight, weight_scale, format, n, k, count);
  for (const Argument* tensor : {&weight, &weight_scale}) call.read(*tensor);
  const int32_t dtype = torch_dtype(first.format.dtype);
  return {first, int(count), table_words(first.format, first.shape),
          bias ? call.contiguous({bias_name, *bias}, dtype, {{count, n}}, dtype) : nullptr};
}

// A static scale or zero point.
const void* single(Call& call, const char* name, MaybeTensor tensor, bool expected, int32_t dtype,
                   const Format& format) {
  HUMMING_REQUIRE(tensor.has_value() == expected, name,
                  expected ? " must be a tensor of shape [1], got None" : " must be None, got a tensor",
                  " (format: ", format.describe(), ")");
  return expected ? call.contiguous({name, *tensor}, dtype, {{1}}, dtype) : nullptr;
}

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
                                    MaybeTensor w2_input_zero_point, MaybeTensor norm_weight, double norm_eps,
                                    MaybeTensor residual) {
  const Argument ids("topk_ids", topk_ids), first("w13", w13);
  const int64_t experts = expert_count(first), widest = kMaxFeatures >> gated;
  HUMMING_REQUIRE(hidden >= 1 && hidden <= kMaxFeatures && intermediate >= 1 && intermediate <= widest,
                  "hidden must be from 1 to ", kMaxFeatures, " and intermediate from 1 to ", widest, ", got ", hidden,
                  " and ", intermediate);
  const Format up = Format::decode(w13_format), down = Format::decode(w2_format);
  HUMMING_REQUIRE(up.dtype == down.dtype, "w13_format and w2_format must have the same 16-bit type, got (",
                  up.describe(), ") and (", down.describe(), ")");

  Call call(out, first, up);
  FusedMoeProblem problem{};
  problem.activation =
      checked_activation(function, int(gated ? Gating::kInterleaved : Gating::kNone), limit, alpha, beta);
  problem.w13 = checked_experts(call, first, {"w13_scale", w13_scale}, "w13_bias", w13_bias, w13_format, experts,
                                intermediate << gated, hidden);
  const Argument second("w2", w2);
  second.require(second.dtype, second.sizes, first, down);
  problem.w2 = checked_experts(call, second, {"w2_scale", w2_scale}, "w2_bias", w2_bias, w2_format, experts, hidden,
                               intermediate);

  problem.hidden.scales.data =
      static_cast<const float*>(single(call, "w2_input_scale", w2_input_scale, down.input.scale == InputScale::kStatic,
                                       aoti_torch_dtype_float32(), down));
  problem.hidden.zero_point = static_cast<const int32_t*>(
      single(call, "w2_input_zero_point", w2_input_zero_point, down.input.zero_point, aoti_torch_dtype_int32(), down));

  const InputArguments inputs({"x", x_tensor}, x_scale, x_zero_point, up, hidden, first);
  const Argument& x = inputs.x;
  const int64_t top_k = ids.sizes.empty() ? 1 : ids.sizes.back();
  check_routes(inputs.rows, top_k);
  problem.tokens = inputs.rows;
  problem.top_k = top_k;
  const Sizes tokens = x.sizes.first(x.sizes.size() - 1);
  HUMMING_REQUIRE(!ids.sizes.empty() && std::ranges::equal(ids.sizes.first(ids.sizes.size() - 1), tokens),
                  "topk_ids must have shape [..., top_k], with the leading dimensions of x, ", describe(tokens),
                  ", got ", describe(ids.sizes));
  problem.x = call.inputs(inputs);
  if (norm_weight) problem.x.norm = call.norm(*norm_weight, norm_eps, x, torch_dtype(up.dtype));
  const std::vector<int64_t> sizes = with_columns(x.sizes, hidden);  // Rows of 4-bit codes have another width.
  if (residual) std::tie(problem.residual, problem.residual_stride) = call.residual({"residual", *residual}, sizes);
  problem.topk_ids = call.integers(ids, ids.sizes);
  problem.topk_weights = call.floats({"topk_weights", topk_weights}, ids.sizes);
  problem.weight_on_input = weight_on_input;
  if (expert_map) {
    const Argument map("expert_map", *expert_map);
    problem.global_experts = vector_length(map, 1);
    problem.expert_map = call.int32s(map, problem.global_experts);
  }
  return call.run(problem, sizes, problem.tokens == 0, plan);
}

// ---- moe_gemm -------------------------------------------------------------------------------------------------

void moe_gemm(const Tensor& out_tensor, const Tensor& x_tensor, const Tensor& weight, const Tensor& weight_scale,
              MaybeTensor bias, int64_t format, int64_t n, int64_t k, MaybeTensor sorted_ids, MaybeTensor expert_ids,
              MaybeTensor num_tokens_padded, int64_t block_size, int64_t top_k, MaybeTensor expert_offsets,
              MaybeTensor expert_counts, MaybeTensor route_weights, int64_t expected_routes, int64_t plan,
              MaybeTensor x_scale, MaybeTensor x_zero_point) {
  const Argument out("out", out_tensor, Argument::kWrite), tiles("weight", weight);
  const bool indexed = sorted_ids || expert_ids || num_tokens_padded || block_size;
  const int forms = indexed + expert_offsets.has_value() + expert_counts.has_value();
  HUMMING_REQUIRE(forms == 1, "moe_gemm takes one of three routings, got ", forms,
                  ": sorted_ids with expert_ids, num_tokens_padded and block_size; expert_offsets; or expert_counts");
  HUMMING_REQUIRE(indexed || top_k == 1, "top_k must be 1 with expert_offsets or expert_counts, got ", top_k);
  HUMMING_REQUIRE(expected_routes >= 0, "expected_routes must be 0 or more, got ", expected_routes);

  const int64_t experts = expert_count(tiles);
  Call call(&out, tiles, Format::decode(format));
  ExpertGemmProblem problem{};
  problem.weights = checked_experts(call, tiles, {"weight_scale", weight_scale}, "bias", bias, format, experts, n, k);
  const InputArguments inputs({"x", x_tensor}, x_scale, x_zero_point, problem.weights.first.format, k, tiles);
  set_routes(problem, call, inputs, top_k, out, optional_argument("route_weights", route_weights));
  if (expected_routes) problem.expected_routes = std::min<int64_t>(expected_routes, problem.expected_routes);

  bool is_idle = problem.rows == 0;
  if (indexed) {
    HUMMING_REQUIRE(sorted_ids && expert_ids && num_tokens_padded,
                    "sorted_ids, expert_ids and num_tokens_padded must all be tensors, got None for ",
                    !sorted_ids ? "sorted_ids" : (!expert_ids ? "expert_ids" : "num_tokens_padded"));
    is_idle |= !set_indexed(problem, call, {"sorted_ids", *sorted_ids}, {"expert_ids", *expert_ids},
                            {"num_tokens_padded", *num_tokens_padded}, block_size);
  } else if (expert_offsets) {
    problem.form = ExpertForm::kContiguous;
    problem.layout = call.integers({"expert_offsets", *expert_offsets}, {{experts + 1}});
  } else {
    HUMMING_REQUIRE(problem.rows % experts == 0, "with expert_counts, x must have the same number of rows for each of ",
                    experts, " experts, got ", problem.rows, " in all");
    problem.form = ExpertForm::kMasked;
    problem.layout = call.integers({"expert_counts", *expert_counts}, {&experts, 1});
  }
  call.run(problem, out.sizes, is_idle, plan);
}

template <class Library>
void implement(Library& library) {
  using Fused = Twins<run_fused_moe>;
  library.impl("fused_moe", TORCH_BOX(&Fused::functional));
  library.impl("fused_moe.no_grad", TORCH_BOX(&Fused::functional));
  library.impl("fused_moe_out", TORCH_BOX(&Fused::into));
  library.impl("moe_gemm", TORCH_BOX(&moe_gemm));
}

}  // namespace

template struct Twins<run_fused_moe>;

void set_routes(ExpertGemmProblem& problem, Call& call, const InputArguments& inputs, int64_t top_k,
                const Argument& out, const std::optional<Argument>& route_weights) {
  check_routes(inputs.rows, top_k);
  const int64_t routes = inputs.rows * top_k, n = problem.weights.first.shape.n;
  problem.rows = inputs.rows;
  problem.top_k = top_k;
  problem.expected_routes = routes;
  problem.x = call.inputs(inputs);
  HUMMING_REQUIRE(out.sizes.back() == n && out.numel() / n == routes, "out must have ", routes, " rows of ", n, " (",
                  problem.rows, " rows of ", inputs.x.name, ", top_k = ", top_k, "), got shape ", describe(out.sizes));
  if (!route_weights) return;
  HUMMING_REQUIRE(!route_weights->sizes.empty() && route_weights->numel() == routes, route_weights->name, " must have ",
                  routes, " values, one for each row of out, got shape ", describe(route_weights->sizes));
  problem.route_weights = call.floats(*route_weights, route_weights->sizes);
}

bool set_indexed(ExpertGemmProblem& problem, Call& call, const Argument& sorted, const Argument& blocks,
                 const Argument& used, int64_t block_size) {
  HUMMING_REQUIRE(block_size >= 1 && block_size <= kMaxTokens, "block_size must be from 1 to ", kMaxTokens, ", got ",
                  block_size);
  problem.form = ExpertForm::kIndexed;
  problem.block_size = block_size;
  problem.sorted_length = vector_length(sorted, 0);
  problem.blocks = vector_length(blocks, problem.sorted_length / block_size);
  problem.sorted_routes = call.int32s(sorted, problem.sorted_length);
  problem.block_experts = call.int32s(blocks, problem.blocks);
  problem.used_length = call.int32s(used, 1);
  return problem.sorted_length > 0 && problem.blocks > 0;
}

#define FUSED_MOE_ARGUMENTS                                                                                    \
  "Tensor x, Tensor topk_weights, Tensor topk_ids, Tensor? expert_map, Tensor w13, Tensor w13_scale, "         \
  "Tensor? w13_bias, Tensor w2, Tensor w2_scale, Tensor? w2_bias, int w13_format, int w2_format, int hidden, " \
  "int intermediate, int function=1, bool gated=True, float limit=0., float alpha=0., float beta=0., "         \
  "bool weight_on_input=False, int plan=0, Tensor? x_scale=None, Tensor? x_zero_point=None, "                  \
  "Tensor? w2_input_scale=None, Tensor? w2_input_zero_point=None, Tensor? norm_weight=None, "                  \
  "float norm_eps=1e-6, Tensor? residual=None"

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
