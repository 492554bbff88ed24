// Hopper's kernel for FP8 weights and many tokens, on SS wgmma. Such weights need no dequantizing, so the product need
// not be transposed: tokens are the A operand and weights are B, and both are read from shared memory. A lane then
// holds only two tokens, so promotion needs two activation scales, where the RS kernel needs one for every two values.
//
// The CTA is persistent and warp-specialized. Each of two consumer warpgroups takes half of the tile's tokens by all
// its rows, in M blocks of 64 tokens. After them come one producer warp for the weights and one for the activations.
#pragma once

#include "common/wgmma.cuh"
#include "gemm/loaders/tma_activations.cuh"
#include "gemm/sm90/epilogue_ss.cuh"
#include "gemm/traits.cuh"

namespace humming {

template <class Instance>
struct SsTraits : WgmmaTraits<Instance> {
  static constexpr int kMBlocks = Instance::kConfig.block_m / kSsConsumers / 64;
  static constexpr int kRowBlocks = Instance::kConfig.row_blocks;
  using Scheduler = DenseScheduler<true>;
  using Accumulator = float[kMBlocks][kRowBlocks * kBlockRows / 2];
  using Store = SsStore<kMBlocks, kRowBlocks>;
  using Epilogue = humming::Epilogue<SsScaleBias<kMBlocks, kRowBlocks>, ClusterSplitK, Identity, Store>;
};

// One lane runs this. A stage holds the row blocks' codes side by side, as one B operand. Then come 16 bytes of each
// row block's scales, which are the same in all its 64 rows.
template <class Traits>
HUMMING_DEVICE void tma_load_ss_weights(const GemmParams& p) {
  constexpr int kCodeBytes = Traits::Dequantizer::kCodeBytes;
  const int tile_bytes = p.weight.codec.tile_bytes, scale_bytes = p.weight.codec.scale_stride ? kSsScaleBytes : 0;
  WeightPipeline pipeline(p.shared.weights);
  ProloguePacer pacer(p.shared.weights.stages, p.shared.prologue_cycles);
  for (typename Traits::Scheduler tile(p, Caller::kOneLane); tile.is_valid(); tile.advance()) {
    const uint64_t policy = ptx::cache_policy(tile.reads_weights_once());
    const int row_blocks = max(min(p.tile.row_blocks, p.weight.row_blocks - tile.first_row_block()), 1);
    const char* first = packed_tile_address(p.weight, 0, tile.first_row_block(), tile.first_k_block());
#pragma unroll 1
    for (int k_block = tile.first_k_block(); k_block < tile.end_k_block(); ++k_block) {
      const uint32_t full = pipeline.full_barrier(), scales = pipeline.data() + p.tile.row_blocks * kCodeBytes;
      pacer.wait_for_turn();
      pipeline.wait_until_empty();
      ptx::arrive_expect_tx(full, row_blocks * (kCodeBytes + scale_bytes));
#pragma unroll 1
      for (int i = 0; i < row_blocks; ++i) {
        const char* from = first + int64_t{i} * p.weight.k_blocks * tile_bytes;
        ptx::tma_load_bulk(pipeline.data() + i * kCodeBytes, from, kCodeBytes, full, policy);
        if (scale_bytes) ptx::tma_load_bulk(scales + i * scale_bytes, from + kCodeBytes, scale_bytes, full, policy);
      }
      first += tile_bytes;
      pipeline.advance();
    }
  }
}

template <class Traits>
class MainloopSs {
  using Dequantizer = typename Traits::Dequantizer;
  static constexpr int kMBlocks = Traits::kMBlocks, kRowBlocks = Traits::kRowBlocks;
  static constexpr int kBlockValues = kBlockRows / 2, kValues = kRowBlocks * kBlockValues;

 public:
  HUMMING_DEVICE MainloopSs(const GemmParams& p, const WarpTile& warp)
      : p_(p),
        base_(ptx::uniform(ptx::shared_base())),
        pipeline_(p, base_),
        turn_(kFirstTurnBarrier + warp.row_block),
        tokens_at_(warp.row_block * kMBlocks * 64 * kSwizzleBytes),
        scales_at_(base_ + p.shared.scales.data_at +
                   (ss_first_token<kMBlocks>(warp) + ptx::lane_index() / 4) * sizeof(float)) {}

  // A warpgroup waits for each partial accumulator and promotes it, while the other keeps the tensor cores busy. It
  // does all else while its own wgmmas run: it fetches their scales, and looks ahead to the next stage.
  HUMMING_DEVICE void run(typename Traits::Accumulator& acc, int k_blocks) {
    bool is_full = false;
    locate_operands();
    do {
      if (!is_full) pipeline_.wait_until_full();
      uint32_t empty_barrier;
#pragma unroll
      for (int m = 0; m < kMBlocks; ++m) {
        uint32_t partial[kValues];
        take_turn();
        ptx::wgmma_fence();
#pragma unroll
        for (int i = 0; i < Dequantizer::kFragments; ++i) {
          const uint64_t a = ptx::swizzled_descriptor(a_unit_ + m * 64 * kSwizzleBytes / 16 + 2 * i);
          ptx::Wgmma<2 * kValues>::run_ss(partial, a, ptx::plain_descriptor(b_unit_ + 16 * i), i > 0);
        }
        ptx::wgmma_commit();
        pass_turn();

        if (m == 0) load_scales();
        if (m == kMBlocks - 1) {
          is_full = pipeline_.is_next_full();
          empty_barrier = pipeline_.empty_barrier();
          pipeline_.advance();
          locate_operands();
        }
        float factors[kRowBlocks][2];
#pragma unroll
        for (int i = 0; i < 2 * kRowBlocks; ++i) {
          const float row_scale = Dequantizer::widen_scale(p_.weight.codec, row_scales_[i / 2], 0);
          factors[i / 2][i % 2] = token_scales_[m][i % 2] * row_scale;
        }
        ptx::fence_operand(factors);

        ptx::wgmma_wait<0>();
        ptx::fence_operand(partial);
        if (m == kMBlocks - 1) pipeline_.release(empty_barrier);
#pragma unroll
        for (int i = 0; i < kValues; ++i) {
          acc[m][i] = fmaf(__uint_as_float(partial[i]), factors[i / kBlockValues][i / 2 % 2], acc[m][i]);
        }
        ptx::fence_operand(acc[m]);
      }
    } while (--k_blocks > 0);
  }

