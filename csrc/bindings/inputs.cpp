// The checks on activations, and the operators quantize_activations and quantize_activations_out.
#include "bindings/inputs.h"

#include <torch/csrc/stable/ops.h>

#include <cfloat>
#include <tuple>

#include "cpu/inputs.h"
#include "launch/launch.h"
#include "quant/fp4.h"

namespace humming {
namespace {

// Of activations that are ready for the product.
int32_t input_dtype(const Format& format) {
  if (format.input.is_fp4()) return aoti_torch_dtype_uint8();
  if (format.input.type == InputType::kInt8) return aoti_torch_dtype_int8();
  if (format.input.type == InputType::kE4m3) return aoti_torch_dtype_float8_e4m3fn();
  return format.input.type == InputType::kE5m2 ? aoti_torch_dtype_float8_e5m2() : torch_dtype(format.dtype);
}

// The length of their rows.
int64_t input_width(const InputFormat& format, int64_t k) { return format.is_fp4() ? Fp4Row(format, k).bytes : k; }

// MXFP4's rows hold all of its scales.
bool has_float_scales(const InputFormat& format) { return format.is_rounded() && format.type != InputType::kMxfp4; }

std::vector<int64_t> scale_sizes(const InputFormat& format, Sizes x_sizes, int64_t k) {
  if (!has_float_scales(format) || format.has_one_scale()) return {has_float_scales(format)};
  return with_columns(x_sizes, format.groups(k));
}

// A single value may also come without dimensions.
void require_one(const Argument& tensor, int32_t dtype, const Argument& x, const Format& format) {
  tensor.sizes.empty() ? tensor.require(dtype, tensor.sizes, x, format) : tensor.require(dtype, {1}, x, format);
}

// The checked inputs of one pass.
class Pass {
 public:
  Pass(const Tensor& x, int64_t format_code, const std::optional<Tensor>& x_scale,
       const std::optional<Tensor>& x_zero_point, const Activation& activation)
      : format(Format::decode(format_code)),
        source("x", x),
        k(checked_columns(format, source, activation)),
        arguments(source, x_scale, x_zero_point, format, source.sizes.back(), source),
        activation_(activation) {}

  // There must be rows.
  void run(void* result, int64_t result_stride, InputScales scales, const int32_t* used_rows) const {
    Temporaries temporaries(source.device);
    const bool writes_codes = format.input.is_fp4();
    const InputPass pass{.format = format.input,
                         .dtype = format.dtype,
                         .activation = activation_,
                         .rows = int(arguments.rows),
                         .columns = int(k),
                         .x = arguments.resolve(temporaries),
                         .result = result,
                         .result_stride = result_stride,
                         .padded_columns = int(writes_codes ? round_up(k, kBlockK) : k),
                         .scales = scales,
                         .used_rows = used_rows,
                         .writes_codes = writes_codes};
    if (!source.device.is_cuda()) return process_inputs_cpu(pass, parallel_for);
    const CudaScope scope(source);
    if constexpr (kWithCuda) {
      process_inputs_cuda(pass, source.device.index, scope.stream(),
                          [&](size_t bytes) { return temporaries.bytes(bytes); });
    }
  }

  const Format format;
  const Argument source;
  const int64_t k;
  const InputArguments arguments;

 private:
  static int64_t checked_columns(const Format& format, const Argument& x, const Activation& activation) {
    x.require(torch_dtype(format.dtype), x.sizes, x, format);
    const int parts = activation.gating == Gating::kNone ? 1 : 2;
    HUMMING_REQUIRE(!x.sizes.empty() && x.sizes.back() % parts == 0, "x must have shape [..., ",
                    parts == 1 ? "k" : "2 * k", "], got ", describe(x.sizes));
    check_columns(format.input, x.sizes.back() / parts);
    return x.sizes.back() / parts;
  }

