// The mma.sync kernel, for Turing and all later GPUs. Dequantized weights are the MMA's A operand and tokens are its B
// operand, so eight tokens cost one instruction for each fragment.
//
// A consumer is a pair of warps with 32 rows each. All threads both load and multiply, and meet once for each stage.
#pragma once

#include "common/mma.cuh"
#include "gemm/epilogue/epilogue.cuh"
#include "gemm/loaders/activations.cuh"
#include "gemm/promotion.cuh"
#include "gemm/traits.cuh"

namespace humming {

template <class Instance>
struct MmaTraits : CommonTraits<Instance> {
  using Base = CommonTraits<Instance>;
  static constexpr int kBlockBytes = Base::kStageSwizzles * Base::kRowBytes;  // of one token in a k-block
  static constexpr int kScaleWords = Base::kCodec.scale_words();
  using Params = typename Base::WeightLoader::template Params<GemmParams>;
  using Scheduler = DenseScheduler<false>;
  using ActivationCopier = StridedCopier<Base::kStageSwizzles, Base::kRowBytes>;
  using ScalesCopier = ScaleCopier<Base::kBlockM, kMmaConsumerThreads>;
  using Epilogue = DenseEpilogue<typename Base::WeightLoader, Base::kBlockM>;
};

// One consumer's share in filling the pipeline, a k-block for each call. It loads its own packed tile. Together with
// the other consumers of its k slice, it loads their activations. Calls past its last k-block do nothing.
template <class Traits>
class MmaLoader {
 public:
  HUMMING_DEVICE MmaLoader(const typename Traits::Params& p, const typename Traits::Scheduler& tile, Consumer consumer)
      : group{consumer.row_block * kThreads + int(threadIdx.x % kThreads), p.tile.row_blocks * kThreads},
        tile_(p.tile),
        weights_(p, tile, consumer),
        activations_(p.x, tile, group, {Traits::kBlockBytes, kSwizzleBytes}),
        scales_(p.x, tile, group) {
    weight_k_block_ = x_k_block_ = tile.first_k_block() + consumer.k_slice;
    end_k_block_ = tile.end_k_block();
  }

  HUMMING_DEVICE void load_weights(uint32_t to) {
    if (weight_k_block_ >= end_k_block_) return;
    weights_.copy(to, weight_k_block_);
    weight_k_block_ += tile_.k_slices;
  }

  HUMMING_DEVICE void load_activations(uint32_t to, uint32_t scales_to) {
    if (x_k_block_ >= end_k_block_) return;
    activations_.copy(to, x_k_block_ * Traits::kBlockBytes);
    if (Traits::Dequantizer::kPromotes || Traits::kScaleWords) scales_.copy(scales_to, x_k_block_, 1);
    x_k_block_ += tile_.k_slices;
  }

  const ThreadGroup group;

 private:
  static constexpr int kThreads = kMmaConsumerThreads;

