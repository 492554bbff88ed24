// The operators marlin_linear, marlin_linear_out and marlin_experts, which read Marlin's tensors in place.
// humming/marlin gives them the signatures that Marlin's callers know.
#include "bindings/call.h"

namespace humming {
namespace {

constexpr int kAlignment = 16;

// vLLM's ScalarType, as its id packs it.
struct WeightType {
  const char* name;
  int exponent, mantissa, bias, nan;

  constexpr bool is_float() const { return exponent > 0; }
  constexpr int bits() const { return is_float() + exponent + mantissa; }
  constexpr bool has_zero_points() const { return !is_float() && bias == 0; }
  constexpr int64_t id() const {
    return exponent | mantissa << 8 | is_float() << 16 | bias << 17 | int64_t{is_float()} << 49 | int64_t{nan} << 50;
  }
};

constexpr WeightType kWeightTypes[] = {{"uint4b8", 0, 4, 8, 1},       {"uint8b128", 0, 8, 128, 1},
                                       {"uint4", 0, 4, 0, 1},         {"uint8", 0, 8, 0, 1},
                                       {"float8_e4m3fn", 4, 3, 0, 2}, {"float4_e2m1f", 2, 1, 0, 0}};

const WeightType& checked_type(int64_t id) {
  for (const WeightType& type : kWeightTypes) {
    if (type.id() == id) return type;
  }
  std::string known;
  for (const WeightType& type : kWeightTypes) known += concat(type.name, " (", type.id(), "), ");
  throw std::invalid_argument(concat("b_q_type must be one of ", known, "got ", id));
}

// Callers pass an absent tensor as None or as an empty one.
std::optional<Argument> present(const char* name, MaybeTensor tensor) {
  return tensor && tensor->numel() > 0 ? std::optional(Argument(name, *tensor)) : std::nullopt;
}

// The tensors of a weight, or of a stack of them, and the format that they imply.
class MarlinArguments {
 public:
  MarlinArguments(bool stacked, const Argument& a, const Tensor& codes, MaybeTensor bias, const Tensor& scales,
                  MaybeTensor global_scale, MaybeTensor zeros, MaybeTensor g_idx, MaybeTensor perm, int64_t type,
                  int64_t n, int64_t k, bool is_k_full, bool is_zp_float)
      : codes("b_q_weight", codes),
        stacked_(stacked),
        scales_("b_scales", scales),
        bias_(present("b_bias", bias)),
        global_scale_(present("global_scale", global_scale)),
        zeros_(present("b_zeros", zeros)),
        g_idx_(present("g_idx", g_idx)),
        perm_(present("perm", perm)) {
    HUMMING_REQUIRE(n >= 1 && n <= kMaxFeatures && k >= 1 && k <= kMaxFeatures && (n | k) % kBlockRows == 0,
                    "size_n and size_k must be multiples of 64, from 64 to ", kMaxFeatures, ", got ", n, " and ", k);
    shape_ = {int(n), int(k), int(ceil_div(k, kBlockK))};
    HUMMING_REQUIRE(a.dtype == aoti_torch_dtype_float16() || a.dtype == aoti_torch_dtype_bfloat16(),
                    "a must have dtype float16 or bfloat16, got ", describe_dtype(a.dtype));
    HUMMING_REQUIRE(a.sizes.size() == 2, "a must have shape [size_m, ", k, "], got ", describe(a.sizes));
    HUMMING_REQUIRE(
        scales_.sizes.size() == 2u + stacked && scales_.extent > 0 && scales_.sizes.end()[-2] <= kMaxFeatures,
        "b_scales must have shape [", stacked ? "experts, " : "", "groups, ", n, "], got ", describe(scales_.sizes));
    experts = stacked ? scales_.sizes[0] : 1;
    HUMMING_REQUIRE(experts <= kMaxExperts, "b_scales must have at most ", kMaxExperts, " experts, got ", experts);
    groups_ = scales_.sizes.end()[-2];
    HUMMING_REQUIRE(g_idx_.has_value() == perm_.has_value(), "act-order takes both g_idx and perm, got only ",
                    perm_ ? "perm" : "g_idx");
    find_format(checked_type(type), a.dtype, is_k_full, is_zp_float);
  }

