// Hopper's kernel. It computes the transposed product, because only a wgmma's A operand can come from registers:
// decoded weights are A, and activations are B, straight from shared memory.
//
// A team is a warpgroup. Two more warps keep a ring each filled: one with weights, which need not wait for the previous
// kernel, and one with activations. Under wide tiles both run on, so the next tile loads during the epilogue.
#pragma once

#include <cuda.h>

#include "common/ring.cuh"
#include "common/wgmma.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/instances.h"
#include "quant/reader.cuh"

namespace humming {

using WeightRing = BulkRing<kWeightBarriersAt>;
template <int kTokens>
using ActivationRing = BulkRing<shares_barriers(kTokens) ? kWeightBarriersAt : kActivationBarriersAt>;

// The block's next tile, or -1. Narrow tiles get a block each, which saves registers.
template <int kTokens>
HUMMING_DEVICE int next_tile(const GemmParams& p, int index) {
  return is_wide(kTokens) && index + p.workers < DenseScheduler(p).tiles() ? index + p.workers : -1;
}

template <int kTokens>
HUMMING_DEVICE void produce_weights(const GemmParams& p) {
  const DenseScheduler scheduler(p);
  const uint64_t policy = ptx::cache_policy(p.token_tiles == 1);
  const int group_bytes = p.k_groups * p.codec.slot_bytes;
  WeightRing ring(p.weight_ring);
  for (int index = blockIdx.x; index >= 0; index = next_tile<kTokens>(p, index)) {
    const Tile tile = scheduler.tile(index, kTokens);
    for (int step = scheduler.first_step(); step < scheduler.end_step(); step += p.k_groups, ring.advance()) {
      const int bytes = min(p.k_groups, scheduler.end_step() - step) * p.codec.slot_bytes;
      ring.wait_until_empty();
      ptx::arrive_expecting(ring.full_barrier(), p.row_groups * bytes);
#pragma unroll 1
      for (int group = 0; group < p.row_groups; ++group) {
        const char* from = scheduler.slot(tile.first_block + group, step);
        ptx::copy_bulk(ring.data() + group * group_bytes, from, bytes, ring.full_barrier(), policy);
      }
    }
  }
}

// A stage is [chunk of 64 columns][token] lines of 128 bytes. Under multicast each block fetches a share of the tokens
// for all, and a stage is empty once the consumers of every block say so.
template <int kTokens>
HUMMING_DEVICE void produce_activations(const GemmParams& p, const CUtensorMap& x_map) {
  const DenseScheduler scheduler(p);
  const int chunks = wgmma_stage_chunks(kTokens) * p.k_groups;
  ActivationRing<kTokens> ring(p.x_ring);
  ptx::prefetch_tensor_map(&x_map);
  bool waiting = true;
  for (int index = blockIdx.x; index >= 0; index = next_tile<kTokens>(p, index)) {
    const Tile tile = scheduler.tile(index, kTokens);
    const int token = tile.first_token;
    for (int chunk = 2 * scheduler.first_step(); chunk < 2 * scheduler.end_step(); chunk += chunks, ring.advance()) {
      ring.wait_until_empty();
      ptx::arrive_expecting(ring.full_barrier(), chunks * p.box_tokens * kLineBytes);
      if (waiting) ptx::wait_for_previous_kernel();  // as late as can be: all that follows it delays the result
      if (!is_wide(kTokens) || p.multicast == 1) {
        ptx::copy_box(ring.data(), &x_map, token, chunk, ring.full_barrier());
      } else {
        const int share = blockIdx.y * (kTokens / 2);
        ptx::multicast_box(ring.data() + share * kLineBytes, &x_map, token + share, chunk, ring.full_barrier(), 0b11);
      }
      waiting = false;
    }
  }
  // The block must outlive its partner's last arrivals.
  if (is_wide(kTokens) && p.multicast > 1) {
    for (int stage = 0; stage < p.x_ring.stages; ++stage, ring.advance()) ring.wait_until_empty();
  }
}

template <class Reader, int kTokens, int kBatch>
HUMMING_DEVICE void consume(const GemmParams& p, uint32_t warp) {
  using Writer = RowWriter<Reader::kDtype>;
  constexpr bool kShared = shares_barriers(kTokens);
  constexpr int kChunkFragments = kHalfK / 16, kStageFragments = wgmma_stage_chunks(kTokens) * kChunkFragments;
  const DenseScheduler scheduler(p);
  const Team team(p, warp / 4);
  const int lane = ptx::lane_index();
  const int slot_at = team.slot_at(p);
  const uint32_t chunk_units = p.box_tokens * kLineBytes / 16;
  const uint32_t first_unit = ptx::tile_unit(ptx::shared_base() + p.x_ring.data_at) + 2 * team.k_group * chunk_units;
  WeightRing weights(p.weight_ring);
  ActivationRing<kTokens> activations(p.x_ring);
  Reader reader(p.codec, warp % 4);

  // One lane arrives for its warp.
  const auto release_activations = [&](uint32_t barrier) {
    if (is_wide(kTokens) && p.multicast > 1) {
      if (lane < 2) ptx::arrive_remote(ptx::in_block(barrier, lane));
    } else if (lane == 0) {
      ptx::arrive(barrier);
    }
  };

  // The next kernel may move in once the previous one has left. Any sooner, and blocks pile up unevenly on the SMs.
  if (warp == 0) ptx::wait_for_previous_kernel(), ptx::start_next_kernel();
  for (int index = blockIdx.x; index >= 0; index = next_tile<kTokens>(p, index)) {
    const Tile tile = scheduler.tile(index, kTokens);
    const int first_row = (tile.first_block + team.row_group) * kBlockRows + warp % 4 * kTileRows;
    Writer::prefetch(p, first_row);

    // One batch of fragments is decoded while the tensor cores work on the one before.
    float sums[kTokens / 2] = {};
    ptx::pin(sums);
    ptx::wgmma_fence();
    uint32_t a[2][kBatch][4];
    uint32_t draining = 0;  // the empty barrier of the stage that batches in flight may still read
    for (int left = scheduler.end_step() - scheduler.first_step() - team.k_group; left > 0; left -= p.k_groups) {
      weights.wait_until_full();
      reader.load(weights.data() + slot_at);
#pragma unroll
      for (int first = 0; first < kStepFragments; first += kBatch) {
        const int in_stage = first % kStageFragments;
        auto& batch = a[first / kBatch % 2];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) reader.decode(first + i, batch[i]);
        if (!kShared && in_stage == 0) activations.wait_until_full();
        const int stage = kShared ? weights.stage() : activations.stage();
        const uint64_t b = ptx::swizzled_tile(first_unit + stage * (p.x_ring.stage_bytes / 16u) +
                                              in_stage / kChunkFragments * chunk_units);
        ptx::pin(batch);
        ptx::wgmma_fence();
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          ptx::wgmma<Reader::kDtype>(sums, batch[i], b + 2 * ((first + i) % kChunkFragments));
        }
        ptx::wgmma_commit();
        if (first + kBatch == kStepFragments) __syncwarp();  // every lane has read the slot
        if (!kShared && first + kBatch == kStepFragments && lane == 0) ptx::arrive(weights.empty_barrier());
        ptx::wgmma_wait<1>();
        if (in_stage == 0 && (first > 0 || draining)) release_activations(draining);
        if (in_stage + kBatch == kStageFragments) {
          draining = kShared ? weights.empty_barrier() : activations.empty_barrier();
          activations.advance();
        }
      }
      weights.advance();
    }
    ptx::wait_for_previous_kernel();
    const Writer writer(p, first_row);
    ptx::wgmma_wait<0>();
    ptx::pin(sums);

