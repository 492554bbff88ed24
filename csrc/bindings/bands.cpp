#include "bindings/bands.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>

#include "bindings/passes.h"
#include "cpu/inputs.h"
#include "gemm/bands.h"
#include "launch/launch.h"
#include "planner/bands.h"

namespace humming {
namespace {

using torch::stable::detail::from;

// With fewer outputs than fill the GPU, cuBLAS splits K, and torch lets it add the parts in the outputs' type.
constexpr int64_t kLeastDirectOutputs = 1 << 21;

// Rows with adjacent columns, in memory that outlasts the call.
struct Matrix {
  const void* data;
  FloatType type;
  int64_t rows, columns, stride;

  Matrix slice(int64_t first_row, int64_t count) const {
    const int element_bytes = type == FloatType::kE4m3 ? 1 : 2;
    return {static_cast<const char*>(data) + first_row * stride * element_bytes, type, count, columns, stride};
  }
};

class BandedGemm {
 public:
  BandedGemm(const GemmProblem& problem, const Bands& bands, const Argument& weight)
      : p_(problem),
        shape_(p_.weight.shape),
        type_(band_operand_type(p_.weight.format)),
        bands_(bands),
        weight_(weight),
        scratch_(weight.device) {}

  // `has_fp8` says whether torch can multiply FP8 on this device.
  void run(bool has_fp8) {
    process_inputs();
    if (has_fp8 && can_multiply_codes()) return run_in_fp8();
    run_in_16_bits();
  }

 private:
  void run_in_fp8() {
    const Matrix x{p_.x.data, FloatType::kE4m3, p_.m, shape_.k, p_.x.stride};
    auto* band = static_cast<uint8_t*>(scratch_.bytes(size_t(bands_.rows) * shape_.k));
    auto* sums = static_cast<float*>(scratch_.bytes(sizeof(float) * bands_.tokens * bands_.rows));
    one_ = static_cast<float*>(scratch_.bytes(sizeof(float)));
    const int n = round_up(shape_.n, kCodeRun);

    for (int first_row = 0; first_row < n; first_row += bands_.rows) {
      const int rows = std::min(bands_.rows, n - first_row);
      run_job(CopyBandCodes{PackedSource(p_.weight), first_row, rows, band, one_}, weight_);
      multiply_through_sums(x, {band, FloatType::kE4m3, rows, shape_.k, shape_.k}, first_row, sums);
    }
  }

  void run_in_16_bits() {
    const Matrix x = input_matrix();
    const bool is_direct = can_store_directly();
    const int columns = round_up(x.columns, kBandRun), n = round_up(shape_.n, kBandRun);
    auto* band = static_cast<uint16_t*>(scratch_.bytes(sizeof(uint16_t) * bands_.rows * columns));
    void* sums = is_direct ? nullptr : scratch_.bytes(sizeof(float) * bands_.tokens * bands_.rows);

    for (int first_row = 0; first_row < n; first_row += bands_.rows) {
      const int rows = std::min(bands_.rows, n - first_row);
      run_job(DecodeBand{.source = p_.weight,
                         .count = 1,
                         .first_row = first_row,
                         .rows = rows,
                         .columns = columns,
                         .result = band,
                         .result_type = type_,
                         .leaves_factor = !is_direct},
              weight_);
      const Matrix decoded{band, type_, rows, x.columns, columns};
      if (is_direct) {
        multiply_into_outputs(x, decoded, first_row);
      } else {
        multiply_through_sums(x, decoded, first_row, static_cast<float*>(sums));
      }
    }
  }

  // Normalizes, rotates and quantizes, just as for a kernel. 4-bit activations end up widened.
  void process_inputs() {
    const Format& format = p_.weight.format;
    const bool is_ready = p_.x.quantized ? !p_.x.has_codes : format.input == InputFormat{} && !p_.x.norm.weight;
    if (is_ready) return;
    if (!weight_.device.is_cuda()) {
      processed_.emplace(format.input, format.dtype, Activation{}, p_.m, shape_.k, p_.x, parallel_for);
      p_.x = processed_->inputs();
    } else if constexpr (kWithCuda) {
      const CudaScope scope(weight_);
      const AllocateScratch allocate = [&](size_t bytes) { return scratch_.bytes(bytes); };
      p_.x = processed_inputs_cuda(p_, weight_.device.index, scope.stream(), allocate);
    }
  }