  const TileParams& tile_;
  typename Traits::WeightLoader::Copier weights_;
  const typename Traits::ActivationCopier activations_;
  const typename Traits::ScalesCopier scales_;
  int weight_k_block_, x_k_block_, end_k_block_;
};

// Loads the B operands of one fragment for 16 tokens, from `token` on.
template <class Traits>
HUMMING_DEVICE void load_b(uint32_t (&b)[4], uint32_t x, int token, int fragment) {
  const int lane = ptx::lane_index(), swizzle = lane % 8 / (kSwizzleBytes / Traits::kRowBytes);
  const uint32_t row = x + (lane / 16 * 8 + lane % 8) * Traits::kBlockBytes + 16 * (lane / 8 % 2 ^ swizzle);
  ptx::ldmatrix(b, (row ^ fragment % 4 * kFragmentBytes) + fragment / 4 * kSwizzleBytes + token * Traits::kBlockBytes);
}

// One k-block of one warp, for kWidth tokens. Each load of activations serves both of the warp's MMA tiles.
template <class Traits, int kWidth, class Dequantizer, class Accumulator>
HUMMING_DEVICE void mma_k_block(Accumulator& acc, Dequantizer (&dequantizers)[2], uint32_t weights, uint32_t x) {
#pragma unroll
  for (auto& dequantizer : dequantizers) dequantizer.load(weights);
#pragma unroll
  for (int fragment = 0; fragment < Dequantizer::kFragments; ++fragment) {
    if (Traits::kBlockM >= 64) __syncwarp();  // Otherwise the compiler loads so far ahead that it spills.
    uint32_t a[2][4];
#pragma unroll
    for (int i = 0; i < 2; ++i) dequantizers[i].decode(fragment, a[i]);
#pragma unroll
    for (int token = 0; token < kWidth; token += 16) {
      uint32_t b[4];
      load_b<Traits>(b, x, token, fragment);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        ptx::mma<Dequantizer::kOperands>(acc[i % 2] + token / 2 + i / 2 * 4, a[i % 2], b + i / 2 * 2);
      }
    }
  }
}

// The same with promotion, 16 tokens at a time.
template <class Traits, int kWidth, class Dequantizer, class Accumulator>
HUMMING_DEVICE void mma_k_block_with_promotion(const ActivationParams& params, Accumulator& acc,
                                               Dequantizer (&dequantizers)[2], uint32_t weights, uint32_t x,
                                               uint32_t x_scales) {
#pragma unroll 1
  for (int pass = 0; pass < dequantizers[0].passes(); ++pass) {
#pragma unroll
    for (auto& dequantizer : dequantizers) dequantizer.load(weights, pass);
    uint32_t a[Dequantizer::kFragments][2][4];
#pragma unroll
    for (int fragment = 0; fragment < Dequantizer::kFragments; ++fragment) {
      if (!dequantizers[0].covers(fragment)) continue;
      dequantizers[0].decode(fragment, a[fragment][0]);
      dequantizers[1].decode(fragment, a[fragment][1]);
    }
#pragma unroll
    for (int token = 0; token < kWidth; token += 16) {
      uint32_t partial[2][8] = {};
      dequantizers[0].with_operands([&](auto operands) {
#pragma unroll
        for (int fragment = 0; fragment < Dequantizer::kFragments; ++fragment) {
          if (!dequantizers[0].covers(fragment)) continue;
          // Hopper widens FP8 operands to fp16. If the compiler did that for all fragments at once, it would spill.
          if (ptx::kArch == 90 && operands.value != Operands::kInt8) __syncwarp();
          uint32_t b[4];
          load_b<Traits>(b, x, token, fragment);
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            ptx::mma<Traits::kCodec.block_scaled ? Operands::kMxfp8 : operands.value>(
                partial[i % 2] + i / 2 * 4, a[fragment][i % 2], b + i / 2 * 2);
          }
        }
      });
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        Promotion<8>(params, dequantizers[i], x_scales, Traits::kBlockM, token).add(acc[i], partial[i]);
      }
    }
  }
}

