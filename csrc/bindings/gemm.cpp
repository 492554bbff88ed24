// The operators gemm and gemm_out. A small GEMM takes less time on the GPU than its call does on the host, so the
// usual path builds no string and calls no other operator than the allocation.
#include "gemm/gemm.h"

#include <algorithm>
#include <vector>

#include "bindings/arguments.h"
#include "cpu/gemm.h"

namespace humming {
namespace {

constexpr int64_t kElementBytes = 2;

// The stride between rows, if the tensor is a matrix with adjacent columns once its leading dimensions are merged.
std::optional<int64_t> row_stride(const Argument& tensor) {
  if (tensor.sizes.back() != 1 && tensor.strides.back() != 1) return std::nullopt;
  int64_t stride = tensor.sizes.back(), rows = 1;
  for (size_t dim = tensor.sizes.size() - 1; dim-- > 0; rows *= tensor.sizes[dim]) {
    if (tensor.sizes[dim] == 1) continue;
    if (rows == 1) stride = tensor.strides[dim];
    if (tensor.strides[dim] != stride * rows) return std::nullopt;
  }
  return stride;
}

// True unless each dimension steps over everything that those with smaller strides cover.
bool may_overlap_itself(const Argument& tensor) {
  for (size_t dim = 0; dim < tensor.sizes.size(); ++dim) {
    int64_t covered = 0;
    for (size_t other = 0; other < tensor.sizes.size(); ++other) {
      if (other != dim && tensor.strides[other] <= tensor.strides[dim]) {
        covered += (tensor.sizes[other] - 1) * tensor.strides[other];
      }
    }
    if (tensor.sizes[dim] > 1 && tensor.strides[dim] <= covered) return true;
  }
  return false;
}

bool may_overlap(const Argument& out, const Argument& input) {
  if (out.data >= input.data + input.extent || input.data >= out.data + out.extent) return false;
  // Different columns of one buffer interleave without touching.
  const std::optional<int64_t> stride = row_stride(out);
  if (input.dtype != out.dtype || !stride || stride != row_stride(input)) return true;
  const int64_t pitch = *stride * kElementBytes, offset = ((out.data - input.data) % pitch + pitch) % pitch;
  return offset < input.sizes.back() * kElementBytes || offset + out.sizes.back() * kElementBytes > pitch;
}

// The checked inputs of one call.
class Call {
 public:
  Call(const Tensor& x, const Tensor& weight, const Tensor& weight_scale, const std::optional<Tensor>& bias,
       int64_t format, int64_t n, int64_t k)
      : x_("x", x),
        slots_("weight", weight),
        tables_("weight_scale", weight_scale),
        weight_(checked_packed_weight(slots_, tables_, format, n, k)),
        out_sizes_(x_.sizes.begin(), x_.sizes.end()) {
    HUMMING_REQUIRE(!x_.sizes.empty() && x_.sizes.back() == k, "x must have shape [..., ", k, "], got ",
                    describe(x_.sizes));
    x_.require(torch_dtype(weight_.format.dtype), x_.sizes, slots_, weight_.format);
    if (bias) bias_.emplace("bias", *bias).require(x_.dtype, {n}, slots_, weight_.format);
    m_ = x.numel() / k;
    HUMMING_REQUIRE(m_ <= kMaxTokens, "x must have at most ", kMaxTokens, " rows, got ", m_);
    out_sizes_.back() = n;
  }

  Tensor run(int64_t plan) const {
    Tensor y = allocate(out_sizes_, x_.dtype, x_.device);
    if (m_ > 0) multiply(y.mutable_data_ptr(), weight_.shape.n, plan);
    return y;
  }

  void run_into(const Argument& out, int64_t plan) const {
    out.require(x_.dtype, out_sizes_, x_, weight_.format);
    if (m_ == 0) return;
    HUMMING_REQUIRE(!may_overlap_itself(out), "out must not overlap itself, got shape ", describe(out.sizes),
                    " with strides ", describe(out.strides));
    for (const Argument* input : {&x_, &slots_, &tables_, bias_ ? &*bias_ : nullptr}) {
      HUMMING_REQUIRE(!input || !may_overlap(out, *input), "out must not overlap ", input->name,
                      ", got views of the same memory");
    }
    if (const auto stride = row_stride(out)) return multiply(out.data, *stride, plan);
    copy(out.handle, run(plan).get());
  }

 private:
  void multiply(void* y, int64_t y_stride, int64_t plan) const {
    std::vector<Tensor> temporaries;  // torch's allocator reuses their memory only for later work on this stream
    const auto copy_of = [&](const Argument& tensor) {
      return temporaries.emplace_back(contiguous_copy(tensor, x_.device)).const_data_ptr();
    };
    const std::optional<int64_t> x_stride = row_stride(x_);
    const void* x = x_stride ? x_.data : copy_of(x_);
    const void* bias = !bias_ ? nullptr : row_stride(*bias_) ? bias_->data : copy_of(*bias_);
    const GemmProblem problem{weight_, int(m_), {x, x_stride.value_or(weight_.shape.k)}, bias, y, y_stride};
    if (!x_.device.is_cuda()) return gemm_cpu(problem, parallel_for);

    const CudaScope scope(x_);
    if constexpr (kWithCuda) {
      gemm_cuda(problem, plan, x_.device.index, scope.stream(), [&](size_t bytes) {
        return temporaries.emplace_back(allocate({int64_t(bytes)}, aoti_torch_dtype_uint8(), x_.device))
            .mutable_data_ptr();
      });
    }
  }

  Argument x_, slots_, tables_;
  std::optional<Argument> bias_;
  PackedWeight weight_;
  std::vector<int64_t> out_sizes_;
  int64_t m_;
};

Tensor gemm(const Tensor& x, const Tensor& weight, const Tensor& weight_scale, const std::optional<Tensor>& bias,
            int64_t format, int64_t n, int64_t k, int64_t plan) {
  return Call(x, weight, weight_scale, bias, format, n, k).run(plan);
}

void gemm_out(const Tensor& out, const Tensor& x, const Tensor& weight, const Tensor& weight_scale,
              const std::optional<Tensor>& bias, int64_t format, int64_t n, int64_t k, int64_t plan) {
  const Argument destination("out", out, Argument::kWrite);  // first: this may move a lazily copied storage
  Call(x, weight, weight_scale, bias, format, n, k).run_into(destination, plan);
}

template <class Library>
void implement(Library& library) {
  library.impl("gemm", TORCH_BOX(&gemm));
  library.impl("gemm.no_grad", TORCH_BOX(&gemm));
  library.impl("gemm_out", TORCH_BOX(&gemm_out));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(humming, library) {
  library.def(
      "gemm(Tensor x, Tensor weight, Tensor weight_scale, Tensor? bias, int format, int n, int k, int plan=0) -> "
      "Tensor");
  library.def(
      "gemm.no_grad(Tensor x, Tensor weight, Tensor weight_scale, Tensor? bias, int format, int n, int k, int plan) -> "
      "Tensor");
  library.def(
      "gemm_out(Tensor(a!) out, Tensor x, Tensor weight, Tensor weight_scale, Tensor? bias, int format, int n, int k, "
      "int plan=0) -> ()");
}
STABLE_TORCH_LIBRARY_IMPL(humming, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(humming, CUDA, library) { implement(library); }

}  // namespace humming
