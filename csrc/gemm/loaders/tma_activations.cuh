// Hopper's pipeline of activations: its TMA producer, and its consumers' side.
// A stage is [swizzled row along K][token], so that one TMA box fills it.
#pragma once

#include "common/pipeline.cuh"
#include "gemm/loaders/activations.cuh"
#include "gemm/tma_maps.h"

namespace humming {

template <class Traits>
using ActivationPipeline = Pipeline<Traits::kSharesBarriers ? kWeightBarriersAt : kActivationBarriersAt>;

// What a full barrier counts: the TMA's arrival, and each lane's cp.async of scales that TMA cannot load.
template <class Traits>
HUMMING_DEVICE int tma_activation_arrivals(const ActivationParams& x) {
  return Traits::Dequantizer::kPromotes && x.groups && !x.bulk_scales ? 1 + 32 : 1;
}

// What an empty barrier counts: the CTA's consumer threads, and under multicast one lane of each warp of its partner.
HUMMING_DEVICE int activation_releases(const TileParams& tile) {
  return (32 + tile.multicast - 1) * tile.consumer_warps;
}

// One warp runs this. Under multicast, each of the two CTAs loads half of the tokens for both.
template <class Traits>
HUMMING_DEVICE void tma_load_activations(const GemmParams& p, const CUtensorMap& x_map) {
  constexpr int kBlockSwizzles = Traits::Dequantizer::kFragments * kFragmentBytes / kSwizzleBytes;
  const bool multicast = Traits::kCanMulticast && p.tile.multicast > 1;
  const int swizzles = Traits::kStageSwizzles * p.tile.k_slices;
  ActivationPipeline<Traits> pipeline(p.shared.activations);
  ptx::prefetch_tensor_map(&x_map);
  bool before_pdl_wait = true;
  for (typename Traits::Scheduler tile(p); tile.is_valid(); tile.advance()) {
    const ScaleCopier<Traits::kBlockM, 32> scales(p.x, tile, {ptx::lane_index(), 32});
    const int token = tile.first_token(), end = kBlockSwizzles * tile.end_k_block();
    for (int at = kBlockSwizzles * tile.first_k_block(); at < end; at += swizzles) {
      pipeline.wait_until_empty();
      if (before_pdl_wait) ptx::pdl_wait();  // It comes as late as it can, since all that follows delays the result.
      before_pdl_wait = false;
      if (ptx::elect_one()) {
        const uint32_t full = pipeline.full_barrier();
        const int groups = Traits::Dequantizer::kPromotes && p.x.bulk_scales ? swizzles * p.x.groups : 0;
        const int scale_bytes = tile.tokens() * sizeof(float);
        ptx::arrive_expect_tx(full, swizzles * p.tile.stage_tokens * kSwizzleBytes + groups * scale_bytes);
        if (!multicast) {
          ptx::tma_load(pipeline.data(), &x_map, token, at, full);
        } else {
          const int half = blockIdx.y * (p.tile.stage_tokens / 2);
          ptx::tma_load_multicast(pipeline.data() + half * kSwizzleBytes, &x_map, token + half, at, full, 0b11);
        }
#pragma unroll 1
        for (int i = 0; i < groups; ++i) {
          const float* from =
              p.x.scales.data + min(at * p.x.groups + i, p.x.last_group) * p.x.scales.group_stride + token;
          const uint32_t to = stage_address(p.shared.scales, pipeline.stage()) + i * Traits::kBlockM * sizeof(float);
          ptx::tma_load_bulk(to, from, scale_bytes, full, ptx::cache_policy(false));
        }
      }
      if (Traits::Dequantizer::kPromotes && p.x.groups && !p.x.bulk_scales) {
        scales.copy(stage_address(p.shared.scales, pipeline.stage()), at, swizzles);
        ptx::cp_async_arrive(pipeline.full_barrier());
      }
      pipeline.advance();
    }
  }
  // The CTA must outlive the last arrivals of its partner.
  for (int stage = 0; multicast && stage < p.shared.activations.stages; ++stage) {
    pipeline.wait_until_empty();
    pipeline.advance();
  }
}

// A consumer's position in that pipeline.
template <class Traits>
class ActivationConsumer : public ActivationPipeline<Traits> {
 public:
  HUMMING_DEVICE ActivationConsumer(const GemmParams& p, uint32_t base)
      : ActivationPipeline<Traits>(p.shared.activations, base) {
    if (Traits::kCanMulticast && p.tile.multicast > 1 && ptx::lane_index() == 0) {
      to_partner_ = ptx::in_cta(base, 1 - blockIdx.y) - base;
    }
  }

  HUMMING_DEVICE void release(uint32_t empty_barrier, bool wanted = true) const {
    if (wanted) ptx::arrive(empty_barrier);
    if (Traits::kCanMulticast && wanted && to_partner_) ptx::arrive_remote(empty_barrier + to_partner_);
  }

 private:
  uint32_t to_partner_ = 0;  // In lane 0, this leads from an address in this CTA to the same one in its partner.
};

}  // namespace humming
