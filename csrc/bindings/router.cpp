// The operator route.
#include <cfloat>
#include <cmath>
#include <tuple>

#include "bindings/call.h"

namespace humming {
namespace {

FloatType checked_dtype(const Argument& x, bool has_weight) {
  for (const FloatType type : {FloatType::kFloat16, FloatType::kBfloat16}) {
    if (x.dtype == torch_dtype(type)) return type;
  }
  HUMMING_REQUIRE(!has_weight, "with a weight, x must have dtype float16 or bfloat16, got ", describe_dtype(x.dtype));
  HUMMING_REQUIRE(x.dtype == aoti_torch_dtype_float32(),
                  "without a weight, x has the logits, and must have dtype float32, float16 or bfloat16, got ",
                  describe_dtype(x.dtype));
  return FloatType::kFloat32;
}

// The rule for so many logits, without its selection bias.
RouterRule checked_rule(int64_t logits, int64_t top_k, int64_t scoring, bool renormalize, double scale, int64_t groups,
                        int64_t top_groups, int64_t shared_slots, bool shared_gate) {
  const int64_t experts = logits - shared_gate;
  HUMMING_REQUIRE(experts >= 2 && experts <= kMaxRouterExperts, "a router must have 2 to ", kMaxRouterExperts,
                  " experts, got ", logits, shared_gate ? " logits, one of which is the shared gate's" : " logits");
  HUMMING_REQUIRE(scoring == int(Scoring::kSoftmax) || scoring == int(Scoring::kSigmoid),
                  "scoring must be 0 for softmax or 1 for sigmoid, got ", scoring);
  HUMMING_REQUIRE(std::abs(scale) <= FLT_MAX, "scale must be finite in float32, got ", scale);
  HUMMING_REQUIRE(groups >= 1 && groups <= kMaxRouterSlots && experts % groups == 0 && experts / groups >= 2,
                  "groups must be from 1 to ", kMaxRouterSlots, ", and divide the ", experts,
                  " experts into parts of at least 2, got ", groups);
  HUMMING_REQUIRE(top_groups >= 1 && top_groups <= groups, "top_groups must be from 1 to groups, ", groups, ", got ",
                  top_groups);
  const int64_t candidates = experts / groups * top_groups;
  HUMMING_REQUIRE(top_k >= 1 && top_k <= kMaxRouterSlots && top_k <= candidates, "top_k must be from 1 to ",
                  kMaxRouterSlots, ", and at most the ", candidates, " experts to choose from, got ", top_k);
  HUMMING_REQUIRE(shared_slots >= shared_gate && shared_slots <= kMaxRouterSlots, "shared_slots must be from ",
                  int(shared_gate), " to ", kMaxRouterSlots, shared_gate ? " with a shared_gate" : "", ", got ",
                  shared_slots);
  return {Scoring(scoring), int(experts), int(top_k),      renormalize,       float(scale),
          nullptr,          int(groups),  int(top_groups), int(shared_slots), shared_gate};
}

std::tuple<Tensor, Tensor, Tensor> route(const Tensor& x_tensor, MaybeTensor weight_tensor, MaybeTensor bias,
                                         int64_t top_k, int64_t scoring, bool renormalize, double scale,
                                         MaybeTensor selection_bias, int64_t groups, int64_t top_groups,
                                         int64_t shared_slots, bool shared_gate, MaybeTensor norm_weight,
                                         double norm_eps) {
  const Argument x("x", x_tensor);
  const std::optional<Argument> weight = optional_argument("weight", weight_tensor);
  HUMMING_REQUIRE(!x.sizes.empty(), "x must have shape [..., ", weight ? "hidden" : "logits", "], got []");
  HUMMING_REQUIRE(weight || (!bias && !norm_weight), "without a weight, x has the logits, and ",
                  bias ? "bias" : "norm_weight", " must be None, got a tensor");
  const int64_t columns = x.sizes.back();
  if (weight) {
    HUMMING_REQUIRE(weight->sizes.size() == 2 && weight->sizes[1] == columns, "weight must have shape [logits, ",
                    columns, "] for an x of shape ", describe(x.sizes), ", got ", describe(weight->sizes));
    HUMMING_REQUIRE(columns >= 1 && columns <= kMaxFeatures, "the hidden size must be from 1 to ", kMaxFeatures,
                    ", got ", columns);
  }
  const int64_t logits = weight ? weight->sizes[0] : columns;
  RouterProblem problem{
      checked_rule(logits, top_k, scoring, renormalize, scale, groups, top_groups, shared_slots, shared_gate)};
  RouterRule& rule = problem.rule;
  const int64_t tokens = x.numel() / columns;
  HUMMING_REQUIRE(tokens <= kMaxTokens / rule.slots(), "the rows of x times top_k and shared_slots together must be ",
                  "at most ", kMaxTokens, ", got ", tokens, " rows of ", rule.slots(), " slots");
  problem.tokens = tokens;
  problem.dtype = checked_dtype(x, weight.has_value());

  Call call(nullptr, x, std::nullopt);
  std::tie(problem.x, problem.x_stride) = call.rows(x);
  if (weight) {
    problem.hidden = columns;
    problem.weight = static_cast<const uint16_t*>(call.contiguous(*weight, x.dtype, weight->sizes, x.dtype, 16));
  }
  if (bias) problem.bias = call.floats({"bias", *bias}, {&logits, 1});
  if (selection_bias) rule.selection_bias = call.floats({"selection_bias", *selection_bias}, {{int64_t{rule.experts}}});
  if (norm_weight) problem.norm = call.norm(*norm_weight, norm_eps, x, x.dtype);

  const std::vector<int64_t> sizes = with_columns(x.sizes, rule.slots());
  const Tensor topk_weights = allocate(sizes, aoti_torch_dtype_float32(), x.device);
  const Tensor topk_ids = allocate(sizes, aoti_torch_dtype_int32(), x.device);
  const Tensor normalized = norm_weight ? allocate(x.sizes, x.dtype, x.device) : allocate({0}, x.dtype, x.device);
  problem.topk_weights = static_cast<float*>(topk_weights.mutable_data_ptr());
  problem.topk_ids = static_cast<int32_t*>(topk_ids.mutable_data_ptr());
  if (norm_weight) problem.normalized = static_cast<uint16_t*>(normalized.mutable_data_ptr());
  if (tokens > 0) call.launch(problem);
  return {topk_weights, topk_ids, normalized};
}

template <class Library>
void implement(Library& library) {
  library.impl("route", TORCH_BOX(&route));
  library.impl("route.no_grad", TORCH_BOX(&route));
}

}  // namespace

#define ROUTE_SCHEMA                                                                                           \
  "(Tensor x, Tensor? weight, Tensor? bias, int top_k, int scoring=0, bool renormalize=True, float scale=1., " \
  "Tensor? selection_bias=None, int groups=1, int top_groups=1, int shared_slots=0, bool shared_gate=False, "  \
  "Tensor? norm_weight=None, float norm_eps=1e-6) -> (Tensor, Tensor, Tensor)"

STABLE_TORCH_LIBRARY_FRAGMENT(humming, library) {
  library.def("route" ROUTE_SCHEMA);
  library.def("route.no_grad" ROUTE_SCHEMA);
}
STABLE_TORCH_LIBRARY_IMPL(humming, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(humming, CUDA, library) { implement(library); }

}  // namespace humming
