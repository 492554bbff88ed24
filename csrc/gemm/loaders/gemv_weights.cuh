// The GEMV kernel's pipeline of weights, with TMA on Hopper and with cp.async elsewhere.
//
// A stage holds one MMA tile of 16 rows, with a k-block for each warp. It has up to three planes: the codes, the scales
// and the zero points. The stages come in the order of batches, then k-blocks, then tiles.
#pragma once

#include "gemm/loaders/packed_weights.cuh"

namespace humming {

// The MMA tiles that a GEMV CTA owns. It takes them in batches, and goes through all of K for each batch.
// They are counted through all the experts.
struct GemvTiles {
  int first, end;
  int of_expert;  // the first tile of their expert

  HUMMING_DEVICE GemvTiles(const GemmParams& p, int expert, int cta) : of_expert(expert * p.weight.row_blocks * 4) {
    const GemvParams& gemv = p.gemv;
    first = of_expert + cta * gemv.cta_tiles + min(cta, gemv.longer_ctas);
    end = first + gemv.cta_tiles + (cta < gemv.longer_ctas);
  }
};

// Steps through the stages in which the warp that begins at `first_k_block` has work.
class GemvCursor {
 public:
  HUMMING_DEVICE GemvCursor(const GemmParams& p, GemvTiles tiles, int first_k_block)
      : p_(p), first_k_block_(first_k_block), end_tile_(tiles.end), k_block_(first_k_block) {
    tile_ = batch_first_ = first_k_block < p.weight.k_blocks ? tiles.first : tiles.end;
  }

  HUMMING_DEVICE bool is_valid() const { return tile_ < end_tile_; }
  HUMMING_DEVICE uint32_t packed_tile() const { return uint32_t(tile_) / 4 * p_.weight.k_blocks + k_block_; }
  HUMMING_DEVICE uint32_t quarter() const { return tile_ & 3; }  // of that packed tile

  HUMMING_DEVICE void advance() {
    if (++tile_ < min(batch_first_ + p_.gemv.batch_tiles, end_tile_)) return;
    k_block_ += p_.tile.consumer_warps;
    if (k_block_ >= p_.weight.k_blocks) {
      k_block_ = first_k_block_;
      batch_first_ = tile_;
    }
    tile_ = batch_first_;
  }

 private:
  const GemmParams& p_;
  const int first_k_block_, end_tile_;
  int k_block_, tile_, batch_first_;
};

// One lane of a producer warp loads a box of each plane. A box that passes the end of K gets weights that nobody reads.
class GemvTmaPipeline {
 public:
  // The whole warp calls this, and then produce(). It does not wait for the consumers.
  static HUMMING_DEVICE void prepare(const GemmParams& p, const GemvTmaMaps& tma) {
    WeightPipeline(p.shared.weights).init_barriers(1, 32 * p.tile.consumer_warps);
    if (ptx::elect_one()) ptx::init_barrier(start_barrier(), 1);
    ptx::fence_barrier_init();
    __syncwarp();
    ptx::arrive_threads<kBarrier>(blockDim.x);
    if (!ptx::elect_one()) return;
#pragma unroll
    for (int i = 0; i < kGemvPlanes; ++i) {
      if (p.gemv.planes[i].warp_bytes) ptx::prefetch_tensor_map(tma.planes + i);
    }
  }

  static HUMMING_DEVICE void produce(const GemmParams& p, const GemvTmaMaps& tma, GemvTiles tiles) {
    if (!ptx::elect_one()) return;
    WeightPipeline pipeline(p.shared.weights);
    ProloguePacer pacer(p.shared.weights.stages, p.shared.prologue_cycles);
    const uint64_t policy = ptx::cache_policy(true);
    const int bytes = p.tile.consumer_warps * p.weight.codec.tile_bytes / 4;
    int left = (tiles.end - tiles.first) * p.gemv.rounds;
    const auto load = [&](uint32_t tile, int k_block) {
      if (--left < p.gemv.trigger_stages) ptx::pdl_trigger();
      pacer.wait_for_turn(start_barrier());
      pipeline.wait_until_empty();
      ptx::arrive_expect_tx(pipeline.full_barrier(), bytes);
      const ptx::Corner corner{0, int(tile % 4), int(tile / 4 * p.weight.k_blocks + k_block)};
#pragma unroll
      for (int i = 0; i < kGemvPlanes; ++i) {
        if (i > 0 && !p.gemv.planes[i].warp_bytes) continue;
        ptx::tma_load(pipeline.data() + p.gemv.planes[i].stage_at, tma.planes + i, corner, pipeline.full_barrier(),
                      policy);
      }
      pipeline.advance();
    };
#pragma unroll 1
    for (int first = tiles.first; first < tiles.end; first += p.gemv.batch_tiles) {
#pragma unroll 1
      for (int k_block = 0; k_block < p.weight.k_blocks; k_block += p.tile.consumer_warps) {
#pragma unroll 1
        for (int tile = first; tile < min(first + p.gemv.batch_tiles, tiles.end); ++tile) load(tile, k_block);
      }
    }
  }

