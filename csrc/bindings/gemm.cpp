// The operators gemm and gemm_out. A small GEMM takes less time on the GPU than its call does on the host, so the
// usual path builds no string and calls no other operator than the allocation.
#include "gemm/gemm.h"

#include <algorithm>
#include <vector>

#include "bindings/inputs.h"
#include "cpu/gemm.h"

namespace humming {
namespace {

// The checked inputs of one call.
class Call {
 public:
  Call(const Tensor& x, const Tensor& weight, const Tensor& weight_scale, const std::optional<Tensor>& bias,
       int64_t format, int64_t n, int64_t k, const std::optional<Tensor>& x_scale,
       const std::optional<Tensor>& x_zero_point)
      : slots_("weight", weight),
        tables_("weight_scale", weight_scale),
        weight_(checked_packed_weight(slots_, tables_, format, n, k)),
        inputs_(x, x_scale, x_zero_point, weight_.format, k, slots_),
        dtype_(torch_dtype(weight_.format.dtype)),
        out_sizes_(inputs_.x.sizes.begin(), inputs_.x.sizes.end()) {
    if (bias) bias_.emplace("bias", *bias).require(dtype_, {n}, slots_, weight_.format);
    out_sizes_.back() = n;
  }

  Tensor run(int64_t plan) const {
    Tensor y = allocate(out_sizes_, dtype_, slots_.device);
    if (inputs_.rows > 0) multiply(y.mutable_data_ptr(), weight_.shape.n, plan);
    return y;
  }

  void run_into(const Argument& out, int64_t plan) const {
    out.require(dtype_, out_sizes_, inputs_.x, weight_.format);
    if (inputs_.rows == 0) return;
    HUMMING_REQUIRE(!may_overlap_itself(out), "out must not overlap itself, got shape ", describe(out.sizes),
                    " with strides ", describe(out.strides));
    const auto or_null = [](const std::optional<Argument>& tensor) { return tensor ? &*tensor : nullptr; };
    for (const Argument* input :
         {&inputs_.x, &slots_, &tables_, or_null(bias_), or_null(inputs_.scale), or_null(inputs_.zero_point)}) {
      HUMMING_REQUIRE(!input || !may_overlap(out, *input), "out must not overlap ", input->name,
                      ", got views of the same memory");
    }
    if (const auto stride = row_stride(out)) return multiply(out.data, *stride, plan);
    copy(out.handle, run(plan).get());
  }

 private:
  void multiply(void* y, int64_t y_stride, int64_t plan) const {
    Temporaries temporaries(slots_.device);
    const void* bias = !bias_ ? nullptr : row_stride(*bias_) ? bias_->data : temporaries.copy_of(*bias_);
    const GemmProblem problem{weight_, int(inputs_.rows), inputs_.resolve(temporaries), bias, y, y_stride};
    if (!slots_.device.is_cuda()) return gemm_cpu(problem, parallel_for);

    const CudaScope scope(inputs_.x);
    if constexpr (kWithCuda) {
      gemm_cuda(problem, plan, slots_.device.index, scope.stream(),
                [&](size_t bytes) { return temporaries.bytes(bytes); });
    }
  }

  Argument slots_, tables_;
  PackedWeight weight_;
  InputArguments inputs_;
  std::optional<Argument> bias_;
  int32_t dtype_;
  std::vector<int64_t> out_sizes_;
};

Tensor gemm(const Tensor& x, const Tensor& weight, const Tensor& weight_scale, const std::optional<Tensor>& bias,
            int64_t format, int64_t n, int64_t k, int64_t plan, const std::optional<Tensor>& x_scale,
            const std::optional<Tensor>& x_zero_point) {
  return Call(x, weight, weight_scale, bias, format, n, k, x_scale, x_zero_point).run(plan);
}

void gemm_out(const Tensor& out, const Tensor& x, const Tensor& weight, const Tensor& weight_scale,
              const std::optional<Tensor>& bias, int64_t format, int64_t n, int64_t k, int64_t plan,
              const std::optional<Tensor>& x_scale, const std::optional<Tensor>& x_zero_point) {
  const Argument destination("out", out, Argument::kWrite);  // first: this may move a lazily copied storage
  Call(x, weight, weight_scale, bias, format, n, k, x_scale, x_zero_point).run_into(destination, plan);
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
      "gemm(Tensor x, Tensor weight, Tensor weight_scale, Tensor? bias, int format, int n, int k, int plan=0, Tensor? "
      "x_scale=None, Tensor? x_zero_point=None) -> Tensor");
  library.def(
      "gemm.no_grad(Tensor x, Tensor weight, Tensor weight_scale, Tensor? bias, int format, int n, int k, int plan, "
      "Tensor? x_scale=None, Tensor? x_zero_point=None) -> Tensor");
  library.def(
      "gemm_out(Tensor(a!) out, Tensor x, Tensor weight, Tensor weight_scale, Tensor? bias, int format, int n, int k, "
      "int plan=0, Tensor? x_scale=None, Tensor? x_zero_point=None) -> ()");
}
STABLE_TORCH_LIBRARY_IMPL(humming, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(humming, CUDA, library) { implement(library); }

}  // namespace humming