  PackedWeight weight(Call& call) const {
    const int32_t int32 = aoti_torch_dtype_int32(), dtype = torch_dtype(format.dtype);
    const int64_t n = shape_.n, k = shape_.k;
    codes.require(int32, own({{experts, k / kLineColumns, n * format.bits / 2}}), codes, format);
    require_packed_memory(codes);
    call.read(codes);

    MarlinTensors rest{.groups = groups_};
    const bool is_tagged = format.scale_type == FloatType::kE4m3 && scales_.dtype == aoti_torch_dtype_float8_e4m3fn();
    const int32_t scale_dtype = is_tagged ? scales_.dtype : torch_dtype(format.scale_type);
    rest.scales = call.contiguous(scales_, scale_dtype, own({{experts, groups_, n}}), scale_dtype, kAlignment);
    if (zeros_) {
      const bool is_float = format.zero_point == ZeroPoint::kFloat;
      const int32_t zero_dtype = is_float ? dtype : int32;
      rest.zeros = call.contiguous(*zeros_, zero_dtype, own({{experts, groups_, is_float ? n : n * format.bits / 32}}),
                                   zero_dtype, kAlignment);
    }
    if (global_scale_) {
      HUMMING_REQUIRE(global_scale_->numel() == experts, "global_scale must have one value",
                      stacked_ ? " per expert" : "", ", ", experts, " in all, got shape ",
                      describe(global_scale_->sizes));
      rest.global_type = global_scale_->dtype == dtype ? format.dtype : FloatType::kFloat32;
      const int32_t global_dtype = torch_dtype(rest.global_type);
      rest.global_scale = call.contiguous(*global_scale_, global_dtype, global_scale_->sizes, global_dtype);
    }
    if (format.layout == Layout::kMarlinUneven) {
      rest.group_index = call.int32s(*g_idx_, k, kAlignment);
    } else if (g_idx_) {
      g_idx_->require(int32, {k}, codes, format);
    }
    const int32_t* order = perm_ ? call.int32s(*perm_, k, kAlignment) : nullptr;
    return {format, shape_, reinterpret_cast<const uint32_t*>(codes.data), nullptr, order, rest};
  }

  const void* bias(Call& call) const {
    const int32_t dtype = torch_dtype(format.dtype);
    return bias_ ? call.contiguous(*bias_, dtype, own({{experts, shape_.n}}), dtype, kAlignment) : nullptr;
  }

  const Argument codes;
  Format format{};
  int64_t experts;

 private:
  Sizes own(Sizes of_stack) const { return of_stack.subspan(!stacked_); }

  void find_format(const WeightType& type, int32_t dtype, bool is_k_full, bool is_zp_float) {
    format.bits = type.bits();
    format.exponent_bits = type.exponent;
    format.dtype = format.scale_type = dtype == aoti_torch_dtype_float16() ? FloatType::kFloat16 : FloatType::kBfloat16;
    format.reordered = perm_.has_value();
    format.group_size_n = 1;
    format.layout = perm_ && !is_k_full && groups_ > 1 ? Layout::kMarlinUneven : Layout::kMarlin;

    HUMMING_REQUIRE(zeros_.has_value() == type.has_zero_points(), "b_zeros must be ",
                    zeros_ ? "None or empty" : "given", " for b_q_type ", type.name, ", got ",
                    zeros_ ? "shape " + describe(zeros_->sizes) : "none", "; only uint4 and uint8 have zero points");
    if (zeros_) format.zero_point = is_zp_float ? ZeroPoint::kFloat : ZeroPoint::kInteger;
    HUMMING_REQUIRE(format.zero_point != ZeroPoint::kFloat || groups_ > 1,
                    "float zero points need groups of 32, 64 or 128 columns, got one group");

    const int size = shape_.k % groups_ ? 0 : shape_.k / groups_;
    if (format.layout == Layout::kMarlinUneven) {
      HUMMING_REQUIRE(!type.is_float() && !zeros_, "is_k_full=False needs b_q_type uint4b8 or uint8b128, got ",
                      type.name);
    } else if (type.is_float() && format.bits == 4) {
      HUMMING_REQUIRE(size == 16 || size == 32,
                      "b_scales must have a row for each 16 (NVFP4) or 32 (MXFP4) of size_k = ", shape_.k,
                      " columns, got ", groups_, " rows");
      HUMMING_REQUIRE(size == 16 || format.dtype == FloatType::kBfloat16,
                      "MXFP4 in Marlin's layout needs a of dtype bfloat16, got float16; Linear.from_marlin takes both");
      format.group_size = size;
      format.scale_type = size == 16 ? FloatType::kE4m3 : FloatType::kE8m0;
      if (size == 16) format.second_scale = SecondScale::kTensor;
    } else if (groups_ > 1) {
      HUMMING_REQUIRE(size == 32 || size == 64 || size == 128,
                      "b_scales must have one row, or one for each 32, 64 or 128 of size_k = ", shape_.k,
                      " columns, got ", groups_, " rows");
      format.group_size = size;
    }
    HUMMING_REQUIRE(global_scale_.has_value() == (format.second_scale == SecondScale::kTensor), "global_scale must be ",
                    global_scale_ ? "None or empty except for NVFP4, got a tensor" : "given for NVFP4, got none",
                    " (format: ", format.describe(), ")");
  }