  const Activation activation_;
};

std::tuple<Tensor, Tensor> quantize_activations(const Tensor& x, int64_t format_code,
                                                const std::optional<Tensor>& x_scale,
                                                const std::optional<Tensor>& x_zero_point, int64_t function,
                                                int64_t gating, double limit, double alpha, double beta) {
  const Pass pass(x, format_code, x_scale, x_zero_point, checked_activation(function, gating, limit, alpha, beta));
  const InputFormat& input = pass.format.input;
  const Argument& source = pass.source;
  const int64_t width = input_width(input, pass.k);
  const Tensor result = allocate(with_columns(source.sizes, width), input_dtype(pass.format), source.device);
  const Tensor scales = allocate(scale_sizes(input, source.sizes, pass.k), aoti_torch_dtype_float32(), source.device);
  if (pass.arguments.scale) copy(scales.get(), pass.arguments.scale->handle);
  if (pass.arguments.rows > 0) {
    const InputScales written{static_cast<float*>(scales.mutable_data_ptr()),
                              input.has_one_scale() ? 0 : input.groups(pass.k), input.group_size() != 0};
    pass.run(result.mutable_data_ptr(), width, written, nullptr);
  } else if (input.scale == InputScale::kTensor) {
    torch::stable::fill_(scales, dynamic_scale(input, 0));
  }
  return {result, scales};
}

void require_all_apart(const Argument& out, std::initializer_list<std::optional<Argument>> others) {
  require_apart_from_itself(out);
  for (const std::optional<Argument>& other : others) {
    if (other) require_apart(out, *other);
  }
}

void quantize_activations_out(const Tensor& out_tensor, const std::optional<Tensor>& out_scale, const Tensor& x,
                              int64_t format_code, const std::optional<Tensor>& x_scale,
                              const std::optional<Tensor>& x_zero_point, int64_t function, int64_t gating, double limit,
                              double alpha, double beta, const std::optional<Tensor>& used_rows) {
  const Argument out("out", out_tensor, Argument::kWrite);  // first: this may move a lazily copied storage
  std::optional<Argument> scales, count;
  if (out_scale) scales.emplace("out_scale", *out_scale, Argument::kWrite);
  const Pass pass(x, format_code, x_scale, x_zero_point, checked_activation(function, gating, limit, alpha, beta));
  const Format& format = pass.format;
  const Argument& source = pass.source;
  HUMMING_REQUIRE(source.sizes.size() == 2, "x must have 2 dimensions, got shape ", describe(source.sizes));
  out.require(input_dtype(format), with_columns(source.sizes, input_width(format.input, pass.k)), source, format);
  if (used_rows) require_one(count.emplace("used_rows", *used_rows), aoti_torch_dtype_int32(), source, format);

  const bool is_dynamic = has_float_scales(format.input) && format.input.scale != InputScale::kStatic;
  HUMMING_REQUIRE(scales.has_value() == is_dynamic, "out_scale must be ",
                  is_dynamic ? "a float32 tensor, got None" : "None, got a tensor", " (format: ", format.describe(),
                  ")");
  InputScales written{};
  if (scales) {
    scales->require(aoti_torch_dtype_float32(), scale_sizes(format.input, source.sizes, pass.k), source, format);
    require_all_apart(*scales, {source, count});
    written.data = reinterpret_cast<const float*>(scales->data);
    if (!format.input.has_one_scale()) written.row_stride = scales->strides[0];
    if (format.input.group_size()) written.group_stride = scales->strides[1];
  }
  require_all_apart(out, {source, count, scales, pass.arguments.scale, pass.arguments.zero_point});
  if (pass.arguments.rows == 0) return;
  const std::optional<int64_t> stride = row_stride(out);
  HUMMING_REQUIRE(stride, "out must have adjacent columns, got strides ", describe(out.strides));
  pass.run(out.data, *stride, written, count ? reinterpret_cast<const int32_t*>(count->data) : nullptr);
}

template <class Library>
void implement(Library& library) {
  library.impl("quantize_activations", TORCH_BOX(&quantize_activations));
  library.impl("quantize_activations_out", TORCH_BOX(&quantize_activations_out));
}

}  // namespace

InputArguments::InputArguments(const Argument& given, const std::optional<Tensor>& scale_tensor,
                               const std::optional<Tensor>& zero_point_tensor, const Format& format, int64_t columns,
                               const Argument& on_device_of)
    : x(given), format_(format.input), dtype_(format.dtype), columns_(columns) {
  const InputFormat& input = format.input;
  const int32_t half = torch_dtype(format.dtype);
  quantized = input.is_rounded() && x.dtype != half;
  const int64_t width = x.dtype == input_dtype(format) ? input_width(input, columns) : columns;
  HUMMING_REQUIRE(!x.sizes.empty() && x.sizes.back() == width, x.name, " must have shape [..., ", width, "], got ",
                  describe(x.sizes));
  HUMMING_REQUIRE(!quantized || x.dtype == input_dtype(format), "x must have dtype ", describe_dtype(half), " or ",
                  describe_dtype(input_dtype(format)), ", got ", describe_dtype(x.dtype),
                  " (format: ", format.describe(), ")");
  x.require(quantized ? x.dtype : half, x.sizes, on_device_of, format);
  rows = x.numel() / width;
  HUMMING_REQUIRE(rows <= kMaxTokens, x.name, " must have at most ", kMaxTokens, " rows, got ", rows);

  has_row_scales_ = quantized && has_float_scales(input) && !input.has_one_scale();
  if (has_float_scales(input) && (quantized || input.scale == InputScale::kStatic)) {
    HUMMING_REQUIRE(scale_tensor, "x_scale must be a float32 tensor of shape ",
                    describe(scale_sizes(input, x.sizes, columns)), " for an x of dtype ", describe_dtype(x.dtype),
                    ", got None (format: ", format.describe(), ")");
    scale.emplace("x_scale", *scale_tensor);
    const int32_t float32 = aoti_torch_dtype_float32();
    has_row_scales_ ? scale->require(float32, scale_sizes(input, x.sizes, columns), x, format)
                    : require_one(*scale, float32, x, format);
  } else {
    HUMMING_REQUIRE(!scale_tensor, "x_scale must be None for ",
                    quantized ? "MXFP4" : "a 16-bit x without a static scale",
                    ", got a tensor (format: ", format.describe(), ")");
  }
  HUMMING_REQUIRE(zero_point_tensor.has_value() == input.zero_point, "x_zero_point must be ",
                  input.zero_point ? "an int32 tensor of shape [1], got None" : "None, got a tensor",
                  " (format: ", format.describe(), ")");
  if (input.zero_point)
    require_one(zero_point.emplace("x_zero_point", *zero_point_tensor), aoti_torch_dtype_int32(), x, format);
}

Inputs InputArguments::resolve(Temporaries& temporaries) const {
  const Inputs inputs = in_place(temporaries);
  return inputs.has_codes && !x.device.is_cuda() ? widened(inputs, temporaries) : inputs;
}

Inputs InputArguments::in_place(Temporaries& temporaries) const {
  const bool has_codes = quantized && format_.is_fp4();
  std::optional<int64_t> stride = row_stride(x);
  if (has_codes && stride && (x.misalignment(16) || *stride % 16 || *stride < x.sizes.back() || *stride > UINT32_MAX)) {
    stride.reset();
  }
  Inputs inputs{stride ? x.data : temporaries.copy_of(x), stride.value_or(x.sizes.back()), quantized};
  inputs.has_codes = has_codes;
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

// The CPU's products read 4-bit activations only in this form.
Inputs InputArguments::widened(const Inputs& codes, Temporaries& temporaries) const {
  InputPass pass{.format = format_,
                 .dtype = dtype_,
                 .rows = int(rows),
                 .columns = columns_,
                 .x = codes,
                 .result = temporaries.bytes(rows * columns_ * sizeof(uint16_t)),
                 .result_stride = columns_,
                 .padded_columns = columns_,
                 .scales = codes.scales};
  if (pass.scales_fp4_tokens()) pass.scales = {static_cast<float*>(temporaries.bytes(rows * sizeof(float))), 1};
  process_inputs_cpu(pass, parallel_for);
  return {pass.result, columns_, true, pass.scales};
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
  library.def(
      "quantize_activations_out(Tensor(a!) out, Tensor(b!)? out_scale, Tensor x, int format, Tensor? x_scale=None, "
      "Tensor? x_zero_point=None, int function=0, int gating=0, float limit=0., float alpha=0., float beta=0., "
      "Tensor? used_rows=None) -> ()");
}
STABLE_TORCH_LIBRARY_IMPL(humming, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(humming, CUDA, library) { implement(library); }

}  // namespace humming