    if (SumExchange::is_needed(p)) {  // then this is the block's only tile
      const SumExchange exchange(p, team, tile, kTokens, 128 * p.row_groups * p.k_groups);
      exchange.open();
      exchange.post(warp % 4, sums);
      exchange.close();
      return exchange.collect(warp % 4, writer);
    }
    if (is_wide(kTokens)) release_activations(draining);
    writer.store(p, tile.first_token, sums);
  }
}

template <class Reader, int kTokens, int kRegisters, int kBatch>
__global__ void __maxnreg__(kRegisters)
    wgmma_kernel(const __grid_constant__ GemmParams p, const __grid_constant__ CUtensorMap x_map) {
  if constexpr (ptx::kArch == 90) {
    const int warp = ptx::warp_index(), consumers = 4 * p.row_groups * p.k_groups;
    constexpr bool kShared = shares_barriers(kTokens);
    if (warp == 0) WeightRing(p.weight_ring).init_barriers(kShared ? 2 : 1, consumers);
    if (warp == 1 && !kShared) ActivationRing<kTokens>(p.x_ring).init_barriers(1, consumers * p.multicast);
    if (threadIdx.x == 64) SumExchange::init_barrier();
    ptx::publish_barriers();
    __syncthreads();
    if (is_wide(kTokens) && p.multicast > 1) ptx::sync_cluster();

    if (warp < consumers) {
      if constexpr (wgmma_moves_registers(kTokens)) ptx::take_registers<232>();
      consume<Reader, kTokens, kBatch>(p, warp);
    } else {
      if constexpr (wgmma_moves_registers(kTokens)) ptx::give_up_registers<40>();
      if (warp == consumers && ptx::elect_one()) produce_weights<kTokens>(p);
      if (warp == consumers + 1 && ptx::elect_one()) produce_activations<kTokens>(p, x_map);
    }
  }
}

}  // namespace humming
