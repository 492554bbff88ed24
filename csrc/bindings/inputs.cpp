// The checks on activations, and the operator quantize_activations.
#include "bindings/inputs.h"

#include <torch/csrc/stable/ops.h>

#include <cfloat>
#include <tuple>

#include "cpu/inputs.h"

namespace humming {
namespace {

// Of activations that are ready for the product.
int32_t input_dtype(const Format& format) {
  if (format.input.type == InputType::kInt8) return aoti_torch_dtype_int8();
  if (format.input.type == InputType::kE4m3) return aoti_torch_dtype_float8_e4m3fn();
  return format.input.type == InputType::kE5m2 ? aoti_torch_dtype_float8_e5m2() : torch_dtype(format.dtype);
}

std::vector<int64_t> with_columns(Sizes sizes, int64_t columns) {
  std::vector<int64_t> result(sizes.begin(), sizes.end());
  result.back() = columns;
  return result;
}

std::vector<int64_t> scale_sizes(const InputFormat& format, Sizes x_sizes, int64_t k) {
  if (!format.is_quantized() || format.has_one_scale()) return {format.is_quantized()};
  return with_columns(x_sizes, format.groups(k));
}

// A single value may also come without dimensions.
void require_one(const Argument& tensor, int32_t dtype, const Argument& x, const Format& format) {
  tensor.sizes.empty() ? tensor.require(dtype, tensor.sizes, x, format) : tensor.require(dtype, {1}, x, format);
}

std::tuple<Tensor, Tensor> quantize_activations(const Tensor& x, int64_t format_code,
                                                const std::optional<Tensor>& x_scale,
                                                const std::optional<Tensor>& x_zero_point, int64_t function,
                                                int64_t gating, double limit, double alpha, double beta) {
  const Format format = Format::decode(format_code);
  const Activation activation = checked_activation(function, gating, limit, alpha, beta);
  const Argument source("x", x);
  source.require(torch_dtype(format.dtype), source.sizes, source, format);
  const int parts = activation.gating == Gating::kNone ? 1 : 2;
  HUMMING_REQUIRE(!source.sizes.empty() && source.sizes.back() % parts == 0, "x must have shape [..., ",
                  parts == 1 ? "k" : "2 * k", "], got ", describe(source.sizes));
  const int64_t k = source.sizes.back() / parts;
  check_columns(format.input, k);
  const InputArguments arguments(x, x_scale, x_zero_point, format, parts * k, source);

  const Tensor result = allocate(with_columns(source.sizes, k), input_dtype(format), source.device);
  const Tensor scales = allocate(scale_sizes(format.input, source.sizes, k), aoti_torch_dtype_float32(), source.device);
  if (arguments.scale) copy(scales.get(), arguments.scale->handle);
  if (arguments.rows == 0) {
    if (format.input.scale == InputScale::kTensor) torch::stable::fill_(scales, dynamic_scale(format.input, 0));
    return {result, scales};
  }

  Temporaries temporaries(source.device);
  const InputScales written{static_cast<float*>(scales.mutable_data_ptr()),
                            format.input.has_one_scale() ? 0 : format.input.groups(k), format.input.group_size() != 0};
  const InputPass pass{format.input,
                       format.dtype,
                       activation,
                       int(arguments.rows),
                       int(k),
                       arguments.resolve(temporaries),
                       result.mutable_data_ptr(),
                       k,
                       int(k),
                       written};
  if (!source.device.is_cuda()) {
    process_inputs_cpu(pass, parallel_for);
  } else {
    const CudaScope scope(source);
    if constexpr (kWithCuda) {
      process_inputs_cuda(pass, source.device.index, scope.stream(),
                          [&](size_t bytes) { return temporaries.bytes(bytes); });
    }
  }
  return {result, scales};
}

}  // namespace

InputArguments::InputArguments(const Tensor& x_tensor, const std::optional<Tensor>& scale_tensor,
                               const std::optional<Tensor>& zero_point_tensor, const Format& format, int64_t columns,
                               const Argument& on_device_of)
    : x("x", x_tensor) {
  const InputFormat& input = format.input;
  HUMMING_REQUIRE(!x.sizes.empty() && x.sizes.back() == columns, "x must have shape [..., ", columns, "], got ",
                  describe(x.sizes));
  const int32_t half = torch_dtype(format.dtype);
  quantized = input.is_quantized() && x.dtype != half;
  HUMMING_REQUIRE(!quantized || x.dtype == input_dtype(format), "x must have dtype ", describe_dtype(half), " or ",
                  describe_dtype(input_dtype(format)), ", got ", describe_dtype(x.dtype),
                  " (format: ", format.describe(), ")");
  x.require(quantized ? x.dtype : half, x.sizes, on_device_of, format);
  rows = x_tensor.numel() / columns;
  HUMMING_REQUIRE(rows <= kMaxTokens, "x must have at most ", kMaxTokens, " rows, got ", rows);

  has_row_scales_ = quantized && !input.has_one_scale();
  if (quantized || input.scale == InputScale::kStatic) {
    HUMMING_REQUIRE(scale_tensor, "x_scale must be a float32 tensor of shape ",
                    describe(scale_sizes(input, x.sizes, columns)), " for an x of dtype ", describe_dtype(x.dtype),
                    ", got None (format: ", format.describe(), ")");
    scale.emplace("x_scale", *scale_tensor);
    const int32_t float32 = aoti_torch_dtype_float32();
    has_row_scales_ ? scale->require(float32, scale_sizes(input, x.sizes, columns), x, format)
                    : require_one(*scale, float32, x, format);
  } else {
    HUMMING_REQUIRE(!scale_tensor, "x_scale must be None for a 16-bit x without a static scale, got a tensor (format: ",
                    format.describe(), ")");
  }
  HUMMING_REQUIRE(zero_point_tensor.has_value() == input.zero_point, "x_zero_point must be ",
                  input.zero_point ? "an int32 tensor of shape [1], got None" : "None, got a tensor",
                  " (format: ", format.describe(), ")");
  if (input.zero_point)
    require_one(zero_point.emplace("x_zero_point", *zero_point_tensor), aoti_torch_dtype_int32(), x, format);
}

Inputs InputArguments::resolve(Temporaries& temporaries) const {
  const std::optional<int64_t> stride = row_stride(x);
  Inputs inputs{stride ? x.data : temporaries.copy_of(x), stride.value_or(x.sizes.back()), quantized};
  if (zero_point) inputs.zero_point = reinterpret_cast<const int32_t*>(zero_point->data);
  if (scale) inputs.scales.data = reinterpret_cast<const float*>(scale->data);
  if (!has_row_scales_) return inputs;

  const int64_t groups = scale->sizes.back();
  if (const std::optional<int64_t> scale_stride = leading_stride(*scale)) {
    inputs.scales = {inputs.scales.data, *scale_stride, groups > 1 ? scale->strides.back() : 0};
  } else {
    inputs.scales = {static_cast<const float*>(temporaries.copy_of(*scale)), groups, groups > 1};
  }
  return inputs;
}

Activation checked_activation(int64_t function, int64_t gating, double limit, double alpha, double beta) {
  HUMMING_REQUIRE(function >= 0 && function <= int(ActivationKind::kSitu), "function must be from 0 to ",
                  int(ActivationKind::kSitu), ", got ", function);
  HUMMING_REQUIRE(gating >= 0 && gating <= 2, "gating must be 0 to 2 (none, halves, interleaved), got ", gating);
  const auto kind = ActivationKind(function);
  HUMMING_REQUIRE(gating || kind < ActivationKind::kClampedSilu, "function ", function,
                  " is always gated, got no gating");
  const auto require = [function](const char* name, double value, double lowest) {
    HUMMING_REQUIRE(value >= lowest && value <= FLT_MAX, name, " of function ", function, " must be ",
                    lowest > 0 ? "positive and " : "", "finite in float32, got ", value);
  };
  const bool is_situ = kind == ActivationKind::kSitu, is_clamped = kind == ActivationKind::kClampedSilu;
  require("limit", limit, is_clamped || kind == ActivationKind::kCappedSilu ? FLT_MIN : -FLT_MAX);
  require("alpha", alpha, is_clamped || is_situ ? FLT_MIN : -FLT_MAX);
  require("beta", beta, is_situ && beta != 0 ? FLT_MIN : -FLT_MAX);
  return {kind, Gating(gating), float(limit), float(alpha), float(beta)};
}

STABLE_TORCH_LIBRARY_FRAGMENT(humming, library) {
  library.def(
      "quantize_activations(Tensor x, int format, Tensor? x_scale=None, Tensor? x_zero_point=None, int function=0, "
      "int gating=0, float limit=0., float alpha=0., float beta=0.) -> (Tensor, Tensor)");
}
STABLE_TORCH_LIBRARY_IMPL(humming, CPU, library) {
  library.impl("quantize_activations", TORCH_BOX(&quantize_activations));
}
STABLE_TORCH_LIBRARY_IMPL(humming, CUDA, library) {
  library.impl("quantize_activations", TORCH_BOX(&quantize_activations));
}

}  // namespace humming