  bool stacked_;
  Argument scales_;
  std::optional<Argument> bias_, global_scale_, zeros_, g_idx_, perm_;
  PackedShape shape_;
  int groups_;
};

std::optional<Tensor> run_linear(const Argument* out, const Tensor& a_tensor, const Tensor& codes, MaybeTensor bias,
                                 const Tensor& scales, MaybeTensor global_scale, MaybeTensor zeros, MaybeTensor g_idx,
                                 MaybeTensor perm, int64_t type, int64_t n, int64_t k, bool is_k_full, bool is_zp_float,
                                 int64_t plan) {
  const Argument a("a", a_tensor);
  const MarlinArguments given(false, a, codes, bias, scales, global_scale, zeros, g_idx, perm, type, n, k, is_k_full,
                              is_zp_float);
  const InputArguments inputs(a, std::nullopt, std::nullopt, given.format, k, given.codes);
  Call call(out, given.codes, given.format);
  GemmProblem problem{given.weight(call), int(inputs.rows), call.inputs(inputs), given.bias(call)};
  return call.run(problem, {{inputs.rows, n}}, inputs.rows == 0, plan);
}

void marlin_experts(const Tensor& out_tensor, const Tensor& a_tensor, const Tensor& codes, MaybeTensor bias,
                    const Tensor& scales, MaybeTensor global_scale, MaybeTensor zeros, const Tensor& sorted_ids,
                    const Tensor& expert_ids, const Tensor& num_tokens_padded, MaybeTensor topk_weights,
                    int64_t block_size, int64_t top_k, int64_t type, int64_t n, int64_t k, bool is_zp_float,
                    int64_t plan) {
  const Argument out("out", out_tensor, Argument::kWrite), a("a", a_tensor);
  const MarlinArguments given(true, a, codes, bias, scales, global_scale, zeros, std::nullopt, std::nullopt, type, n, k,
                              true, is_zp_float);
  const InputArguments inputs(a, std::nullopt, std::nullopt, given.format, k, given.codes);
  Call call(&out, given.codes, given.format);
  ExpertGemmProblem problem{};
  problem.weights = {given.weight(call), int(given.experts), 0, given.bias(call)};
  set_routes(problem, call, inputs, top_k, out, optional_argument("topk_weights", topk_weights));
  const bool has_blocks = set_indexed(problem, call, {"sorted_token_ids", sorted_ids}, {"expert_ids", expert_ids},
                                      {"num_tokens_past_padded", num_tokens_padded}, block_size);
  call.run(problem, out.sizes, inputs.rows == 0 || !has_blocks, plan);
}

template <class Library>
void implement(Library& library) {
  using Linear = Twins<run_linear>;
  library.impl("marlin_linear", TORCH_BOX(&Linear::functional));
  library.impl("marlin_linear.no_grad", TORCH_BOX(&Linear::functional));
  library.impl("marlin_linear_out", TORCH_BOX(&Linear::into));
  library.impl("marlin_experts", TORCH_BOX(&marlin_experts));
}

}  // namespace

template struct Twins<run_linear>;

#define MARLIN_WEIGHT "Tensor b_q_weight, Tensor? b_bias, Tensor b_scales, Tensor? global_scale, Tensor? b_zeros"
#define MARLIN_LINEAR                                                     \
  "Tensor a, " MARLIN_WEIGHT                                              \
  ", Tensor? g_idx, Tensor? perm, int b_q_type, int size_n, int size_k, " \
  "bool is_k_full=True, bool is_zp_float=False, int plan=0"

STABLE_TORCH_LIBRARY_FRAGMENT(humming, library) {
  library.def("marlin_linear(" MARLIN_LINEAR ") -> Tensor");
  library.def("marlin_linear.no_grad(" MARLIN_LINEAR ") -> Tensor");
  library.def("marlin_linear_out(Tensor(a!) out, " MARLIN_LINEAR ") -> ()");
  library.def(
      "marlin_experts(Tensor(a!) out, Tensor a, " MARLIN_WEIGHT
      ", Tensor sorted_token_ids, Tensor expert_ids, Tensor num_tokens_past_padded, Tensor? topk_weights, "
      "int block_size, int top_k, int b_q_type, int size_n, int size_k, bool is_zp_float=False, int plan=0) -> ()");
}
STABLE_TORCH_LIBRARY_IMPL(humming, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(humming, CUDA, library) { implement(library); }

}  // namespace humming
