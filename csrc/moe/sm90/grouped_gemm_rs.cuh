// Hopper's kernel for experts: a grouped GEMM over the main loop of the dense RS kernel.
//
// The CTA is persistent and warp-specialized. After the consumer warpgroups come four producer warps. One loads weights
// with TMA, one looks up tiles ahead of all the others, and two load activations. Those gather them with cp.async,
// unless an expert's rows lie together.
#pragma once

#include "gemm/sm90/mainloop_rs.cuh"
#include "moe/sm90/tma_store.cuh"

namespace humming {

constexpr int kGatherThreads = 64;

template <class Instance>
struct GroupedRsTraits : MainloopRsTraits<Instance> {
  using Base = MainloopRsTraits<Instance>;
  static constexpr int kLiveRegisters = 40;         // The epilogue's terms are loaded before the main loop.
  static constexpr bool kDrainsEveryKBlock = true;  // Its many widths leave no registers for operands in flight.
  static constexpr int kGroupLoops = 1;
  using Params = typename Base::WeightLoader::template Params<ExpertParams>;
  using Scheduler = GroupedScheduler<Base::kBlockM, true, kScalesFp4Tokens<typename Base::Dequantizer>>;
  static constexpr bool kCanUsePositions = Instance::kConfig.can_use_positions;
  static constexpr bool kGathers = true;
  using Store = std::conditional_t<kCanUsePositions, GroupedTmaStore<typename Base::WeightLoader, Scheduler>,
                                   ScatterStore<typename Base::WeightLoader, Scheduler>>;
  using Epilogue = GroupedEpilogue<typename Base::WeightLoader, Scheduler, Base::kBlockM, Store>;
};

// TMA cannot gather rows, so threads do. Their arrivals wait until the bytes lie in shared memory.
template <class Traits>
HUMMING_DEVICE void gather_activations(const ExpertParams& p) {
  constexpr int kSwizzles = Traits::kStageSwizzles, kStageBytes = kSwizzles * kSwizzleBytes;
  const ThreadGroup group{int(threadIdx.x % kGatherThreads), kGatherThreads};
  ActivationPipeline<Traits> pipeline(p.shared.activations);
  for (typename Traits::Scheduler tile(p); tile.is_valid(); tile.advance()) {
    const ScaleCopier<Traits::kBlockM, kGatherThreads> scales(p.x, tile, group);
    ptx::pdl_wait();
    tile.load_route_factors(group, Traits::Dequantizer::kIsA8);
    Traits::with_width(tile.tokens(), [&](auto width) {
      const StagePitch pitch{kSwizzleBytes, p.tile.stage_tokens * kSwizzleBytes};
      const GatherCopier<kSwizzles, width.value> activations(p.x, tile, group, pitch);
#pragma unroll 1
      for (int at = 0; at < p.weight.k_blocks * kStageBytes; at += kStageBytes) {
        pipeline.wait_until_empty();
        activations.template copy<true>(pipeline.data(), at);
        if (Traits::Dequantizer::kPromotes)
          scales.copy(stage_address(p.shared.scales, pipeline.stage()), at / kBlockK, 1);
        ptx::cp_async_arrive(pipeline.full_barrier());
        pipeline.advance();
      }
    });
  }
}

// If an expert's rows lie together, TMA loads them in short boxes, one from each of the first threads.
template <class Traits>
HUMMING_DEVICE void load_sorted_activations(const ExpertParams& p, const CUtensorMap& x_map) {
  constexpr int kSwizzles = Traits::kStageSwizzles;
  const ThreadGroup group{int(threadIdx.x % kGatherThreads), kGatherThreads};
  const int box = group.thread % 32 * 2 + group.thread / 32, token = box / kSwizzles * kInputBoxTokens,
            swizzle = box % kSwizzles;
  ActivationPipeline<Traits> pipeline(p.shared.activations);
  for (typename Traits::Scheduler tile(p); tile.is_valid(); tile.advance()) {
    const ScaleCopier<Traits::kBlockM, kGatherThreads> scales(p.x, tile, group);
    const int row = tile.first_position() + token;
    ptx::pdl_wait();
    tile.load_route_factors(group, Traits::Dequantizer::kIsA8);
#pragma unroll 1
    for (int k_block = 0; k_block < p.weight.k_blocks; ++k_block) {
      pipeline.wait_until_empty();
      if (token < tile.tokens()) {
        const uint32_t to = pipeline.data() + (swizzle * p.tile.stage_tokens + token) * kSwizzleBytes;
        ptx::expect_tx(pipeline.full_barrier(), kInputBoxTokens * kSwizzleBytes);
        ptx::tma_load(to, &x_map, row, k_block * kSwizzles + swizzle, pipeline.full_barrier());
      }
      if (Traits::Dequantizer::kPromotes) scales.copy(stage_address(p.shared.scales, pipeline.stage()), k_block, 1);
      ptx::cp_async_arrive(pipeline.full_barrier());
      pipeline.advance();
    }
  }
}

template <class Traits>
__global__ void __maxnreg__(Traits::kRegisters)
    sm90_grouped_gemm_rs(const __grid_constant__ typename Traits::Params p,
                         const __grid_constant__ typename Traits::WeightLoader::TmaMaps tma) {
  if constexpr (ptx::kArch == 90) {
    using Scheduler = typename Traits::Scheduler;
    const int warp = ptx::warp_index(), consumer_warps = p.tile.consumer_warps;

    // Initialize the mbarriers. Weights and activations share one set, and the scheduler has another.
    if (warp == 0) WeightPipeline(p.shared.weights).init_barriers(1 + kGatherThreads, 32 * consumer_warps);
    if (warp == 2) Scheduler::init_barriers(32 * consumer_warps + 1 + kGatherThreads);
    ptx::fence_barrier_init();
    __syncthreads();

    if (warp >= consumer_warps) {
      // The producers.
      ptx::setmaxnreg_dec<Traits::kProducerRegisters>();
      if (warp == consumer_warps) {
        if (!ptx::elect_one()) return;
        Traits::WeightLoader::template produce<Scheduler>(p, tma);
        ptx::pdl_wait();
        ptx::pdl_trigger();
      } else if (warp == consumer_warps + 1) {
        Scheduler::produce_tiles(p);
      } else if (Traits::kCanUsePositions && p.x.by_tma) {
        load_sorted_activations<Traits>(p, tma.x);
      } else {
        gather_activations<Traits>(p);
      }
      return;
    }

    // The consumers.
    ptx::setmaxnreg_inc<Traits::kConsumerRegisters>();
    const WarpTile warp_tile{Consumer(p.tile, uint32_t(warp) / 4, false), uint32_t(warp) % 4};
    MainloopRs<Traits> mainloop(p, warp_tile);
    ptx::pdl_wait();
    ptx::pdl_trigger();
    for (Scheduler tile(p); tile.is_valid(); tile.advance()) {
      typename Traits::Accumulator acc = {};
      const typename Traits::Epilogue epilogue(p, tile, warp_tile);  // Tiles are short, so its loads begin early.
      mainloop.run(acc, tile);
      mainloop.drain(acc);
      Traits::Epilogue::run(&epilogue, &acc);
    }
    if constexpr (Traits::kCanUsePositions) Traits::Store::finish();
  }
}

}  // namespace humming
