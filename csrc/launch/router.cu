// Launches the router's kernels.
#include "launch/inputs.h"
#include "moe/router.cuh"

namespace humming {
namespace {

// Wider tiles load less, so the product takes the widest that still gives most SMs a CTA.
template <FloatType kType>
void launch_logits(const RouterProblem& p, float* logits, const Launcher& launcher, int sm_count) {
  const auto run_tile = [&]<int kTokenTiles, int kExpertTiles, bool kAligned = true>(int least_ctas) {
    using Tile = LogitTile<kTokenTiles, kExpertTiles>;
    const dim3 ctas(ceil_div(p.tokens, Tile::kTokens), ceil_div(p.rule.logits(), Tile::kLogits));
    if (int64_t{ctas.x} * ctas.y < least_ctas) return false;
    launcher.run(multiply_router<kType, kTokenTiles, kExpertTiles, kAligned>,
                 {ctas, 32 * kLogitWarps, Tile::kSharedBytes}, p, logits);
    return true;
  };
  const bool aligned = (reinterpret_cast<uintptr_t>(p.x) / 2 | p.x_stride | p.hidden) % kVectorValues == 0;
  if (!aligned) return void(run_tile.template operator()<1, 1, false>(0));
  if (run_tile.template operator()<4, 8>(sm_count * 3 / 4)) return;
  if (run_tile.template operator()<2, 4>(sm_count / 3)) return;
  run_tile.template operator()<1, 1>(0);
}

}  // namespace

void route_cuda(const RouterProblem& problem, int device, void* stream, const AllocateScratch& allocate) {
  const DeviceProfile& profile = profile_of(device);
  const Launcher launcher{static_cast<cudaStream_t>(stream), profile.has_clusters()};
  RouterProblem p = problem;
  if (p.norm.weight) {
    process_inputs_cuda({.dtype = p.dtype,
                         .rows = p.tokens,
                         .columns = p.hidden,
                         .x = {.data = p.x, .stride = p.x_stride, .norm = p.norm},
                         .result = p.normalized,
                         .result_stride = p.hidden,
                         .padded_columns = p.hidden},
                        device, stream, allocate);
    p.x = p.normalized;
    p.x_stride = p.hidden;
  }
  if (p.weight) {
    const bool is_float16 = p.dtype == FloatType::kFloat16;
    HUMMING_REQUIRE(is_float16 || profile.arch >= 80,
                    "bfloat16 needs compute capability 8.0 or later, but the kernels for this GPU are for ",
                    profile.arch / 10, ".", profile.arch % 10, "; use float16");
    const auto logits = static_cast<float*>(allocate(sizeof(float) * p.tokens * p.rule.logits()));
    (is_float16 ? launch_logits<FloatType::kFloat16> : launch_logits<FloatType::kBfloat16>)(p, logits, launcher,
                                                                                            profile.sm_count);
    p.x = logits;
    p.x_stride = p.rule.logits();
    p.dtype = FloatType::kFloat32;
  }
  const int count = ceil_div(p.rule.experts, 32);
  const auto kernel = count <= 4    ? select_experts<4>
                      : count <= 8  ? select_experts<8>
                      : count <= 16 ? select_experts<16>
                                    : select_experts<kMaxRouterExperts / 32>;
  launcher.run(kernel, {dim3(ceil_div(p.tokens, kSelectWarps)), 32 * kSelectWarps}, p);
}

}  // namespace humming