template <class Traits>
__global__ void __maxnreg__(Traits::kRegisters) sm75_gemm_mma(const __grid_constant__ typename Traits::Params p) {
  if constexpr (Traits::Dequantizer::kExists && !(Traits::kConfig.skips_hopper && ptx::kArch == 90)) {
    using Dequantizer = typename Traits::Dequantizer;
    using Scheduler = typename Traits::Scheduler;
    using Epilogue = typename Traits::Epilogue;
    constexpr int kBlockM = Traits::kBlockM;

    // Find this CTA's only tile, and this warp's place in it and in each stage.
    const Scheduler tile(p);
    if (!tile.is_valid()) return ptx::pdl_wait();
    const int warp = ptx::warp_index(), stages = p.shared.weights.stages;
    const Consumer consumer(p.tile, warp / 2, Traits::kCanSliceK);
    const WarpTile warp_tiles[2] = {{consumer, warp % 2u * 2}, {consumer, warp % 2u * 2 + 1}};
    MmaLoader<Traits> loader(p, tile, consumer);
    const auto place = [](const PipelineLayout& layout, int within) {
      return [&layout, first = stage_address(layout, 0) + within](int stage) {
        return first + stage * layout.stage_bytes;
      };
    };
    const auto weights = place(p.shared.weights, consumer.packed_tile_at(p));
    const auto x = place(p.shared.activations, consumer.k_slice * kBlockM * Traits::kBlockBytes);
    const int scale_words = Traits::kScaleWords ? Traits::kScaleWords : p.x.groups;
    const auto x_scales = place(p.shared.scales, consumer.k_slice * scale_words * kBlockM * sizeof(float));

    // The prologue fills all stages but one. Packed weights load before the PDL wait, and activations after it.
#pragma unroll 1
    for (int stage = 0; stage < stages - 1; ++stage) loader.load_weights(weights(stage));
    if constexpr (ptx::kArch >= 90 && Epilogue::kCanReduce) {
      if (threadIdx.x == 0) {
        ClusterSplitK::init_barrier();
        ptx::fence_barrier_init();
      }
    }
    ptx::pdl_wait();
    ptx::pdl_trigger();
    if constexpr (Scheduler::kHasRoutes) tile.load_route_factors(loader.group, Dequantizer::kIsA8);
#pragma unroll 1
    for (int stage = 0; stage < stages - 1; ++stage) {
      loader.load_activations(x(stage), x_scales(stage));
      ptx::cp_async_commit();
    }
#pragma unroll
    for (const WarpTile& warp_tile : warp_tiles) Epilogue::prefetch(p, tile, warp_tile);

    // The main loop refills the stage that it has just used, and multiplies the next one.
    Dequantizer dequantizers[2] = {Traits::WeightLoader::template make_dequantizer<Scheduler>(p, warp_tiles[0]),
                                   Traits::WeightLoader::template make_dequantizer<Scheduler>(p, warp_tiles[1])};
    if constexpr (Dequantizer::kOperands == Operands::kNvfp4) {
      for (Dequantizer& each : dequantizers) {
        each.set_base(Traits::WeightLoader::base(p.weight, tile.expert(), tile.first_row_block() + consumer.row_block,
                                                 each.scale_row()));
      }
    }
    typename Dequantizer::AccumulatorType acc[2][kBlockM / 2] = {};
    int stage = 0, used = stages - 1;
    for (int left = tile.end_k_block() - tile.first_k_block(); left > 0; left -= p.tile.k_slices) {
      ptx::cp_async_wait<kMaxCpAsyncStages - 2>(stages - 2);
      __syncthreads();
      loader.load_weights(weights(used));
      loader.load_activations(x(used), x_scales(used));
      ptx::cp_async_commit();
      if (consumer.k_slice < left) {
        Traits::with_width(tile.tokens(), [&](auto width) {
          constexpr int kWidth = width.value;
          if constexpr (Dequantizer::kPromotes) {
            mma_k_block_with_promotion<Traits, kWidth>(p.x, acc, dequantizers, weights(stage), x(stage),
                                                       x_scales(stage));
          } else if constexpr (Traits::kScaleWords > 0) {
            Traits::template multiply<kWidth>(acc, dequantizers, weights(stage), x(stage), x_scales(stage));
          } else {
            mma_k_block<Traits, kWidth>(acc, dequantizers, weights(stage), x(stage));
          }
        });
      }
      used = stage;
      if (++stage == stages) stage = 0;
    }

    const Epilogue epilogues[2] = {{p, tile, warp_tiles[0]}, {p, tile, warp_tiles[1]}};
    Epilogue::template run<2>(epilogues, acc);
  }
}

}  // namespace humming