  // A consumer keeps addresses where Pipeline keeps an index, because its loop is short enough for that to show.
  HUMMING_DEVICE GemvTmaPipeline(const GemmParams& p, GemvTiles, int)
      : layout_(p.shared.weights),
        data_(WeightPipeline(layout_).data()),
        barrier_(WeightPipeline(layout_).full_barrier()) {
    ptx::sync_threads<kBarrier>(blockDim.x);
  }

  // The consumers call this once, after their PDL wait. The producer then fills the pipeline without pacing.
  HUMMING_DEVICE void start() const {
    if (threadIdx.x == 0) ptx::arrive(start_barrier());
  }

  // Returns the address of the next stage, once it is full.
  HUMMING_DEVICE uint32_t wait() const {
    ptx::wait_for_phase(barrier_, phase_);
    return data_;
  }

  HUMMING_DEVICE void release() {
    ptx::arrive(barrier_ + 8);
    barrier_ += 16;
    data_ += layout_.stage_bytes;
    if (barrier_ % kDataAt != uint32_t(kWeightBarriersAt + 16 * layout_.stages)) return;
    barrier_ -= 16 * layout_.stages;
    data_ -= layout_.stages * layout_.stage_bytes;
    phase_ ^= 1;
  }

  // For a warp that has no k-block in these stages.
  HUMMING_DEVICE void skip(int stages) {
#pragma unroll 1
    for (int i = 0; i < stages; ++i) {
      wait();
      release();
    }
  }

 private:
  static constexpr int kBarrier = 2;  // at which the consumers learn that the mbarriers exist

  static HUMMING_DEVICE uint32_t start_barrier() { return ptx::shared_base() + kGemvStartBarrierAt; }

  const PipelineLayout& layout_;
  uint32_t data_, barrier_;
  int phase_ = 0;
};

// Each warp loads its own part of a stage, so there is no barrier.
template <int kCodeBytes>
class GemvCopyPipeline {
 public:
  HUMMING_DEVICE GemvCopyPipeline(const GemmParams& p, GemvTiles tiles, int warp)
      : p_(p), cursor_(p, tiles, warp), codes_to_(warp * kCodeBytes + 16 * ptx::lane_index()) {
    // Each of the first lanes copies 16 bytes of a table.
    const int scale_bytes = p.gemv.planes[1].warp_bytes, mine = 16 * ptx::lane_index();
    const GemvPlane& plane = p.gemv.planes[mine < scale_bytes ? 1 : 2];
    const int at = mine < scale_bytes ? mine : mine - scale_bytes, within = at & (plane.run_bytes - 1);
    table_step_ = at < plane.warp_bytes ? plane.run_bytes : 0;
    table_from_ = plane.tile_at + 4 * (at - within) + within;
    table_to_ = plane.stage_at + warp * plane.warp_bytes + at;
#pragma unroll 1
    for (int stage = 0; stage < p.shared.weights.stages; ++stage) release();
  }

  HUMMING_DEVICE void start() const { ptx::pdl_trigger(); }

  HUMMING_DEVICE uint32_t wait() const {
    ptx::cp_async_wait<kMaxCpAsyncStages - 1>(p_.shared.weights.stages - 1);
    __syncwarp();
    return data();
  }

  HUMMING_DEVICE void release() {
    __syncwarp();
    if (cursor_.is_valid()) {
      const char* packed = ptx::row_address(p_.weight.tiles, cursor_.packed_tile(), p_.weight.codec.tile_bytes);
      const char* codes = packed + (cursor_.quarter() * kCodeBytes + 16 * ptx::lane_index());
#pragma unroll
      for (int at = 0; at < kCodeBytes; at += 512) {
        ptx::cp_async_16(data() + codes_to_ + at, codes + at, false, at + 512 <= kCodeBytes || ptx::lane_index() < 16);
      }
      ptx::cp_async_16(data() + table_to_, packed + (table_from_ + cursor_.quarter() * table_step_), false,
                       table_step_);
      cursor_.advance();
    }
    ptx::cp_async_commit();
    if (++stage_ == p_.shared.weights.stages) stage_ = 0;
  }

  HUMMING_DEVICE void skip(int) {}

 private:
  HUMMING_DEVICE uint32_t data() const {
    return ptx::shared_base() + p_.shared.weights.data_at + stage_ * p_.shared.weights.stage_bytes;
  }

  const GemmParams& p_;
  GemvCursor cursor_;
  const uint32_t codes_to_;
  uint32_t table_from_, table_step_, table_to_;
  int stage_ = 0;
};

}  // namespace humming