  // In FP8, cuBLAS refuses rows that do not begin and end at multiples of 16 bytes.
  bool can_multiply_codes() const {
    const bool is_aligned = (reinterpret_cast<uintptr_t>(p_.x.data) | p_.x.stride | shape_.k) % kCodeRun == 0;
    return has_bare_fp8_operands(p_.weight.format) && is_aligned && p_.x.stride >= shape_.k && p_.x.stride <= INT32_MAX;
  }

  // In 16 bits, it is fast only on rows that begin at multiples of 16 bytes.
  static bool suits_cublas(const void* data, int64_t stride, int columns) {
    const bool is_aligned = (reinterpret_cast<uintptr_t>(data) / sizeof(uint16_t) | stride | columns) % kBandRun == 0;
    return is_aligned && stride >= columns && stride <= INT32_MAX;
  }

  Matrix input_matrix() {
    const Format& format = p_.weight.format;
    if (!format.input.is_quantized() && !format.reordered && suits_cublas(p_.x.data, p_.x.stride, shape_.k)) {
      return {p_.x.data, type_, p_.m, shape_.k, p_.x.stride};
    }
    auto* staged = static_cast<uint16_t*>(scratch_.bytes(sizeof(uint16_t) * p_.m * shape_.padded_k()));
    run_job(StageBandInputs{p_.weight, p_.m, p_.x, staged}, weight_);
    return {staged, type_, p_.m, shape_.padded_k(), shape_.padded_k()};
  }

  // Whether torch's own rounding of the outputs is the only one, and the band's type has the range of every weight.
  bool can_store_directly() const {
    const Format& format = p_.weight.format;
    // Group scales are in the operands. Under rounded activations, all other scales follow the product.
    const bool has_only_group_scales = format.input.is_quantized() && format.input.group_size() && format.group_size &&
                                       format.second_scale == SecondScale::kNone;
    if (format.dtype != FloatType::kBfloat16 || (format.input.is_rounded() && !has_only_group_scales)) return false;
    if (!p_.activation.is_identity() || (p_.bias && p_.residual)) return false;
    const int last_rows = (shape_.n - 1) % bands_.rows + 1;
    return suits_cublas(p_.y, p_.y_stride, shape_.n) && int64_t{p_.m} * last_rows >= kLeastDirectOutputs;
  }

  void multiply_into_outputs(const Matrix& x, const Matrix& band, int first_row) const {
    const auto columns_of = [&](const void* data, int64_t stride) {
      return view({static_cast<const uint16_t*>(data) + first_row, type_, p_.m, band.rows, stride});
    };
    const Tensor y = columns_of(p_.y, p_.y_stride);
    std::optional<Tensor> addend;
    if (p_.bias) addend = view(static_cast<const uint16_t*>(p_.bias) + first_row, type_, {band.rows}, {1});
    if (p_.residual) addend = p_.residual == p_.y ? y : columns_of(p_.residual, p_.residual_stride);
    call("aten::linear", "out", view(x), view(band), addend,
         y);  // unlike addmm, it takes no Scalar, which the ABI lacks
  }

  void multiply_through_sums(const Matrix& x, const Matrix& band, int first_row, float* sums) const {
    const Tensor transposed = operand(view(band.data, band.type, {band.columns, band.rows}, {1, band.stride}));
    for (int first_token = 0; first_token < p_.m; first_token += bands_.tokens) {
      const int tokens = std::min(bands_.tokens, p_.m - first_token);
      const Tensor out = view({sums, FloatType::kFloat32, tokens, band.rows, band.rows});
      multiply(operand(view(x.slice(first_token, tokens))), transposed, band.type, out);
      run_job(FinishBand{p_, PackedSource(p_.weight), first_token, tokens, first_row, int(band.rows), sums}, weight_);
    }
  }

