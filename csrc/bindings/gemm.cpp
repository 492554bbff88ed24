// The operators gemm and fused_gemm, and their twins that write to `out`.
#include <tuple>

#include "bindings/bands.h"
#include "bindings/call.h"

namespace humming {

// A product in the packed layout, which may go by bands.
struct PackedGemm : GemmProblem {};

template <>
void Call::launch(const PackedGemm& problem, int64_t plan) {
  if (!gemm_by_bands(problem, plan, weight_)) launch<GemmProblem>(problem, plan);
}

namespace {

std::optional<Tensor> run_fused_gemm(const Argument* out, const Tensor& x, const Tensor& weight,
                                     const Tensor& weight_scale, MaybeTensor bias, int64_t format, int64_t n, int64_t k,
                                     int64_t plan, MaybeTensor x_scale, MaybeTensor x_zero_point,
                                     MaybeTensor norm_weight, double norm_eps, MaybeTensor residual, int64_t function,
                                     bool gated, double limit, double alpha, double beta) {
  const Argument tiles("weight", weight), tables("weight_scale", weight_scale);
  PackedGemm problem{{checked_packed_weight(tiles, tables, format, n, k)}};
  const InputArguments inputs({"x", x}, x_scale, x_zero_point, problem.weight.format, k, tiles);
  Call call(out, tiles, problem.weight.format);
  problem.m = inputs.rows;
  problem.x = call.inputs(inputs);
  call.read(tiles);
  call.read(tables);
  const int32_t dtype = torch_dtype(problem.weight.format.dtype);
  if (bias) problem.bias = call.contiguous({"bias", *bias}, dtype, {&n, 1}, dtype);
  if (norm_weight) problem.x.norm = call.norm(*norm_weight, norm_eps, inputs.x, dtype);

  problem.activation =
      checked_activation(function, int(gated ? Gating::kInterleaved : Gating::kNone), limit, alpha, beta);
  HUMMING_REQUIRE(!gated || n % 2 == 0, "a gated function needs an even n, got ", n);
  const std::vector<int64_t> sizes = with_columns(inputs.x.sizes, n >> gated);
  if (residual) {
    HUMMING_REQUIRE(problem.activation.is_identity(), "a residual cannot be added after an activation function, got ",
                    "function ", function, gated ? " with" : " without", " a gate");
    std::tie(problem.residual, problem.residual_stride) = call.residual({"residual", *residual}, sizes);
  }
  return call.run(problem, sizes, inputs.rows == 0, plan);
}

std::optional<Tensor> run_gemm(const Argument* out, const Tensor& x, const Tensor& weight, const Tensor& weight_scale,
                               MaybeTensor bias, int64_t format, int64_t n, int64_t k, int64_t plan,
                               MaybeTensor x_scale, MaybeTensor x_zero_point) {
  return run_fused_gemm(out, x, weight, weight_scale, bias, format, n, k, plan, x_scale, x_zero_point, {}, 0, {}, 0,
                        false, 0, 0, 0);
}

template <class Library>
void implement(Library& library) {
  using Gemm = Twins<run_gemm>;
  library.impl("gemm", TORCH_BOX(&Gemm::functional));
  library.impl("gemm.no_grad", TORCH_BOX(&Gemm::functional));
  library.impl("gemm_out", TORCH_BOX(&Gemm::into));
  using FusedGemm = Twins<run_fused_gemm>;
  library.impl("fused_gemm", TORCH_BOX(&FusedGemm::functional));
  library.impl("fused_gemm.no_grad", TORCH_BOX(&FusedGemm::functional));
  library.impl("fused_gemm_out", TORCH_BOX(&FusedGemm::into));
}

}  // namespace

template struct Twins<run_gemm>;
template struct Twins<run_fused_gemm>;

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
  const std::string fused =
      "Tensor x, Tensor weight, Tensor weight_scale, Tensor? bias, int format, int n, int k, int plan, Tensor? "
      "x_scale, "
      "Tensor? x_zero_point, Tensor? norm_weight, float norm_eps, Tensor? residual, int function=0, bool gated=False, "
      "float limit=0., float alpha=0., float beta=0.";
  library.def(("fused_gemm(" + fused + ") -> Tensor").c_str());
  library.def(("fused_gemm.no_grad(" + fused + ") -> Tensor").c_str());
  library.def(("fused_gemm_out(Tensor(a!) out, " + fused + ") -> ()").c_str());
}
STABLE_TORCH_LIBRARY_IMPL(humming, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(humming, CUDA, library) { implement(library); }

}  // namespace humming
