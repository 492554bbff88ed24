// The operators gemm and gemm_out.
#include "bindings/call.h"

namespace humming {
namespace {

std::optional<Tensor> run_gemm(const Argument* out, const Tensor& x, const Tensor& weight, const Tensor& weight_scale,
                               MaybeTensor bias, int64_t format, int64_t n, int64_t k, int64_t plan,
                               MaybeTensor x_scale, MaybeTensor x_zero_point) {
  const Argument tiles("weight", weight), tables("weight_scale", weight_scale);
  GemmProblem problem{checked_packed_weight(tiles, tables, format, n, k)};
  const InputArguments inputs({"x", x}, x_scale, x_zero_point, problem.weight.format, k, tiles);
  Call call(out, tiles, problem.weight.format);
  problem.m = inputs.rows;
  problem.x = call.inputs(inputs);
  call.read(tiles);
  call.read(tables);
  const int32_t dtype = torch_dtype(problem.weight.format.dtype);
  if (bias) problem.bias = call.contiguous({"bias", *bias}, dtype, {&n, 1}, dtype);

  std::vector<int64_t> sizes(inputs.x.sizes.begin(), inputs.x.sizes.end());
  sizes.back() = n;
  return call.run(problem, sizes, inputs.rows == 0, plan);
}

template <class Library>
void implement(Library& library) {
  using Gemm = Twins<run_gemm>;
  library.impl("gemm", TORCH_BOX(&Gemm::functional));
  library.impl("gemm.no_grad", TORCH_BOX(&Gemm::functional));
  library.impl("gemm_out", TORCH_BOX(&Gemm::into));
}

}  // namespace

template struct Twins<run_gemm>;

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