  // Only on a GPU does torch give float32 sums of 16-bit operands. The CPU widens FP8 ones in the same way.
  Tensor operand(const Tensor& narrow) const {
    if (weight_.device.is_cuda()) return narrow;
    return contiguous_copy({"operand", narrow}, weight_.device, aoti_torch_dtype_float32());
  }

  void multiply(const Tensor& left, const Tensor& right, FloatType type, const Tensor& sums) const {
    constexpr auto kSumType = torch::headeronly::ScalarType::Float;
    if (!weight_.device.is_cuda()) return call("aten::mm", "out", left, right, sums);
    if (type != FloatType::kE4m3) return call("aten::mm", "dtype_out", left, right, kSumType, sums);
    // Every GPU with FP8 takes one scale for each operand, whereas torch has scales of rows only for some.
    const Tensor one = view(one_, FloatType::kFloat32, {1}, {1});
    const std::optional<Tensor> none;
    call("aten::_scaled_mm", "out", left, right, one, one, none, none, std::optional(kSumType),
         /*use_fast_accum=*/false, sums);
  }

  Tensor view(const void* data, FloatType type, std::initializer_list<int64_t> sizes,
              std::initializer_list<int64_t> strides) const {
    const int32_t dtype = type == FloatType::kE4m3 ? aoti_torch_dtype_float8_e4m3fn() : torch_dtype(type);
    AtenTensorHandle handle;
    TORCH_ERROR_CODE_CHECK(aoti_torch_create_tensor_from_blob(const_cast<void*>(data), sizes.size(), sizes.begin(),
                                                              strides.begin(), 0, dtype, weight_.device.type,
                                                              weight_.device.index, &handle));
    return Tensor(handle);
  }

  Tensor view(const Matrix& matrix) const {
    return view(matrix.data, matrix.type, {matrix.rows, matrix.columns}, {matrix.stride, 1});
  }

  // Calls an operator of torch that returns its `out`.
  template <class... Arguments>
  static void call(const char* name, const char* overload, const Arguments&... arguments) {
    StableIValue stack[] = {from(arguments)...};
    if (torch_call_dispatcher(name, overload, stack, TORCH_ABI_VERSION)) {
      // The stable ABI does not pass torch's own exception on.
      throw std::runtime_error(concat("torch's ", name, " failed on a decoded band. It needs free memory, and a call ",
                                      "outside a CUDA graph before one is captured"));
    }
    torch::stable::detail::to<Tensor>(stack[0]);  // releases the result
  }

  GemmProblem p_;
  const PackedShape shape_;
  const FloatType type_;
  const Bands bands_;
  const Argument& weight_;
  Temporaries scratch_;
  std::optional<ProcessedInputs> processed_;  // on the CPU
  float* one_ = nullptr;                      // in FP8, the scale that torch gets
};

int arch_of(const Argument& weight) {
  if (!weight.device.is_cuda()) return 0;
  const CudaScope scope(weight);
  if constexpr (kWithCuda) return profile_of(weight.device.index).arch;
  return 0;
}

}  // namespace

bool gemm_by_bands(const GemmProblem& problem, int64_t plan, const Argument& weight) {
  // The CPU ignores every plan but one that asks for bands.
  if (!may_use_bands(weight.device.is_cuda() ? problem.m : 0, plan)) return false;
  const PackedShape& shape = problem.weight.shape;
  const GemmShape product{problem.weight.format, problem.m, shape.row_blocks(), shape.k_blocks};
  const int arch = arch_of(weight);
  const std::optional<Bands> bands = plan_bands(product, arch, Plan::decode(plan));
  if (bands) BandedGemm(problem, *bands, weight).run(arch == 0 || arch >= 89);
  return bands.has_value();
}

}  // namespace humming