  // The warpgroups issue their wgmmas in turn, so that one's are complete before the other's begin.
  HUMMING_DEVICE void pass_turn() const { ptx::arrive_pair(turn_ ^ 1); }
  HUMMING_DEVICE void take_turn() const { ptx::sync_pair(turn_); }

 private:
  static constexpr int kFirstTurnBarrier = 2;

  HUMMING_DEVICE uint32_t stage_of(const PipelineLayout& layout) const {
    return base_ + layout.data_at + pipeline_.stage() * layout.stage_bytes;
  }

  HUMMING_DEVICE void locate_operands() {
    a_unit_ = ptx::descriptor_address(pipeline_.data() + tokens_at_);
    b_unit_ = ptx::descriptor_address(stage_of(p_.shared.weights));
  }

  HUMMING_DEVICE void load_scales() {
    const uint32_t tokens = scales_at_ + pipeline_.stage() * p_.shared.scales.stage_bytes;
#pragma unroll
    for (int i = 0; i < 2 * kMBlocks; ++i) {
      const uint32_t at = tokens + (i / 2 * 64 + i % 2 * 8) * sizeof(float);
      token_scales_[i / 2][i % 2] = p_.x.groups ? __uint_as_float(shared_word(at)) : 1;
    }
    // Lanes read different copies of a row block's scale, or the compiler would move it to a slow uniform register.
    // A lane reads padding only if its own rows are padding.
    const uint32_t rows =
        stage_of(p_.shared.weights) + kRowBlocks * Dequantizer::kCodeBytes + ptx::lane_index() % 4 * 4;
#pragma unroll
    for (int i = 0; i < kRowBlocks; ++i) row_scales_[i] = shared_word(rows + i * kSsScaleBytes);
  }

  const GemmParams& p_;
  const uint32_t base_;
  ActivationConsumer<Traits> pipeline_;  // Its barriers serve the weights too.
  const int turn_;
  const uint32_t tokens_at_, scales_at_;
  uint32_t a_unit_, b_unit_;  // the addresses of this k-block's operands, as descriptors count them
  float token_scales_[kMBlocks][2];
  uint32_t row_scales_[kRowBlocks];
};

template <class Traits>
__global__ void __maxnreg__(Traits::kRegisters)
    sm90_gemm_ss(const __grid_constant__ GemmParams p, const __grid_constant__ SsTmaMaps tma) {
  if constexpr (ptx::kArch == 90) {
    using Epilogue = typename Traits::Epilogue;
    constexpr int kConsumerWarps = 4 * kSsConsumers;
    const int warp = ptx::warp_index();

    // Initialize the mbarriers. Weights and activations share one set.
    const int arrivals = 1 + tma_activation_arrivals<Traits>(p.x);
    if (warp == 0) WeightPipeline(p.shared.weights).init_barriers(arrivals, activation_releases(p.tile));
    if (threadIdx.x == 64) ClusterSplitK::init_barrier();
    ptx::fence_barrier_init();
    __syncthreads();
    if (p.tile.multicast > 1) ptx::sync_cluster();

    if (warp >= kConsumerWarps) {
      // The producers. Weights load before the PDL wait, and activations after it.
      ptx::setmaxnreg_dec<Traits::kProducerRegisters>();
      if (warp == kConsumerWarps) {
        if (!ptx::elect_one()) return;
        tma_load_ss_weights<Traits>(p);
        ptx::pdl_wait();
        ptx::pdl_trigger();
      } else if (warp == kConsumerWarps + 1) {
        tma_load_activations<Traits>(p, tma.x);
      }
      return;
    }

    // The consumers.
    ptx::setmaxnreg_inc<Traits::kConsumerRegisters>();
    const WarpTile warp_tile{Consumer(p.tile, uint32_t(warp) / 4, false), uint32_t(warp) % 4};
    MainloopSs<Traits> mainloop(p, warp_tile);
    if (p.y.tma_stores && p.schedule.splits == 1 && threadIdx.x == 0) ptx::prefetch_tensor_map(&tma.y);
    if (warp >= 4) mainloop.pass_turn();
    ptx::pdl_wait();
    for (typename Traits::Scheduler tile(p); tile.is_valid(); tile.advance()) {
      const Epilogue epilogue(SsEpilogueParams{p, tma.y}, tile, warp_tile);
      typename Traits::Accumulator acc = {};
      mainloop.run(acc, tile.end_k_block() - tile.first_k_block());
      typename Epilogue::Values values;
      epilogue.scale(acc, values);
      if (epilogue.must_reduce()) return Epilogue::reduce_and_store(&epilogue, &values);
      epilogue.store(values);
    }
    Traits::Store::wait_for_tma();
  }
}

}  // namespace humming
