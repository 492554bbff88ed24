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

  void run() {
    process_inputs();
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

 private:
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

  // cuBLAS is fast only on rows that begin at multiples of 16 bytes.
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
    const Tensor transposed = operand(view(band.data, type_, {band.columns, band.rows}, {1, band.stride}));
    for (int first_token = 0; first_token < p_.m; first_token += bands_.tokens) {
      const int tokens = std::min(bands_.tokens, p_.m - first_token);
      const uint16_t* first = static_cast<const uint16_t*>(x.data) + first_token * x.stride;
      const Tensor inputs = operand(view({first, type_, tokens, x.columns, x.stride}));
      const Tensor out = view({sums, FloatType::kFloat32, tokens, band.rows, band.rows});
      if (weight_.device.is_cuda()) {
        call("aten::mm", "dtype_out", inputs, transposed, torch::headeronly::ScalarType::Float, out);
      } else {
        call("aten::mm", "out", inputs, transposed, out);
      }
      run_job(FinishBand{p_, PackedSource(p_.weight), first_token, tokens, first_row, int(band.rows), sums}, weight_);
    }
  }

  // Only on a GPU does torch give float32 sums of 16-bit operands.
  Tensor operand(const Tensor& halves) const {
    if (weight_.device.is_cuda()) return halves;
    return contiguous_copy({"operand", halves}, weight_.device, aoti_torch_dtype_float32());
  }

  Tensor view(const void* data, FloatType type, std::initializer_list<int64_t> sizes,
              std::initializer_list<int64_t> strides) const {
    AtenTensorHandle handle;
    TORCH_ERROR_CODE_CHECK(aoti_torch_create_tensor_from_blob(const_cast<void*>(data), sizes.size(), sizes.begin(),
                                                              strides.begin(), 0, torch_dtype(type),
                                                              weight_.device.type, weight_.device.index, &handle));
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
  const std::optional<Bands> bands = plan_bands(product, arch_of(weight), Plan::decode(plan));
  if (bands) BandedGemm(problem, *bands, weight).run();
  return bands.has_value();
}

}  // namespace humming
