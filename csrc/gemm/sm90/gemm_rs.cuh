// Hopper's dense kernel, on RS wgmma with A and B swapped. Only a wgmma's A operand can come from registers, so the
// kernel computes the transposed product: dequantized weights are A, and activations are B, read from shared memory.
//
// It is warp-specialized. Consumer warpgroups multiply 64 rows each by all the tile's tokens. After them come one
// producer warp for the weights and one for the activations. In a persistent CTA the producers run ahead, so the next
// tile loads during the epilogue.
#pragma once

#include "gemm/epilogue/epilogue.cuh"
#include "gemm/sm90/mainloop_rs.cuh"

namespace humming {

template <class Instance>
struct RsTraits : MainloopRsTraits<Instance> {
  using Base = MainloopRsTraits<Instance>;
  using Params = typename Base::WeightLoader::template Params<GemmParams>;
  using Scheduler = DenseScheduler<Base::kPersistent, Instance::kConfig.can_stream_k>;
  // The epilogue's loads precede the main loop if registers allow. Otherwise they overlap its last wgmmas.
  static constexpr bool kLoadsTermsEarly = Base::kConsumerRegisters > 0 && !Base::Dequantizer::kPromotes;
  using Epilogue = DenseEpilogue<typename Base::WeightLoader, Base::kBlockM, Base::kCanQuantize>;
};

template <class Traits>
__global__ void __maxnreg__(Traits::kRegisters)
    sm90_gemm_rs(const __grid_constant__ typename Traits::Params p,
                 const __grid_constant__ typename Traits::WeightLoader::TmaMaps tma) {
  if constexpr (ptx::kArch == 90) {
    using Scheduler = typename Traits::Scheduler;
    using Epilogue = typename Traits::Epilogue;
    const int warp = ptx::warp_index(), consumer_warps = p.tile.consumer_warps;
    const bool quantizes = Traits::kCanQuantize && p.x.quantizes;

    // Initialize the mbarriers, a different set in each warp.
    const int x_arrivals = quantizes ? 0 : tma_activation_arrivals<Traits>(p.x);
    const int weight_arrivals = 1 + (Traits::kSharesBarriers ? x_arrivals : 0);
    const int weight_releases =
        Traits::kSharesBarriers && Traits::kCanMulticast ? activation_releases(p.tile) : 32 * consumer_warps;
    if (warp == 0) WeightPipeline(p.shared.weights).init_barriers(weight_arrivals, weight_releases);
    if (warp == 1 && !Traits::kSharesBarriers) {
      ActivationPipeline<Traits>(p.shared.activations).init_barriers(x_arrivals, activation_releases(p.tile));
    }
    if (threadIdx.x == 64) ClusterSplitK::init_barrier();
    if (warp == 3 && Traits::kCanQuantize) CtaQuantizer<Traits::kBlockM>::init();
    ptx::fence_barrier_init();
    __syncthreads();
    if (Traits::kCanMulticast && p.tile.multicast > 1) ptx::sync_cluster();

    if (warp >= consumer_warps) {
      // The producers. Packed weights load before the PDL wait, and activations after it.
      ptx::setmaxnreg_dec<Traits::kProducerRegisters>();
      if (warp == consumer_warps) {
        if (!ptx::elect_one()) return;
        Traits::WeightLoader::template produce<Scheduler>(p, tma);
        ptx::pdl_wait();
        ptx::pdl_trigger();  // The loader may have done this sooner.
      } else if (warp == consumer_warps + 1 && !quantizes) {
        tma_load_activations<Traits>(p, tma.x);
      }
      return;
    }

    // The consumers.
    ptx::setmaxnreg_inc<Traits::kConsumerRegisters>();
    const WarpTile warp_tile{Consumer(p.tile, uint32_t(warp) / 4, Traits::kCanSliceK), uint32_t(warp) % 4};
    MainloopRs<Traits> mainloop(p, warp_tile);
    for (Scheduler tile(p); tile.is_valid(); tile.advance()) {
      typename Traits::Accumulator acc = {};
      if constexpr (!Traits::kLoadsTermsEarly) Epilogue::prefetch(p, tile, warp_tile);
      if constexpr (Traits::kCanQuantize) {
        if (quantizes) CtaQuantizer<Traits::kBlockM>::run(p, tile.first_k_block(), tile.end_k_block());
      }
      if constexpr (!Traits::kLoadsTermsEarly) mainloop.run(acc, tile);
      ptx::pdl_wait();
      const Epilogue epilogue(p, tile, warp_tile);
      if constexpr (Traits::kLoadsTermsEarly) mainloop.run(acc, tile);
      mainloop.drain(acc);
      typename Epilogue::Values values;
      epilogue.scale(acc, values);
      if (epilogue.must_reduce()) return Epilogue::reduce_and_store(&epilogue, &values);
      if (!tile.is_cut() || add_stream_k_parts(p, tile, warp, values)) epilogue.store(values);
    }
  }
}

}  // namespace humming
